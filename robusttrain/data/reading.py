"""Read and collate one request, in a loader worker or in the rank itself."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch.utils.data import IterableDataset

from robusttrain.config.file_names import blame_locale
from robusttrain.data.generators import OwnGenerators
from robusttrain.data.identity import digest, sample_namer
from robusttrain.data.mutation import Inspection, unchanged
from robusttrain.data.sampling import Request
from robusttrain.data.seeding import Purpose, mix, seed_generators
from robusttrain.data.wrappers import Listeners, part_holding
from robusttrain.errors import TrainingFailed
from robusttrain.watch import heartbeat, stacks
from robusttrain.watch.heartbeat import NO_SAMPLE, STREAM_SAMPLE
from robusttrain.watch.messages import name_sample

_MAX_REPLACEMENTS = 20
_MAX_REREADS = 3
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
    """The batches of one request. Empty when a stream has run out."""

    batches: list[Any] = field(default_factory=list)
    indices: list[list[int]] = field(default_factory=list)
    bad: list[BadSample] = field(default_factory=list)
    left_over: int = 0
    first_sample: str = ""  # a digest of a stream's first sample; all readers give it the same seed
    changed_data: list[str] = field(default_factory=list)  # attributes that the read changed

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

    def search_again(self) -> None:
        """The dataset may have been given other transforms or other parts."""
        self._generators.clear()
        self._listeners.clear()

    def read(self, request: Request, avoid: Mapping[int, int], check: int = 0) -> StepBatches:
        """`avoid` maps each sample that stalls or crashes to the first epoch that replaces it.

        `check` counts, from 1, the reads that also look for changes to the dataset's own data.
        """
        self._prepare(request)
        inspection = self._inspection(request) if check else None
        fetched = self._read(request, avoid)
        for _ in range(_MAX_REREADS):
            # A generator that was made during this read has not been seeded for its samples.
            if not sum(generators.find_new() for generators in self._in_use):
                break
            fetched = self._read(request, avoid)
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
                reader._load(request.epoch, index)
            except Exception:
                return False
        return True

    @contextlib.contextmanager
    def borrowed(self) -> Iterator["Reader"]:
        """For a read in the rank while it has workers: they may be sent the dataset again."""
        with unchanged(self.dataset):
            yield replace(self)

    def _prepare(self, request: Request) -> None:
        if request.epoch != self._epoch:
            self._epoch, self._stream = request.epoch, None
            self.search_again()
            seed = mix(self.seed, Purpose.EPOCH_HOOK, request.epoch)
            if self._tell_datasets("set_epoch", request.epoch, seed):
                self.search_again()
        seed = mix(self.seed, Purpose.STEP_HOOK, request.epoch, int(request.progress * 2**53))
        self._tell_datasets("set_progress", request.progress, seed)
        self._in_use.clear()

    def _inspection(self, request: Request) -> Inspection | None:
        with contextlib.suppress(Exception):  # such as a wrong index, which the read will report
            parts = [part_holding(self.dataset, i) for some in request.micro_batches for i in some]
            return Inspection(list({id(part): part for part in parts}.values()))
        return None

    def _read_without_fault(self, request: Request) -> list[Any]:
        return [
            self._collate([self._load(request.epoch, index) for index in indices])
            for indices in request.micro_batches
        ]

    def _read(self, request: Request, avoid: Mapping[int, int]) -> StepBatches:
        fetched = StepBatches()
        for indices in request.micro_batches:
            if self.is_stream:
                samples = self._from_stream(request.epoch, indices)
                read = indices[: len(samples)]
                if samples and indices[0] == 0 and request.epoch == 0:
                    fetched.first_sample = digest(samples[0])
            else:
                found = [self._sample(request.epoch, i, avoid, fetched.bad) for i in indices]
                read = [pair[0] for pair in found if pair]
                samples = [pair[1] for pair in found if pair]
            heartbeat.current().set_sample(NO_SAMPLE)
            if len(read) < len(indices) and self.split == "train":
                return StepBatches(left_over=len(fetched.all_indices) + len(read))
            if samples:
                fetched.batches.append(self._collate(samples))
                fetched.indices.append(read)
        return fetched

    def _collate(self, samples: list[Any]) -> Any:
        """Every set that is scored is "val" here: a `collate` knows no third split."""
        return self.collate(samples, "train" if self.split == "train" else "val")

    def count_rest(self) -> tuple[int, bool]:
        """How many samples the stream still has, and whether the count reached its end."""
        rest, deadline = 0, time.monotonic() + _COUNTING_SECONDS
        for _ in self._stream or ():
            rest += 1
            if time.monotonic() > deadline:
                return rest, False
        return rest, True

    def file_of(self, index: int) -> str:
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
        self, epoch: int, wanted: int, avoid: Mapping[int, int], bad: list[BadSample]
    ) -> tuple[int, Any] | None:
        index = wanted
        for attempt in range(_MAX_REPLACEMENTS):
            error = "it stalled or crashed its reader twice"
            if index not in avoid or epoch < avoid[index]:
                try:
                    return index, self._load(epoch, index)
                except Exception as first:
                    blame_locale(first, self.file_of(index))
                    error = " ".join(f"{type(first).__name__}: {first}".split())[:300]
                    error += f" ({place})" if (place := stacks.place_of_error(first)) else ""
                with contextlib.suppress(Exception):  # retry once: a network disk can fail briefly
                    sample = self._load(epoch, index)
                    bad.append(BadSample(index, self.file_of(index), error, recovered=True))
                    return index, sample
            if self.split != "train":
                bad.append(BadSample(index, self.file_of(index), error))
                return None
            size = len(self.dataset)
            bits = mix(self.seed, Purpose.REPLACEMENT, epoch, wanted, attempt)
            index = (wanted + 1 + bits % max(size - 1, 1)) % size
            if attempt == 0:
                position, original = len(bad), error
                bad.append(BadSample(wanted, self.file_of(wanted), original))
            bad[position] = BadSample(wanted, self.file_of(wanted), original, index)
        failure = UnreadableDataset(
            f"On rank {self.rank}, {name_sample(wanted, self.file_of(wanted))} cannot be read, nor "
            f"can {_MAX_REPLACEMENTS - 1} others tried in its place: {original}\nThe fault is in "
            "the dataset's code or in the whole folder. `robusttrain check CONFIG` reads it all."
        )
        failure.sample = bad[position]
        raise failure

    def _load(self, epoch: int, index: int) -> Any:
        heartbeat.current().set_sample(index, epoch, self.file_of(index))
        purpose = Purpose.TRAIN_SAMPLE if self.split == "train" else Purpose.VAL_SAMPLE
        self._seed(part_holding(self.dataset, index), mix(self.seed, purpose, epoch, index))
        return self.dataset[index]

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
