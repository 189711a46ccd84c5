"""Warn when a watched job is running out of host memory or /dev/shm. It never acts."""

import contextlib
from collections import Counter

import psutil

from robusttrain.watch import memory
from robusttrain.watch.command.job import WatchedJob
from robusttrain.watch.command.tree import ProcessTree
from robusttrain.watch.memory import Pressure

_FIXES = {
    Pressure.LOW: "Look for a cache or list that grows, lower num_workers, or allow more memory.",
    Pressure.CRITICAL: "The kernel is about to kill a process.",
}
_SHARED_FIX = (
    "Loader workers pass their batches through it: lower num_workers or prefetch_factor, or raise "
    "Docker's --shm-size."
)
_AGAIN_SECONDS = 600.0
_RECENT_SECONDS = 30.0


class MemoryAlarms:
    def __init__(self, job: WatchedJob, tree: ProcessTree) -> None:
        self.job, self.tree = job, tree
        self.gauge = memory.MemoryGauge()
        self._since_true: dict[object, float] = {}  # for each alarm that has been given
        self._texts: dict[object, str] = {}

    def check(self, elapsed: float) -> list[str]:
        """Each alarm is given once, and again only after it has long been over."""
        self._since_true = {
            topic: seconds + elapsed
            for topic, seconds in self._since_true.items()
            if seconds < _AGAIN_SECONDS
        }
        alarms: dict[object, str] = {}
        state = self.gauge.read(elapsed)
        if (level := self.gauge.judge(state, elapsed)) is not Pressure.NONE:
            if level not in self._since_true:
                alarms[level] = f"{memory.low_memory(state, self._holders())} {_FIXES[level]}"
            self._since_true[level] = 0
        if shared := memory.shared_memory_if_full():
            if "shm" not in self._since_true:
                alarms["shm"] = f"{memory.full_shared_memory(shared, self._names())} {_SHARED_FIX}"
            self._since_true["shm"] = 0
        self._texts |= alarms
        return list(alarms.values())

    @property
    def last_alarm(self) -> str:
        """One that held until a moment ago, and so may explain a crash."""
        recent = [
            t for t in self._texts if self._since_true.get(t, _AGAIN_SECONDS) < _RECENT_SECONDS
        ]
        return f"Shortly before: {self._texts[recent[-1]]}" if recent else ""

    def _names(self) -> dict[int, str]:
        """Every process of the job. One that is no rank or worker counts with its parent."""
        names: dict[int, str] = {}
        for process in self.tree.refresh():
            with contextlib.suppress(psutil.Error):
                names[process.pid] = f"process {process.pid} ({process.name()})"
        known = [one for one in self.job.processes.values() if one.is_alive]
        for one in sorted(known, key=lambda one: one.born):
            if one.membership or one.owner:
                below = (child.pid for child in self.tree.below(one.pid))
                name = self.job.name_of(one) + "s" * bool(one.owner)
                names |= dict.fromkeys([one.pid, *below], name)
        return names

    def _holders(self) -> dict[str, int]:
        holders: Counter[str] = Counter()
        for pid, name in self._names().items():
            with contextlib.suppress(psutil.Error):
                holders[name] += memory.held_by(psutil.Process(pid))
        return dict(holders.most_common(8))
