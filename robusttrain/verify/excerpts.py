"""Small parts of the user's datasets, and a collate function that records each sample."""

import contextlib
import itertools
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from robusttrain.data.collating import call_collate
from robusttrain.data.identity import sample_namer
from robusttrain.data.sampling import Draw
from robusttrain.data.sequences import Sequences, frames_of, sequence_count
from robusttrain.verify.fingerprints import fingerprints_in
from robusttrain.verify.randomness import Levelled
from robusttrain.verify.records import BatchRecord, SampleRecord


class Tagged(NamedTuple):
    sample: Any
    position: int
    label: str
    is_streamed: bool = False


class Envelope(NamedTuple):
    """A batch on its way to the rank. The record is pickled, so that it stays on the host."""

    batch: Any
    record: bytes


class Excerpt(Dataset[Tagged]):
    """Some of the samples, so that an epoch ends after a few steps. With no `indices`, all."""

    def __init__(self, dataset: Any, indices: list[int] | None) -> None:
        self.dataset, self.indices = dataset, indices

    def __len__(self) -> int:
        return len(self.dataset if self.indices is None else self.indices)

    def __getitem__(self, key: Any) -> Tagged:
        index, file = self._index(key), self._file(key)
        with _one_thread():
            sample = self.dataset[index]
        label = f"sample {index}" + f" ({file})" * bool(file)
        return Tagged(sample, Draw.of_key(key, 0).index, label)

    def describe_sample(self, key: int) -> str:
        return self._file(key) or f"number {self._index(key)} of the whole set"

    def _index(self, key: Any) -> Any:
        return key if self.indices is None else self.indices[key]

    def _file(self, key: Any) -> str:
        with contextlib.suppress(Exception):  # the name is only for messages
            return namer(self._index(key)) if (namer := sample_namer(self.dataset)) else ""
        return ""


def excerpt_of(dataset: Any, size: int) -> Any:
    """Evenly spaced samples. Of sequences, a few frames each, so that states are also reset."""
    size = min(size, len(dataset))
    if not (size and isinstance(dataset, Sequences)):
        return Excerpt(dataset, [i * len(dataset) // size for i in range(size)])
    count, clips = sequence_count(dataset), list[tuple[int, int]]()
    wanted = min(count, size)
    for number, length in zip(range(wanted), itertools.cycle((3, 2, 4))):
        frames = frames_of(dataset, number * count // wanted)[: max(length, -(-size // wanted))]
        clips += [(number, index) for index in frames.tolist()]
    ids, indices = zip(*clips[:size], strict=True)
    return Sequences(Excerpt(dataset, list(indices)), ids)


class StreamExcerpt(IterableDataset[Tagged]):
    """The first samples that each reader gets."""

    def __init__(self, dataset: Any, size: int) -> None:
        self.dataset, self.size = dataset, size

    def __iter__(self) -> Iterator[Tagged]:
        info: Any = get_worker_info()
        if info:  # a stream may look itself up there
            object.__setattr__(info, "dataset", self.dataset)
        stream, end = iter(self.dataset), object()
        for position in range(self.size):
            with _one_thread():
                if (sample := next(stream, end)) is end:
                    return
            yield Tagged(sample, position, f"sample {position} of the stream", True)


class Replay(IterableDataset[Tagged]):
    """The samples that several ranks drew. A stream would give one rank other ones."""

    def __init__(self, dataset: Any, by_epoch: dict[int, list[bytes]]) -> None:
        self.dataset, self.by_epoch = dataset, by_epoch
        self.epoch = min(by_epoch, default=0)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[Tagged]:
        for position, pickled in enumerate(self.by_epoch.get(self.epoch, ())):
            yield Tagged(pickle.loads(pickled), position, f"sample {position} of the batches")


@dataclass
class RecordingCollate:
    collate: Callable[[list[Any], str], Any]
    seed: int

    def __call__(self, samples: list[Any], split: str, epoch: int = 0) -> Any:
        if not all(isinstance(sample, Tagged) for sample in samples):  # the user's own call
            return call_collate(self.collate, samples, split, epoch)
        records = [
            SampleRecord(one.position, one.label, fingerprints_in(one.sample), _for_replay(one))
            for one in samples
        ]
        with (chance := Levelled()).seeded(self.seed), _one_thread():
            batch = call_collate(self.collate, [one.sample for one in samples], split, epoch)
        draws = {f"{name} in collate": draw for name, draw in chance.draws.items()}
        record = BatchRecord(split, records, bool(get_worker_info()), draws, chance.is_incomplete)
        return Envelope(batch, pickle.dumps(record))

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.collate, "set_epoch"):
            self.collate.set_epoch(epoch)


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """As in a loader worker. Several threads would round a large sum differently."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _for_replay(one: Tagged) -> bytes | None:
    with contextlib.suppress(Exception):  # the check that needs it is then skipped, by name
        return cloudpickle.dumps(one.sample) if one.is_streamed else None
    return None
