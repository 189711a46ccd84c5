"""Which samples each rank reads at each step."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate, count, pairwise
from typing import Any

import numpy as np

from robusttrain.data.seeding import Purpose, mix

LARGEST_SHUFFLE = 2**31 - 1  # a larger set's order is computed, not stored
NO_VISIT = -1


@dataclass(slots=True)
class Request:
    """One rank's local batch for one step: the indices or stream positions of each micro-batch."""

    epoch: int
    micro_batches: list[list[int]]
    progress: float = 0.0
    step: int = 0
    choice: "Choice | None" = None  # if a sampler or a sequence has chosen the samples


def split_evenly(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


@dataclass(frozen=True)
class BatchPlan:
    global_size: int
    world_size: int
    micro_size: int | None = None

    @property
    def local_sizes(self) -> list[int]:
        return split_evenly(self.global_size, self.world_size)

    def slots_of(self, rank: int) -> range:
        """The places in the global batch that this rank computes."""
        first = sum(self.local_sizes[:rank])
        return range(first, first + self.local_sizes[rank])

    @property
    def micro_batches(self) -> int:
        return -(-self.local_sizes[0] // self.micro_size) if self.micro_size else 1

    @property
    def has_equal_micro_batches(self) -> bool:
        return self.local_sizes[-1] >= self.micro_batches

    @property
    def largest_micro_batch(self) -> int:
        return -(-self.local_sizes[0] // self.micro_batches)

    def cut(self, own: list[int]) -> list[list[int]]:
        """Split a local batch into micro-batches: the same number on all ranks, if possible."""
        sizes = split_evenly(len(own), min(self.micro_batches, len(own)))
        return [own[start:stop] for start, stop in pairwise([0, *accumulate(sizes)])]


@dataclass(slots=True)
class Draw:
    index: int  # names the sample in messages and remedies
    key: Any  # what the dataset is given
    seed: int
    visit: int = NO_VISIT  # for a frame: which pass through which sequence it belongs to

    @classmethod
    def of_key(cls, key: Any, seed: int) -> "Draw":
        index = key if type(key) is int else zlib.crc32(repr(key).encode(errors="replace")) >> 1
        return cls(index, key, seed)


@dataclass(slots=True)
class Choice:
    """A global batch, and the slots of it that one rank reads for each of its forward passes."""

    draws: list[Draw]
    passes: list[list[int]]
    needs_fillers: bool = False  # a pass with no sample must still run, as SyncBN waits for it

    @classmethod
    def of_rank(cls, draws: list[Draw], plan: BatchPlan, rank: int, has_sync_bn: bool) -> "Choice":
        plan = BatchPlan(len(draws), plan.world_size, plan.micro_size)
        passes = plan.cut(list(plan.slots_of(rank)))
        passes += [[] for _ in range((plan.micro_batches if has_sync_bn else 1) - len(passes))]
        return cls(draws, passes, has_sync_bn and plan.world_size > 1)

    def request(self, epoch: int, step: int = 0, progress: float = 0.0) -> Request:
        indices = [[self.draws[slot].index for slot in slots] for slots in self.passes]
        return Request(epoch, indices, progress, step, self)


@dataclass(frozen=True)
class Start:
    """Where a run began. One that goes on from another begins inside an epoch."""

    step: int = 0
    epoch: int = 0
    batch: int = 0  # the steps of that epoch that were already taken
    place: int = 0  # and the samples that they used
    keeps_batch: bool = True  # whether those steps had this run's batch size

    def steps_in(self, epoch: int, size: int, batch_size: int) -> int:
        if epoch != self.epoch:
            return size // batch_size
        return self.batch + self._rest(size, batch_size)

    def steps_until(self, epochs: int, size: int, batch_size: int) -> int:
        if epochs <= self.epoch:
            return self.step
        later = (epochs - self.epoch - 1) * (size // batch_size)
        return self.step + self._rest(size, batch_size) + later

    def place_of(self, epoch: int, batch: int, batch_size: int) -> int:
        if epoch != self.epoch:
            return batch * batch_size
        return self.place + (batch - self.batch) * batch_size

    def position_of(self, step: int, size: int, batch_size: int) -> tuple[int, int]:
        """The step's epoch, and the place of its first sample."""
        taken, rest = step - self.step, self._rest(size, batch_size)
        if taken < rest:
            return self.epoch, self.place + taken * batch_size
        epochs, batch = divmod(taken - rest, size // batch_size)
        return self.epoch + 1 + epochs, batch * batch_size

    def _rest(self, size: int, batch_size: int) -> int:
        return max(size - self.place, 0) // batch_size


def epoch_order(size: int, seed: int, epoch: int, shuffle: bool) -> Callable[[slice], list[int]]:
    """A function from positions in the epoch to the samples there."""
    if not shuffle:
        return lambda places: list(range(size)[places])
    bits = mix(seed, Purpose.ORDER, epoch)
    if size > LARGEST_SHUFFLE:
        return lambda places: [permuted(place, size, bits) for place in range(size)[places]]
    order = np.arange(size, dtype=np.int32)
    # NumPy promises that RandomState, unlike Generator, gives the same numbers in every version.
    np.random.RandomState([bits >> 32, bits & 0xFFFFFFFF]).shuffle(order)
    return lambda places: order[places].tolist()


def permuted(place: int, size: int, key: int) -> int:
    """One entry of a random permutation: a Feistel network, repeated until the result fits."""
    half = ((size - 1).bit_length() + 1) // 2
    mask = (1 << half) - 1
    while True:
        left, right = place >> half, place & mask
        for round_number in range(8):
            left, right = right, left ^ (mix(key, round_number, right) & mask)
        if (place := left << half | right) < size:
            return place


@dataclass(frozen=True)
class Sampler:
    size: int
    seed: int
    shuffle: bool
    total_steps: int
    start: Start = Start()

    def requests(self, plan: BatchPlan, rank: int, steps: range) -> Iterator[Request]:
        """This rank's local batches for `steps`. Starting at any step costs only one shuffle."""
        slots = plan.slots_of(rank)
        for step in steps:
            epoch, place = self.start.position_of(step, self.size, plan.global_size)
            if place == 0 or step == steps.start:
                order = epoch_order(self.size, self.seed, epoch, self.shuffle)
            own = order(slice(place + slots.start, place + slots.stop))
            yield Request(epoch, plan.cut(own), step / self.total_steps, step)


def stream_requests(plan: BatchPlan, rank: int, epoch: int, readers: int) -> Iterator[Request]:
    """Endless requests that go to each of a rank's readers in turn."""
    local_size = plan.local_sizes[rank]
    for number in count():
        start = number // readers * local_size
        yield Request(epoch, plan.cut(list(range(start, start + local_size))), step=number)


def validation_requests(size: int, batch_size: int, rank: int, ranks: int) -> Iterator[Request]:
    """Consecutive whole batches for each rank: no padding, and the same at any world size."""
    batches = split_evenly(-(-size // batch_size), ranks)
    first = sum(batches[:rank])
    for batch in range(first, first + batches[rank]):
        yield Request(0, [list(range(batch * batch_size, min((batch + 1) * batch_size, size)))])
