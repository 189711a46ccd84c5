"""Compare the ranks' collectives as they come, and remember where they parted."""

import functools
import math
import operator
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from robusttrain.watch import stacks
from robusttrain.watch.command.injected.torch_hooks import RING_LENGTH
from robusttrain.watch.command.raised import Raised

_MOST_SUSPECTS = 64


@dataclass(frozen=True, eq=False)
class Site:
    """Where a collective is called from."""

    stack: stacks.Stack = field(default_factory=list)
    label: str = ""  # of a collective that DDP calls from C++
    has_grad: bool = True
    handling: Raised | None = None  # if it is in an `except` or `finally` block

    @functools.cached_property
    def lines(self) -> int:
        """Equal on two ranks that are at the same lines of the user's code."""
        return hash((self.label, *stacks.user_frames(self.stack)))

    @functools.cached_property
    def is_stand_in(self) -> bool:
        """In `model.join()`, a rank without data matches DDP's calls with some of its own."""
        return any(frame.function.startswith("_match_") for frame in self.stack[:3]) or any(
            frame.file.endswith("algorithms/join.py") for frame in self.stack
        )


class Operation(NamedTuple):
    name: str
    dtype: str = ""  # empty if the ranks may pass different sizes
    shape: tuple[int, ...] = ()
    root: str = ""

    @property
    def essence(self) -> tuple[str, str, int, str]:
        """What the ranks must agree on. A backend does not look at the shape, only at its size."""
        return self.name, self.dtype, math.prod(self.shape), self.root


@functools.lru_cache(maxsize=4096)
def read_operation(text: bytes, label: str) -> Operation:
    name, dtype, sizes, root, *_ = f"{text.rstrip(bytes(1)).decode()}|||".split("|")
    return Operation(name or label, dtype, tuple(map(int, filter(None, sizes.split(",")))), root)


class Collective(NamedTuple):
    position: int  # among the collectives of its group, from 1
    operation: Operation
    site: Site
    batch: int = 0  # the last that the rank drew, from 1 in each pass over a loader
    steps: int = 0  # backward passes begun
    pass_length: int = 0  # the batches of the last loader that it has read to the end
    group: str = ""  # its name, unless it is the default group

    @property
    def moment(self) -> int:
        return self.batch or self.steps


@dataclass(frozen=True)
class Parting:
    """Calls that the backend pairs with each other, although they do not belong together."""

    calls: dict[int, Collective]  # by rank
    strayed: tuple[int, ...] = ()  # the ranks that left the order of earlier steps, if known

    @property
    def position(self) -> int:
        return next(iter(self.calls.values())).position


class CallComparison:
    """Of the ranks of one process group that run on this machine.

    A *clash* pairs different operations, and is always a fault. But a rank that skips a call can go
    on for long, with each of its calls paired with another of the same size. Such a *drift* shows
    in the lines and the batch numbers. Healthy ranks differ in those too, as when rank 0 validates,
    so a drift is forgotten when all ranks begin a step together.
    """

    def __init__(self) -> None:
        self.clash: Parting | None = None
        self.latest: dict[int, Collective] = {}
        self._queues: dict[int, deque[Collective]] = defaultdict(
            lambda: deque(maxlen=8 * RING_LENGTH)
        )
        self._seen: dict[int, set[int]] = defaultdict(set)  # the lines that each rank has been at
        self._suspects: dict[tuple[int, ...], Parting] = {}
        self._successors: dict[int, set[int]] = defaultdict(set)
        self._agreed: list[Collective] = []  # the last pair, if it agreed
        self._moments: list[int] = []  # of the last pair
        self._run: set[tuple[int, int]] = set()  # the changes of line since the last disagreement

    def add(self, rank: int, call: Collective) -> None:
        if rank not in self.latest or call.position > self.latest[rank].position:
            self.latest[rank] = call
            if not self.clash:
                self._queues[rank].append(call)

    def awaited(self, rank: int) -> Collective | None:
        """The first call of the rank that cannot finish, if there is one."""
        if self.clash:
            return self.clash.calls.get(rank)
        return self._queues[rank][0] if self._queues[rank] else None

    def advance(self, ranks: list[int]) -> None:
        queues = [self._queues[rank] for rank in ranks]
        while queues and all(queues) and not self.clash:
            position = max(queue[0].position for queue in queues)
            behind = [queue for queue in queues if queue[0].position < position]
            for queue in behind:  # the watcher has missed these calls of another rank
                queue.popleft()
            if not behind:
                self._compare(ranks, [queue.popleft() for queue in queues])

    @property
    def drift(self) -> Parting | None:
        """Lines that only one rank ever runs, as in `if rank == 0: ... else: ...`, are no drift."""
        for parting in self._suspects.values():
            lines = [call.site.lines for call in parting.calls.values()]
            if any(all(line in self._seen[rank] for rank in parting.calls) for line in lines):
                return parting
        return None

    def _compare(self, ranks: list[int], calls: list[Collective]) -> None:
        lines, moments = [call.site.lines for call in calls], [call.moment for call in calls]
        for rank, line in zip(ranks, lines, strict=True):
            self._seen[rank].add(line)
        earlier, self._moments = self._moments, moments
        is_one_line, clashes = len(set(lines)) == 1, _clash(calls)
        if is_one_line and len(set(moments)) == 1 and not clashes:
            self._agree(calls[0])
        elif not any(call.site.is_stand_in for call in calls):
            parting = Parting(dict(zip(ranks, calls, strict=True)), self._strayed(ranks, calls))
            # Batch numbers count only where every rank has just drawn one.
            is_suspect = not is_one_line or all(map(operator.ne, moments, earlier))
            if clashes:
                self.clash = parting
            elif is_suspect and len(self._suspects) < _MOST_SUSPECTS:
                self._suspects.setdefault(tuple(lines), parting)
            self._agreed, self._run = [], set()

    def _agree(self, call: Collective) -> None:
        for before in self._agreed:
            change = before.site.lines, call.site.lines
            self._successors[change[0]].add(change[1])
            if self._suspects:
                # Without batches or backward passes, a whole turn of the loop stands for a step.
                has_turned = not call.moment and change[0] != change[1] and change in self._run
                self._run.add(change)
                if has_turned or call.moment != before.moment:
                    self._suspects.clear()
        self._agreed = [call]

    def _strayed(self, ranks: list[int], calls: list[Collective]) -> tuple[int, ...]:
        usual = self._successors[self._agreed[0].site.lines] if self._agreed else set()
        strayed = [r for r, call in zip(ranks, calls, strict=True) if call.site.lines not in usual]
        return tuple(strayed) if len(strayed) < len(ranks) else ()


def _clash(calls: list[Collective]) -> bool:
    operations = [call.operation for call in calls]
    if len(set(operations)) == 1:
        return False
    if all(operation.dtype for operation in operations):
        return len({operation.essence for operation in operations}) > 1
    return len({(operation.name, operation.root) for operation in operations}) > 1
