"""Which samples each rank reads at each step."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate, count, pairwise

import numpy as np

from robusttrain.data.seeding import Purpose, mix

LARGEST_SHUFFLE = 2**31 - 1  # a larger set's order is computed, not stored


@dataclass(slots=True)
class Request:
    """One rank's local batch for one step: the indices or stream positions of each micro-batch."""

    epoch: int
    micro_batches: list[list[int]]
    progress: float = 0.0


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

    def requests(self, plan: BatchPlan, rank: int, steps: range) -> Iterator[Request]:
        """This rank's local batches for `steps`. Starting at any step costs only one shuffle."""
        per_epoch = self.size // plan.global_size
        offset, local_size = sum(plan.local_sizes[:rank]), plan.local_sizes[rank]
        for step in steps:
            epoch, batch = divmod(step, per_epoch)
            if batch == 0 or step == steps.start:
                order = epoch_order(self.size, self.seed, epoch, self.shuffle)
            start = batch * plan.global_size + offset
            own = order(slice(start, start + local_size))
            yield Request(epoch, plan.cut(own), step / self.total_steps)


def stream_requests(plan: BatchPlan, rank: int, epoch: int, readers: int) -> Iterator[Request]:
    """Endless requests that go to each of a rank's readers in turn."""
    local_size = plan.local_sizes[rank]
    for number in count():
        start = number // readers * local_size
        yield Request(epoch, plan.cut(list(range(start, start + local_size))))


def validation_requests(size: int, batch_size: int, rank: int, ranks: int) -> Iterator[Request]:
    """Consecutive whole batches for each rank: no padding, and the same at any world size."""
    batches = split_evenly(-(-size // batch_size), ranks)
    first = sum(batches[:rank])
    for batch in range(first, first + batches[rank]):
        yield Request(0, [list(range(batch * batch_size, min((batch + 1) * batch_size, size)))])
