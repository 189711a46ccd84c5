"""Read and collate one request, in a loader worker or in the rank itself."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch.utils.data import IterableDataset

from robusttrain.config.file_names import blame_locale
from robusttrain.data.collating import call_collate, takes_epoch
from robusttrain.data.generators import OwnGenerators
from robusttrain.data.identity import digest, sample_namer
from robusttrain.data.mutation import Inspection, unchanged
from robusttrain.data.partners import Partners
from robusttrain.data.sampling import NO_VISIT, Choice, Draw, Request
from robusttrain.data.seeding import Purpose, mix, seed_generators
from robusttrain.data.wrappers import Listeners, part_holding
from robusttrain.errors import TrainingFailed
from robusttrain.watch import heartbeat, stacks
from robusttrain.watch.heartbeat import NO_SAMPLE, STREAM_SAMPLE
from robusttrain.watch.messages import name_sample

_MAX_REPLACEMENTS = 20
_MAX_REREADS = 3
_REMEMBERED_KEYS = 2**14
_COUNTING_SECONDS = 1.0


@dataclass(frozen=True)
class BadSample:
    index: int
    file: str
    error: str
    replacement: int | None = None
    recovered: bool = False


class UnreadableDataset(TrainingFailed):
    """Neither `sample` nor any replacement for it can be read."""

    sample: BadSample


@dataclass(slots=True)
class StepBatches:
    """The batches of one request. Empty when a stream has run out.

    A batch with no indices is a pass that counts for nothing: None, or a filler for SyncBN.
    """

    batches: list[Any] = field(default_factory=list)
    indices: list[list[int]] = field(default_factory=list)
    bad: list[BadSample] = field(default_factory=list)
    left_over: int = 0
    first_sample: str = ""  # a digest of a stream's first sample; all readers give it the same seed
    notices: set[str] = field(default_factory=set)  # about the samples' partners
    changed_data: list[str] = field(default_factory=list)  # attributes that the read changed
    visits: list[list[int]] = field(default_factory=list)  # of frames, as `indices`
    open_visits: list[int] = field(default_factory=list)  # the same, with the unreadable frames'

    @property
    def all_indices(self) -> list[int]:
        return [index for micro_batch in self.indices for index in micro_batch]


@dataclass
class Reader:
    dataset: Any
    collate: Callable[[list[Any], str], Any]
    split: str  # "train", or the label of a set that is scored, such as "val/night" or "test"
    seed: int
    rank: int
    worker: int = 0

    def __post_init__(self) -> None:
        self.is_stream = isinstance(self.dataset, IterableDataset)
        self._namer: Any = False  # False until it has been looked up
        self._epoch: int | None = None
        self._stream: Iterator[Any] | None = None
        self._position = 0
        self._generators: dict[int, OwnGenerators] = {}  # by the id of a part of the dataset
        self._in_use: set[OwnGenerators] = set()  # by this request
        self._listeners: dict[str, Listeners] = {}
        self._keys: dict[int, Any] = {}  # a sampler's that are not indices, to name them
        self._partners = Partners(self.dataset)
        self._follows_epoch = takes_epoch(self.collate) or hasattr(self.collate, "set_epoch")

    def search_again(self) -> None:
        """The dataset may have been given other transforms or other parts."""
        self._generators.clear()
        self._listeners.clear()
        self._partners = Partners(self.dataset)

    def read(self, request: Request, avoid: Mapping[int, int], check: int = 0) -> StepBatches:
        """`avoid` maps each sample that stalls or crashes to the first epoch that replaces it.

        `check` counts, from 1, the reads that also look for changes to the dataset's own data.
        """
        self._prepare(request)
        choice = request.choice
        self._partners.begin(avoid, [draw.key for draw in choice.draws] if choice else None)
        inspection = self._inspection(request) if check else None
        fetched = self._read(request, avoid)
        for _ in range(_MAX_REREADS):
            # A generator that was made during this read has not been seeded for its samples.
            if not sum(generators.find_new() for generators in self._in_use):
                break
            fetched = self._read(request, avoid)
        fetched.notices = self._partners.notices
        if inspection and not fetched.bad:
            again = functools.partial(self._read_without_fault, request)
            fetched.changed_data = inspection.culprits(fetched.batches, again, check == 1)
            heartbeat.current().set_sample(NO_SAMPLE)
        return fetched

    def can_read(self, request: Request, index: int) -> bool:
        """Whether this process can read a sample that a worker could not."""
        with self.borrowed() as reader:
            try:
                reader._prepare(request)
                drawn = (one for one in reader._wanted(request) if one.index == index)
                reader._load(request.epoch, next(drawn))
            except Exception:
                return False
        return True

    @contextlib.contextmanager
    def borrowed(self) -> Iterator["Reader"]:
        """For a read in the rank while it has workers: they may be sent the dataset again."""
        with unchanged(self.dataset):
            yield replace(self)

    def note_keys(self, request: Request) -> Request:
        if request.choice:
            if len(self._keys) > _REMEMBERED_KEYS:
                self._keys = dict(list(self._keys.items())[_REMEMBERED_KEYS // 2 :])
            self._keys |= {d.index: d.key for d in request.choice.draws if type(d.key) is not int}
        return request

    def _prepare(self, request: Request) -> None:
        self.note_keys(request)
        if request.epoch != self._epoch:
            self._epoch, self._stream = request.epoch, None
            self.search_again()
            seed = mix(self.seed, Purpose.EPOCH_HOOK, request.epoch)
            if self._tell_datasets("set_epoch", request.epoch, seed):
                self.search_again()
        if hasattr(self.collate, "set_epoch"):  # each time: an evaluation shares this object
            self._seed(None, mix(self.seed, Purpose.EPOCH_HOOK, request.epoch))
            self.collate.set_epoch(request.epoch)
        seed = mix(self.seed, Purpose.STEP_HOOK, request.epoch, int(request.progress * 2**53))
        self._tell_datasets("set_progress", request.progress, seed)
        self._in_use.clear()

    def _inspection(self, request: Request) -> Inspection | None:
        with contextlib.suppress(Exception):  # such as a wrong index, which the read will report
            parts = [part_holding(self.dataset, draw.key) for draw in self._wanted(request)]
            return Inspection(list({id(part): part for part in parts}.values()))
        return None

    def _read_without_fault(self, request: Request) -> list[Any]:
        samples = (self._load(request.epoch, draw) for draw in self._wanted(request))
        return [
            self._collate(request, list(itertools.islice(samples, len(indices))))
            for indices in request.micro_batches
            if indices
        ]

    def _wanted(self, request: Request) -> list[Draw]:
        if choice := request.choice:
            return [choice.draws[slot] for slots in choice.passes for slot in slots]
        return [self._draw(request.epoch, i) for indices in request.micro_batches for i in indices]

    def _draw(self, epoch: int, index: int) -> Draw:
        purpose = Purpose.TRAIN_SAMPLE if self.split == "train" else Purpose.VAL_SAMPLE
        return Draw(index, index, mix(self.seed, purpose, epoch, index))

    def _collate(self, request: Request, samples: list[Any]) -> Any:
        split = "train" if self.split == "train" else "val"  # a collate knows no third
        if not self._follows_epoch:
            return self.collate(samples, split)
        if split == "train":  # so that all parts of the global batch draw the same size
            self._seed(None, mix(self.seed, Purpose.COLLATE, request.epoch, request.step))
        return call_collate(self.collate, samples, split, request.epoch)

    def _read_chosen(
        self, request: Request, choice: Choice, avoid: Mapping[int, int]
    ) -> StepBatches:
        epoch = request.epoch
        fetched = StepBatches(open_visits=[draw.visit for draw in self._wanted(request)])
        for slots in choice.passes:
            tried = (_stand_ins(choice, slot) for slot in slots)
            read = (self._first_readable(epoch, draws, avoid, fetched.bad) for draws in tried)
            found = [pair for pair in read if pair]
            samples = [sample for _, sample in found]
            if not samples and choice.needs_fillers:
                others = itertools.chain(choice.draws, self._replacements(epoch, 0))
                samples = [self._required(epoch, others, avoid, [])[1]]
            heartbeat.current().set_sample(NO_SAMPLE)
            if samples or self.split == "train":
                fetched.batches.append(self._collate(request, samples) if samples else None)
                fetched.indices.append([draw.index for draw, _ in found])
                fetched.visits.append([draw.visit for draw, _ in found])
        return fetched

    def _read(self, request: Request, avoid: Mapping[int, int]) -> StepBatches:
        if request.choice:
            return self._read_chosen(request, request.choice, avoid)
        fetched = StepBatches()
        for indices in request.micro_batches:
            if self.is_stream:
                samples = self._from_stream(request.epoch, indices)
                read = indices[: len(samples)]
                if samples and indices[0] == 0 and request.epoch == 0:
                    fetched.first_sample = digest(samples[0])
            else:
                found = [self._sample(request.epoch, i, avoid, fetched.bad) for i in indices]
                read = [pair[0].index for pair in found if pair]
                samples = [pair[1] for pair in found if pair]
            heartbeat.current().set_sample(NO_SAMPLE)
            if len(read) < len(indices) and self.split == "train":
                return StepBatches(left_over=len(fetched.all_indices) + len(read))
            if samples:
                fetched.batches.append(self._collate(request, samples))
                fetched.indices.append(read)
        return fetched

    def count_rest(self) -> tuple[int, bool]:
        """How many samples the stream still has, and whether the count reached its end."""
        rest, deadline = 0, time.monotonic() + _COUNTING_SECONDS
        for _ in self._stream or ():
            rest += 1
            if time.monotonic() > deadline:
                return rest, False
        return rest, True

    def file_of(self, index: int) -> str:
        if index in self._keys:
            return f"key {self._keys[index]!r:.100}"
        try:
            if self._namer is False:
                self._namer = None if self.is_stream else sample_namer(self.dataset)
            return self._namer(index) if self._namer else ""
        except Exception:  # the name is only for messages
            return ""

    def _tell_datasets(self, method: str, value: float, seed: int) -> bool:
        """Seeded, so that all readers draw alike there. False if no dataset has the method."""
        if self.split != "train":
            return False
        if method not in self._listeners:
            self._listeners[method] = Listeners(self.dataset, method)
        listeners = self._listeners[method]
        if not listeners.datasets:
            return False
        seed_generators(seed)
        owners = [self._generators_of(dataset) for dataset in listeners.datasets]
        for number, generators in enumerate(owners):
            generators.seed(mix(seed, number))
        listeners.tell(value)
        for generators in owners:
            generators.accept_new()
        return True

    def _generators_of(self, part: Any) -> OwnGenerators:
        if id(part) not in self._generators:
            self._generators[id(part)] = OwnGenerators(part, self.collate)
        return self._generators[id(part)]

    def _seed(self, part: Any, seed: int) -> None:
        """Only the part that is read: a `ConcatDataset` may have thousands."""
        self._in_use.add(generators := self._generators_of(part))
        generators.seed(seed)
        seed_generators(seed)

    def _sample(
        self, epoch: int, index: int, avoid: Mapping[int, int], bad: list[BadSample]
    ) -> tuple[Draw, Any] | None:
        if self.split == "train":
            return self._required(epoch, self._replacements(epoch, index), avoid, bad)
        return self._first_readable(epoch, [self._draw(epoch, index)], avoid, bad)

    def _replacements(self, epoch: int, wanted: int) -> Iterator[Draw]:
        """The sample, and then others from anywhere in the dataset."""
        yield self._draw(epoch, wanted)
        size = len(self.dataset)
        for attempt in range(_MAX_REPLACEMENTS - 1):
            bits = mix(self.seed, Purpose.REPLACEMENT, epoch, wanted, attempt)
            yield self._draw(epoch, (wanted + 1 + bits % max(size - 1, 1)) % size)

    def _required(
        self, epoch: int, draws: Iterable[Draw], avoid: Mapping[int, int], bad: list[BadSample]
    ) -> tuple[Draw, Any]:
        if found := self._first_readable(epoch, draws, avoid, bad):
            return found
        wanted = bad[-1]
        failure = UnreadableDataset(
            f"On rank {self.rank}, {name_sample(wanted.index, wanted.file)} cannot be read, nor "
            f"can {_MAX_REPLACEMENTS - 1} others tried in its place: {wanted.error}\nThe fault is "
            "in the dataset's code or in the whole folder. `robusttrain check CONFIG` reads it all."
        )
        failure.sample = wanted
        raise failure

    def _first_readable(
        self, epoch: int, draws: Iterable[Draw], avoid: Mapping[int, int], bad: list[BadSample]
    ) -> tuple[Draw, Any] | None:
        """If that is not the first of `draws`, the first is added to `bad`."""
        lost = found = None
        for draw in draws:
            index, error = draw.index, "it stalled or crashed its reader twice"
            if index not in avoid or epoch < avoid[index]:
                try:
                    found = draw, self._load(epoch, draw)
                    break
                except Exception as first:
                    blame_locale(first, self.file_of(index))
                    error = " ".join(f"{type(first).__name__}: {first}".split())[:300]
                    error += f" ({place})" if (place := stacks.place_of_error(first)) else ""
                with contextlib.suppress(Exception):  # retry once: a network disk can fail briefly
                    found = draw, self._load(epoch, draw)
                    bad.append(BadSample(index, self.file_of(index), error, recovered=True))
                    break
            lost = lost or BadSample(index, self.file_of(index), error)
        if lost:
            bad.append(replace(lost, replacement=found[0].index if found else None))
        return found

    def _load(self, epoch: int, draw: Draw) -> Any:
        file, is_index = self.file_of(draw.index), type(draw.key) is int
        with self._partners.of_sample(draw.index, epoch, file):
            part = part_holding(self.dataset, draw.key) if is_index else self.dataset
            self._seed(part, draw.seed)
            return self.dataset[draw.key]

    def _from_stream(self, epoch: int, positions: list[int]) -> list[Any]:
        """Replays the stream if it is not at `positions[0]`, as after a worker's restart."""
        beat = heartbeat.current()
        beat.set_sample(STREAM_SAMPLE, epoch)
        if self._stream is None or self._position > positions[0]:
            # All ranks use one seed up to the first sample, so they shuffle alike before sharding.
            self._seed(self.dataset, mix(self.seed, Purpose.STREAM, epoch))
            self._stream, self._position = iter(self.dataset), 0
        samples = []
        while self._position <= positions[-1]:
            place = (self.rank, self.worker, self._position) if self._position else ()
            self._seed(self.dataset, mix(self.seed, Purpose.STREAM, epoch, *place))
            try:
                sample = next(self._stream)
            except StopIteration:
                break
            if self._position >= positions[0]:
                samples.append(sample)
            self._position += 1
            beat.tick()
        return samples


def _stand_ins(choice: Choice, slot: int) -> Iterator[Draw]:
    """The slot's sample, and then others of its batch: a sampler may leave samples out on purpose,
    or group them. Nothing stands in for a frame."""
    yield (own := choice.draws[slot])
    if own.visit == NO_VISIT:
        others = choice.draws[slot + 1 :] + choice.draws[:slot]
        yield from (replace(other, seed=own.seed) for other in others[:_MAX_REPLACEMENTS])
