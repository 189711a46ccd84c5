"""Decide from the ranks' states which are at fault, and when to act. No side effects."""

import enum
from dataclasses import dataclass, field, replace

from robusttrain.config.schema import GuardsConfig
from robusttrain.watch.heartbeat import NO_SAMPLE, Phase
from robusttrain.watch.waits import Waits

BUSY_FACTOR = 4
SYNC_BN = "SyncBN"


@dataclass
class RankView:
    """What the watcher knows of one rank. It is sent to other machines as JSON."""

    rank: int
    host: str = ""
    pid: int = 0
    phase: int = Phase.STARTING
    step: int = 0
    warm: bool = False
    usual_step_seconds: float = 0.0
    collective: str = ""
    collectives: int = 0  # of SyncBN, started so far
    gpu_waits: bool = False  # its GPU waits in one of our collectives, while the host has run ahead
    sample: int = NO_SAMPLE
    epoch: int = 0
    file: str = ""
    worker_pid: int = 0
    worker_starting: bool = False
    worker_stopped: bool = False
    quiet: float = 0.0  # seconds without progress
    idle: float = 0.0  # of those, the latest seconds without computing or I/O
    stopped: bool = False
    debugged: bool = False
    compiling: bool = False
    hook_on_stack: bool = False
    place: str = ""
    entry_place: str = ""
    doing: str = ""  # in place of the phase, for a job that has no heartbeat
    stray: str = ""  # the collective of the user's own code that it is blocked in
    ending: str = ""
    unreachable: bool = False
    split: str = "train"  # the set that `sample` belongs to

    @property
    def waiting(self) -> bool:
        return bool(self.collective or self.stray) and not self.stopped

    @property
    def in_hook(self) -> bool:
        """Some hooks, such as `on_save_state`, also run in other phases."""
        return (self.phase == Phase.REPORTING or self.hook_on_stack) and not self.waiting


@dataclass(frozen=True)
class Limit:
    key: str
    idle: float
    busy: float

    def left(self, view: RankView) -> float:
        return min(self.idle - view.idle, self.busy - view.quiet)


class StallKind(enum.Enum):
    STUCK = "stuck"
    MISMATCH = "mismatch"
    LINK = "link"
    PAUSED = "paused"


@dataclass(frozen=True)
class Stall:
    kind: StallKind
    culprits: list[RankView]
    others: list[RankView]
    seconds: float
    seconds_left: float = float("inf")
    key: str = "guards.hang_timeout"


@dataclass
class TimeLimits:
    guards: GuardsConfig = field(default_factory=GuardsConfig)
    supervised: bool = True
    stalled_step: int | None = None  # where the last attempt stalled
    stopping: bool = False

    def long_limit(self, name: str) -> float:
        return getattr(self.guards, name) or max(6 * self.guards.hang_timeout, Waits.long_limit)

    def for_collective(self, phase: Phase) -> tuple[str, float]:
        """The key and the value of the limit on waiting for another rank."""
        if phase == Phase.COMPUTING:
            return "hang_timeout", self.guards.hang_timeout
        name = _long_limit_of(phase) or "save_timeout"  # after a step, rank 0 may be saving
        return name, self.long_limit(name)

    def limit(self, view: RankView) -> Limit:
        limit = self._usual_limit(view)
        if self.stopping and view.phase != Phase.SAVING:
            # A scheduler that asks for a stop soon sends SIGKILL.
            soon = max(Waits.stop, 3 * view.usual_step_seconds)
            return Limit(limit.key, min(limit.idle, soon), min(limit.busy, soon))
        return limit

    def _usual_limit(self, view: RankView) -> Limit:
        hang = max(self.guards.hang_timeout, 5 * view.usual_step_seconds)
        if view.waiting and view.phase == Phase.PROBING:  # short, so that a fallback is tried soon
            seconds = self.guards.startup_timeout or Waits.probe
            return Limit("guards.startup_timeout", seconds, seconds)
        if view.waiting or view.stopped or view.worker_stopped or view.sample != NO_SAMPLE:
            return Limit("guards.hang_timeout", hang, hang)
        is_starting = view.compiling or view.worker_starting
        if name := "startup_timeout" if is_starting else _long_limit_of(view.phase):
            seconds = self.long_limit(name)
            return Limit(f"guards.{name}", seconds, BUSY_FACTOR * seconds)
        if view.warm or view.step == self.stalled_step:
            idle = busy = hang if view.warm else max(hang, Waits.repeated_step)
        else:
            idle = max(2 * hang, Waits.first_step)
            busy = BUSY_FACTOR * self.long_limit("startup_timeout")
        if not view.in_hook:
            return Limit("guards.hang_timeout", idle, busy)
        key = "guards.eval_timeout" if view.idle < view.quiet / 2 else "guards.hang_timeout"
        return Limit(key, idle, max(busy, BUSY_FACTOR * self.long_limit("eval_timeout")))

    def is_worth_explaining(self, view: RankView) -> bool:
        limit = self.limit(view)
        if view.in_hook and view.idle < limit.idle / 2:
            soonest = min(Waits.explain, limit.busy / 2)
        else:
            soonest = min(Waits.explain, limit.idle / 2)
        return view.quiet >= max(soonest, 3 * view.usual_step_seconds)


def _long_limit_of(phase: int) -> str | None:
    """The `guards` key that limits this phase. None for the phases of a training step."""
    if phase <= Phase.RESTORING:
        return "startup_timeout"
    if phase in (Phase.EVALUATING, Phase.SCORING):
        return "eval_timeout"
    return "save_timeout" if phase >= Phase.SAVING else None


def find_stall(views: list[RankView], limits: TimeLimits) -> Stall | None:
    live = [view for view in views if not view.ending]
    if not live:
        return None
    live = _with_gpu_waits(live)

    def stall(kind: StallKind, culprits: list[RankView]) -> Stall:
        others = [view for view in live if view not in culprits]
        if kind is StallKind.PAUSED:
            return Stall(kind, culprits, others, 0)
        left = [limits.limit(view).left(view) for view in culprits]
        # Act when any stuck rank reaches its limit, or when all waiting ranks have.
        soonest = min(left) if kind is StallKind.STUCK else max(left)
        seconds = min(view.quiet for view in culprits)
        return Stall(kind, culprits, others, seconds, soonest, limits.limit(culprits[0]).key)

    if debugged := [view for view in live if view.debugged]:
        return stall(StallKind.PAUSED, debugged)
    if all(view.stopped for view in live) and (len(views) > 1 or not limits.supervised):
        return stall(StallKind.PAUSED, live)
    if lost := [view for view in live if view.unreachable and limits.is_worth_explaining(view)]:
        reachable = [view for view in live if not view.unreachable]
        if all(view.waiting and limits.is_worth_explaining(view) for view in reachable):
            return stall(StallKind.LINK, lost + reachable)
    if working := [view for view in live if not view.waiting and not view.unreachable]:
        stuck = [view for view in working if limits.is_worth_explaining(view)]
        return stall(StallKind.STUCK, stuck) if stuck else None
    if not all(limits.is_worth_explaining(view) for view in live):
        return None
    strays = {view.place if view.stray else "" for view in live}
    most = max(view.collectives for view in live)
    skipped = any(v.collectives < most and not v.collective.startswith(SYNC_BN) for v in live)
    mismatched = len(strays) > 1 or (skipped and len({view.host for view in live}) == 1)
    return stall(StallKind.MISMATCH if mismatched else StallKind.LINK, live)


def _with_gpu_waits(views: list[RankView]) -> list[RankView]:
    """On a GPU the host runs ahead of a collective, and blocks in some later line. So a rank counts
    as waiting, whatever its stack shows, if it has started a collective that another has not."""
    fewest = min(view.collectives for view in views)
    # A rank's report about its GPU can be a second old, so it counts only when all ranks wait.
    all_wait = all(view.waiting or view.gpu_waits for view in views)
    name = f"{SYNC_BN if any(view.collectives for view in views) else 'a collective'}, on its GPU"
    return [
        replace(view, collective=view.collective or name)
        if view.collectives > fewest or (all_wait and view.gpu_waits)
        else view
        for view in views
    ]
