"""Datasets of frames, and which frame each slot of the batch reads at each step."""

import copy
import functools
from collections.abc import Hashable, Iterable, Iterator, Sized
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import IterableDataset, Subset

from robusttrain.data.sampling import Choice, Draw, Request, epoch_order, validation_requests
from robusttrain.data.seeding import Purpose, mix
from robusttrain.errors import ConfigError


class Sequences(Subset[Any]):
    """Marks a dataset as frames: `ids[i]` names the sequence of frame `i`.

    The frames of one sequence must be in the order of their indices. Return it from
    `build_dataset`, and each slot of the batch follows one sequence at a time.
    """

    def __init__(self, dataset: Any, ids: Iterable[Hashable]) -> None:
        if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
            raise ConfigError(
                f"Sequences was given a {type(dataset).__name__}. Give it a dataset of single "
                "frames, with __len__ and __getitem__."
            )
        super().__init__(dataset, range(len(dataset)))  # type: ignore[arg-type]
        numbers = _numbered(ids)
        if len(numbers) != len(dataset):
            raise ConfigError(
                f"Sequences was given {len(numbers):,} ids for {len(dataset):,} frames. Give one "
                "for each frame, which names its sequence: ['a', 'a', 'a', 'b', 'b']."
            )
        self.frames_by_sequence = np.argsort(numbers, kind="stable")
        self.sequence_bounds = np.concatenate([[0], np.bincount(numbers).cumsum()])

    def __getattr__(self, name: str) -> Any:
        if name == "dataset" or name.startswith("__"):  # while it is unpickled
            raise AttributeError(name)
        return getattr(self.dataset, name)


def _numbered(ids: Any) -> np.ndarray:
    numbers: dict[Hashable, int] = {}
    try:
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        # Equal tensors have different hashes.
        plain = (one.item() if hasattr(one, "item") else one for one in ids)
        return np.fromiter((numbers.setdefault(one, len(numbers)) for one in plain), np.int64)
    except TypeError as error:
        raise ConfigError(
            f"Sequences cannot use these ids ({error}). Give one name or number for each frame."
        ) from None


def sequence_count(sequences: Sequences) -> int:
    return len(sequences.sequence_bounds) - 1


def frames_of(sequences: Sequences, number: int) -> np.ndarray:
    start, stop = sequences.sequence_bounds[number : number + 2]
    return sequences.frames_by_sequence[start:stop]


class Slot(NamedTuple):
    visit: int  # counts the sequences that the run has begun
    sequence: int
    frame: int


class SlotCursor:
    """A slot whose sequence has ended takes the next of an endless queue, shuffled in rounds.

    So no sequence is cut, not even at the end of an epoch.
    """

    def __init__(self, sequences: Sequences, seed: int, shuffle: bool) -> None:
        self._sequences, self._seed, self._count = sequences, seed, sequence_count(sequences)
        self._order_of = functools.lru_cache(maxsize=2)(
            lambda number: epoch_order(self._count, seed, number, shuffle)
        )
        self.slots: list[Slot] = []
        self.next_visit = 0

    def place(self, slots: list[Slot], next_visit: int, size: int) -> None:
        """Go on from `slots`. If the batch has another `size`, slots are added or dropped."""
        self.next_visit = next_visit
        self.slots = slots[:size] + [self._begin() for _ in range(size - len(slots))]

    def advance(self) -> None:
        self.slots = [
            slot._replace(frame=slot.frame + 1)
            if slot.frame + 1 < len(frames_of(self._sequences, slot.sequence))
            else self._begin()
            for slot in self.slots
        ]

    def ahead(self) -> Iterator[list[Draw]]:
        """The batches from here on. The cursor itself stays where it is."""
        cursor = copy.copy(self)
        while True:
            yield [
                _draw(self._sequences, slot, mix(self._seed, Purpose.SEQUENCE, slot.visit))
                for slot in cursor.slots
            ]
            cursor.advance()

    def _begin(self) -> Slot:
        visit, self.next_visit = self.next_visit, self.next_visit + 1
        number, place = divmod(visit, self._count)
        return Slot(visit, self._order_of(number)(slice(place, place + 1))[0], 0)


def _draw(sequences: Sequences, slot: Slot, seed: int) -> Draw:
    """All frames of a visit have one seed, so that a flip or a crop holds along the sequence."""
    index = int(frames_of(sequences, slot.sequence)[slot.frame])
    return Draw(index, index, seed, slot.visit)


def sequence_requests(
    sequences: Sequences, seed: int, batch_size: int, micro_size: int, rank: int, ranks: int
) -> Iterator[Request]:
    """For evaluation: groups of whole sequences, side by side. The same at any world size."""
    for group in validation_requests(sequence_count(sequences), batch_size, rank, ranks):
        lengths = {number: len(frames_of(sequences, number)) for number in group.micro_batches[0]}
        for frame in range(max(lengths.values())):
            draws = [
                _draw(sequences, Slot(n, n, frame), mix(seed, Purpose.VAL_SAMPLE, 0, n))
                for n, length in lengths.items()
                if frame < length
            ]
            slots = list(range(len(draws)))
            passes = [slots[start : start + micro_size] for start in slots[::micro_size]]
            yield Choice(draws, passes).request(epoch=0)
