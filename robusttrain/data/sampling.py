"""Which samples each rank reads at each step."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, count, pairwise

import numpy as np

from robusttrain.data.seeding import Purpose, mix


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


def epoch_order(size: int, seed: int, epoch: int, shuffle: bool) -> np.ndarray:
    if not shuffle:
        return np.arange(size)
    # NumPy promises that RandomState, unlike Generator, gives the same numbers in every version.
    bits = mix(seed, Purpose.ORDER, epoch)
    return np.random.RandomState([bits >> 32, bits & 0xFFFFFFFF]).permutation(size)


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
        order = np.empty(0)
        for step in steps:
            epoch, batch = divmod(step, per_epoch)
            if batch == 0 or step == steps.start:
                order = epoch_order(self.size, self.seed, epoch, self.shuffle)
            start = batch * plan.global_size + offset
            own = order[start : start + local_size].tolist()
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
