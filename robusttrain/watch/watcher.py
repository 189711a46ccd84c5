"""The watcher of one machine's ranks, for one attempt. It runs in a process that is not a rank."""

import time
from collections.abc import Mapping
from dataclasses import asdict
from typing import NamedTuple

from robusttrain.rundir import console
from robusttrain.rundir.folder import RunFolder
from robusttrain.rundir.remedies import StalledSample
from robusttrain.watch import blame, messages
from robusttrain.watch.control_dir import INTERRUPT_SIGNAL, ControlDir, Flag
from robusttrain.watch.heartbeat import NO_SAMPLE, HeartbeatReading, Phase
from robusttrain.watch.memory import MemoryGuard
from robusttrain.watch.observer import RankObserver, kill, send_signal
from robusttrain.watch.outcome import Ending, Outcome, StopReason
from robusttrain.watch.pace import PaceGuard
from robusttrain.watch.stalls import RankView, Stall, StallKind, TimeLimits, find_stall
from robusttrain.watch.status_writer import StatusWriter
from robusttrain.watch.waits import Waits

POLL_SECONDS = 0.2
_PUBLISH_SECONDS = 1.0


class Watched(NamedTuple):
    """One attempt of a run, on one machine."""

    control: ControlDir
    run_dir: str
    attempt: str  # the same on all machines
    ranks: list[int]


class Watcher:
    def __init__(self, watched: Watched, limits: TimeLimits) -> None:
        self.control, self.folder, self.limits = watched.control, RunFolder(watched.run_dir), limits
        self.observers = {rank: RankObserver(self.control, rank) for rank in watched.ranks}
        self.status_writer = StatusWriter(self.folder, watched.attempt, watched.ranks[0])
        self.memory = MemoryGuard(limits.guards.memory_limit_gb)
        self.pace = PaceGuard()
        self.outcomes: dict[int, Outcome] = {}
        self.own_fault: Outcome | None = None  # a stall, which no rank can report itself
        self.remote: list[RankView] = []
        self._last_poll = time.monotonic()
        self._clock = self._next_publish = self._next_inspection = 0.0
        self._explained_after: float | None = None
        self._paused = self._was_cleared = False
        self._interrupted: dict[int, tuple[float, Outcome]] = {}
        self._killed: dict[int, float] = {}

    @property
    def views(self) -> list[RankView]:
        return [observer.view for observer in self.observers.values()]

    @property
    def readings(self) -> dict[int, HeartbeatReading]:
        return {rank: o.reading for rank, o in self.observers.items() if o.reading}

    @property
    def fault(self) -> Outcome | None:
        return self.own_fault or blame.root_cause(list(self.outcomes.values()))

    def poll(self, gone: Mapping[int, int | None]) -> None:
        """`gone` maps the ranks whose processes have ended to their exit status, if known."""
        now = time.monotonic()
        # Time during which the watcher itself was suspended does not count toward any limit.
        elapsed, self._last_poll = min(now - self._last_poll, 5 * POLL_SECONDS), now
        self._clock += elapsed
        self._restore_files(gone)
        self._observe(gone, elapsed)
        self.limits.stopping = self.control.flags[Flag.STOP] > StopReason.RELAUNCH
        present = [view for view in self.views if view.rank not in gone]
        self._follow_up_interrupts()
        has_remote_fault = any(v.ending not in ("", "finished", "stopped") for v in self.remote)
        if self.fault or has_remote_fault:
            self._end_survivors(present)
        else:
            self._check_progress()
            self._check_memory(present, elapsed)
        for view in present:
            lingers = view.ending and view.phase == Phase.EXITING and view.quiet > Waits.exit
            if lingers and view.rank not in self._killed:
                console.warn(f"Rank {view.rank} has ended but does not exit. Killing it.")
                self._kill(view)
        if self._clock >= self._next_publish:
            self._next_publish = self._clock + _PUBLISH_SECONDS
            self._publish()

    def has_killed_long_ago(self, rank: int) -> bool:
        return self._clock - self._killed.get(rank, self._clock) > Waits.interrupt

    def write_diagnosis(self, fault: Outcome, action: str = "") -> None:
        parts = [fault.message, action, fault.traceback, fault.evidence]
        self.status_writer.diagnose("\n\n".join(part.rstrip() for part in parts if part))
        self.status_writer.flush()

    def close(self) -> None:
        self._publish(last=True)
        self.status_writer.close()

    def _restore_files(self, gone: Mapping[int, int | None]) -> None:
        is_lost = any(o.has_lost_files() for rank, o in self.observers.items() if rank not in gone)
        if is_lost or not self.control.path.exists():
            self.control.restore()
            if not self._was_cleared:
                self._was_cleared = True
                message = (
                    f"Something deleted the watcher's files in {self.control.path}. The run goes "
                    "on. If it stalls, set TMPDIR to a folder that is not cleared."
                )
                self._announce("warning", self.views[0], message)

    def _observe(self, gone: Mapping[int, int | None], elapsed: float) -> None:
        for rank, observer in self.observers.items():
            view = observer.view
            observer.update(elapsed)
            outcome = self.outcomes.get(rank) or self.control.outcome(rank)
            if outcome is None and rank in gone and rank not in self._killed:
                outcome = blame.death(self.control, view, gone[rank])
                if outcome.ending is Ending.CRASH:
                    self._blame_sample(view, outcome)
            if outcome:
                self.outcomes[rank] = outcome
            view.ending = outcome.ending if outcome else "killed" if rank in gone else ""
        # While one rank scans or downloads, the others often wait for it on a file lock.
        building = [o for o in self.observers.values() if o.view.phase == Phase.BUILDING]
        for observer in building:
            if not observer.view.stopped:
                observer.view.quiet = min(other.view.quiet for other in building)
                observer.view.idle = min(other.view.idle for other in building)
        self.remote = self.status_writer.remote_views(elapsed)
        # So too in a hook, where they may wait for a file that one of them writes.
        in_hooks = [view for view in self.views + self.remote if view.in_hook and not view.ending]
        for view in in_hooks:
            view.idle = min(other.idle for other in in_hooks)

    def _check_progress(self) -> None:
        stall = self._find_stall()
        if stall is None or stall.kind is not StallKind.LINK:
            self.control.flags[Flag.EXTEND_DEADLINE] += 1
        if stall or any(view.in_hook and view.quiet > 1 for view in self.views):
            self.pace.reset()
        paused = stall is not None and stall.kind is StallKind.PAUSED
        if stall and paused:
            if not self._paused:
                self._announce("paused", stall.culprits[0], messages.explain(stall))
            for observer in self.observers.values():
                observer.restart_clock()
        elif stall is None:
            if self._explained_after is not None and not self._interrupted:
                console.warn("The run is moving again.")
                self.status_writer.withdraw_diagnosis()
            self._explained_after = None
        elif stall.seconds_left <= 0:
            self._act(stall)
        elif stall.seconds >= 3 * (self._explained_after or 0):
            self._explain(stall)
        self._paused = paused

    def _find_stall(self) -> Stall | None:
        """Dumps the stacks again whenever they could change the result."""
        stall = find_stall(self.views + self.remote, self.limits)
        if stall is None:
            self._next_inspection = 0.0
            return None
        if self._clock >= self._next_inspection or stall.seconds_left <= 0:
            self._next_inspection = self._clock + Waits.inspect
            for observer in self.observers.values():
                if not observer.view.ending:
                    observer.inspect()
                    observer.update(0)
            stall = find_stall(self.views + self.remote, self.limits)
        return stall

    def _explain(self, stall: Stall) -> None:
        self._explained_after = stall.seconds
        busy = all(view.idle < view.quiet / 2 and not view.waiting for view in stall.culprits)
        limit = self.limits.limit(stall.culprits[0])
        left = limit.busy - stall.seconds if busy else stall.seconds_left
        plan = f"{'It is busy, so w' if busy else 'W'}aiting up to {left:.0f} s more."
        message = f"{messages.explain(stall)}\n{plan} {messages.advice(stall)}"
        self.status_writer.diagnose(f"{message}\n\n{self._all_stacks()}", provisional=True)
        self._announce("stall", stall.culprits[0], f"{message}{self._stacks_line()}")

    def _act(self, stall: Stall) -> None:
        first = stall.culprits[0]
        endings = {StallKind.MISMATCH: Ending.FAILED, StallKind.LINK: Ending.LINK}
        fault = Outcome(
            endings.get(stall.kind, Ending.STALL),
            f"{messages.explain(stall)}\n{messages.advice(stall)}",
            first.step,
            first.rank,
            place=first.place,
            evidence=self._all_stacks(),
            while_starting=first.phase <= Phase.RESTORING,
            stop_reason=self.control.flags[Flag.STOP],
        )
        if first.stopped:
            fault.ending = Ending.KILLED  # stopped from outside, so it need not happen again
        elif stall.kind is StallKind.LINK and first.phase == Phase.PROBING:
            fault.ending = Ending.PROBE
        self._explained_after = None
        loading = stall.kind is StallKind.STUCK and all(map(_is_loading, stall.culprits))
        local = [view for view in stall.culprits if view.rank in self.observers]
        if not loading:
            self.own_fault = fault
        elif local:
            self.status_writer.diagnose(f"{fault.message}\n\n{fault.evidence}")
            self._announce("stall", first, f"{fault.message}{self._stacks_line()}")
        for view in local:
            self.observers[view.rank].restart_clock()
            if view.stopped:
                self._kill(view)
            elif loading and view.worker_pid:
                kill(view.worker_pid)  # the rank sees that, and starts another
            elif not view.collective:  # in one of our collectives, it obeys Flag.ABORT
                self._interrupted[view.rank] = self._clock, fault
                send_signal(view.pid, INTERRUPT_SIGNAL)

    def _follow_up_interrupts(self) -> None:
        for rank, (since, fault) in list(self._interrupted.items()):
            observer = self.observers[rank]
            if observer.moved or observer.view.ending:
                del self._interrupted[rank]
            elif self._clock - since > Waits.interrupt:  # it is stuck outside Python
                del self._interrupted[rank]
                self._blame_sample(observer.view, fault)
                self.own_fault = self.own_fault or fault
                if not self.limits.supervised:
                    console.warn(f"{fault.message}\nRank {rank} does not respond. Killing it.")
                    self.write_diagnosis(fault)
                self._kill(observer.view)

    def _blame_sample(self, view: RankView, fault: Outcome) -> None:
        """Without workers, a sample can stall or crash the rank. Store it for the next attempt."""
        if view.sample >= 0 and not view.worker_pid:
            stalled = StalledSample(view.split, view.sample, view.epoch)
            if problem := self.status_writer.add_remedy(stalled):
                fault.message += f"\nThe sample is to be replaced. {problem}"
            else:
                fault.ending = Ending.REMEDIED
            details = {"rank": view.rank, **asdict(stalled)}
            self.status_writer.record(stalled.kind, view.step, fault.message, **details)

    def _end_survivors(self, present: list[RankView]) -> None:
        """After a fault: let the survivors save, and kill those that cannot."""
        if not self.control.flags[Flag.ABORT]:
            self.control.flags[Flag.ABORT] = 1
            for observer in self.observers.values():
                observer.restart_clock()
        for view in present:
            if view.ending and not self.limits.supervised and view.phase == Phase.EXITING:
                continue
            if view.phase == Phase.SAVING and not view.stopped:
                timeout = self.limits.long_limit("save_timeout")
            elif view.phase <= Phase.RESTORING and self.limits.supervised and not view.ending:
                timeout = POLL_SECONDS  # it has nothing to save
            elif view.waiting or view.stopped:
                timeout = Waits.interrupt
            else:
                timeout = max(Waits.survivor, 3 * view.usual_step_seconds)
            if view.quiet >= timeout:
                self._kill(view)

    def _check_memory(self, present: list[RankView], elapsed: float) -> None:
        processes = {view.rank: view.pid for view in present if view.pid and not view.ending}
        if not processes or self.limits.stopping:
            return
        if alarm := self.memory.check(processes, elapsed):
            self.control.flags[Flag.RECYCLE_WORKERS] += alarm.recycle
            if alarm.stop:
                self.control.flags[Flag.STOP] = StopReason.MEMORY
                self.status_writer.diagnose(alarm.message)
            self._announce("memory", present[0], alarm.message)

    def _publish(self, last: bool = False) -> None:
        self.status_writer.publish(self.views, self.readings.get(0))
        if not self.fault:
            for slowness in self.pace.check(self.readings, last):
                self._announce(slowness.kind, self.observers[slowness.rank].view, slowness.message)

    def _announce(self, kind: str, view: RankView, message: str) -> None:
        """Write the files first, so that they agree with the message once it is printed."""
        self.status_writer.publish(self.views, self.readings.get(0))
        self.status_writer.record(kind, view.step, message, rank=view.rank)
        self.status_writer.flush()
        console.warn(message)

    def _kill(self, view: RankView) -> None:
        self._killed.setdefault(view.rank, self._clock)
        kill(view.pid)

    def _stacks_line(self) -> str:
        return self.folder.diagnosis_pointer("\nAll stacks")

    def _all_stacks(self) -> str:
        observers = self.observers.values()
        return messages.all_stacks(item for one in observers for item in one.dumps.items())


def _is_loading(view: RankView) -> bool:
    """Whether the stall is in the data, where the rank itself can try again."""
    return not view.stopped and (view.worker_pid > 0 or view.sample > NO_SAMPLE)
