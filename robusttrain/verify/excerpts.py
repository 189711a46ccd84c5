"""Small parts of the user's datasets, and a collate function that records each sample."""

import contextlib
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from robusttrain.data.identity import sample_namer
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
    """Evenly spaced samples, so that an epoch ends after a few steps."""

    def __init__(self, dataset: Any, size: int) -> None:
        size = min(size, len(dataset))
        self.dataset, self.indices = dataset, [i * len(dataset) // size for i in range(size)]
        self.files = [""] * size
        with contextlib.suppress(Exception):  # the names are only for messages
            if namer := sample_namer(dataset):
                self.files = [namer(index) for index in self.indices]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> Tagged:
        index, file = self.indices[position], self.files[position]
        with _one_thread():
            sample = self.dataset[index]
        return Tagged(sample, position, f"sample {index}" + f" ({file})" * bool(file))

    def describe_sample(self, position: int) -> str:
        return self.files[position] or f"number {self.indices[position]} of the whole set"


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

    def __call__(self, samples: list[Any], split: str) -> Any:
        if not all(isinstance(sample, Tagged) for sample in samples):  # the user's own call
            return self.collate(samples, split)
        records = [
            SampleRecord(one.position, one.label, fingerprints_in(one.sample), _for_replay(one))
            for one in samples
        ]
        with (chance := Levelled()).seeded(self.seed), _one_thread():
            batch = self.collate([one.sample for one in samples], split)
        draws = {f"{name} in collate": draw for name, draw in chance.draws.items()}
        record = BatchRecord(split, records, bool(get_worker_info()), draws, chance.is_incomplete)
        return Envelope(batch, pickle.dumps(record))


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
