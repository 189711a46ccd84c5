"""Follow one run of a watched command, and say what is wrong with it."""

import contextlib
import os
import socket
import tempfile
import time
from pathlib import Path

import psutil

from robusttrain.rundir import console
from robusttrain.watch import messages
from robusttrain.watch.command import activity, crashes, partings, reports
from robusttrain.watch.command.activity import Sign
from robusttrain.watch.command.clock import StallClock
from robusttrain.watch.command.injected import recorder
from robusttrain.watch.command.job import Cohort, WatchedJob, World
from robusttrain.watch.command.memory_alarms import MemoryAlarms
from robusttrain.watch.command.processes import JobProcess
from robusttrain.watch.command.standing import Standing, standings_of
from robusttrain.watch.command.tree import ProcessTree, name_process
from robusttrain.watch.command.visibility import NO_PYTHON, Visibility, works_elsewhere
from robusttrain.watch.stalls import StallKind
from robusttrain.watch.waits import Waits
from robusttrain.wording import listed

POLL_SECONDS = 0.4
_LOOKS_BEFORE_A_REPORT = 5
_EARLY_SECONDS = 30.0  # until a job's ranks have joined, its processes are listed more often
_TOUCH_SECONDS = 3600.0
_LINGER_SECONDS = 3.0


class JobMonitor:
    def __init__(
        self,
        job: WatchedJob,
        tree: ProcessTree,
        pid: int,
        explain_after: float,
        kill_after: float | None,
    ) -> None:
        self.job, self.tree = job, tree
        self.kill_after = kill_after
        self.explain_after = min(explain_after, kill_after or explain_after)
        self.visibility = Visibility(job, pid)
        self.memory = MemoryAlarms(job, tree)
        self.verdict = ""  # the report, once the job is to be ended
        self._clocks: dict[World | None, StallClock] = {}
        self._last_stall = ""
        self._last_poll = time.monotonic()
        self._seconds = self._next_listing = self._last_touch = 0.0

    def poll(self) -> None:
        now = time.monotonic()
        # Time during which the watcher itself was suspended does not count toward any limit.
        elapsed, self._last_poll = min(now - self._last_poll, 5 * POLL_SECONDS), now
        self._seconds += elapsed
        if self.job.has_lost_files:  # without stacks, slow cannot be told from stuck
            if notice := self.visibility.lost_files():
                console.warn(notice)
            return
        self.job.update()
        cohorts = self.job.cohorts()
        self._clocks = {one.world: self._clocks.get(one.world) or StallClock() for one in cohorts}
        if due := [one for one in cohorts if self._advance(one, self._clocks[one.world], elapsed)]:
            self._look_at(due)
        notices = self.memory.check(elapsed)
        if self._seconds >= self._next_listing and not self.visibility.has_spoken:
            is_early = self._seconds < _EARLY_SECONDS and not self.job.worlds
            self._next_listing = self._seconds + (1 if is_early else 10)
            notices.append(self.visibility.check(self.tree.refresh(), self._seconds))
        for notice in filter(None, notices):
            console.warn(notice)
        if self._seconds - self._last_touch > _TOUCH_SECONDS:
            self._last_touch = self._seconds
            self.job.touch_files()

    def closing_words(self, status: int) -> str:
        """After the command has exited by itself."""
        deadline = time.monotonic() + (_LINGER_SECONDS if status else 0)
        self.job.update()
        while self.live_ranks() and time.monotonic() < deadline:  # they may have more to print
            time.sleep(POLL_SECONDS / 4)
            self.job.update()
        self.job.update()  # for the last calls of the ranks that have just been found dead
        if not self.job.has_seen_any:
            return "" if self.visibility.has_spoken else NO_PYTHON
        if crash := crashes.crash_report(self.job, status != 0, self._last_stall):
            return "\n".join(filter(None, (self.memory.last_alarm, crash)))
        return partings.unnoticed_clash(self.job.worlds[-1]) if self.job.worlds else ""

    def live_ranks(self) -> list[JobProcess]:
        return [one for one in self.job.processes.values() if one.membership and one.is_alive]

    def _advance(self, cohort: Cohort, clock: StallClock, elapsed: float) -> bool:
        """Whether it is time to look at the cohort's stacks."""
        live = [process for process in cohort.members if process.is_alive]
        loading = [process for process in live if process.state[recorder.FETCHING]]
        workers = [worker for process in loading for worker in self.job.workers_of(process)]
        progress = tuple((one.pid, one.state[recorder.MOVED_AT]) for one in live + workers)
        if clock.advance(elapsed, progress, live[0].state[recorder.STEPS] if live else 0):
            self._moves_again(cohort, clock)
        interval = min(self._limit(clock), Waits.explain) / _LOOKS_BEFORE_A_REPORT
        return self.job.has_seen_any and clock.quiet - clock.looked_at >= interval

    def _limit(self, clock: StallClock) -> float:
        return max(self.explain_after, 3 * clock.usual_step_seconds)

    def _moves_again(self, cohort: Cohort, clock: StallClock) -> None:
        # A rank that fails does not end the stall: it may have failed because of it.
        if clock.explained and not any(process.has_failed for process in cohort.members):
            console.warn("The job is moving again.")
            clock.explained = self._last_stall = ""

    def _look_at(self, cohorts: list[Cohort]) -> None:
        everything = self.tree.refresh()
        if not cohorts[0].world and works_elsewhere(everything):
            self._clocks[None].restart()
            return
        members = [process for cohort in cohorts for process in cohort.members]
        pids = {process.pid for process in everything}
        for process in members:  # under srun, they do not descend from this process
            pids |= {process.pid, *(child.pid for child in self.tree.below(process.pid))}
        before = activity.read_usage(pids)
        self.job.look_at(members + [one for rank in members for one in self.job.workers_of(rank)])
        after = activity.read_usage(pids)  # looking can itself wake a thread
        for cohort in cohorts:
            clock = self._clocks[cohort.world]
            earlier, clock.usage, clock.looked_at = clock.usage, after, clock.quiet
            if earlier:
                self._judge(cohort, clock, activity.spent(earlier, before))

    def _judge(self, cohort: Cohort, clock: StallClock, used: activity.Usage) -> None:
        running = {thread for thread, use in used.threads.items() if use.is_running}
        standings, limit = standings_of(cohort, self.job, running), self._limit(clock)
        sign = self._sign_of_life(cohort, standings, used)
        is_over = self.kill_after is not None and clock.idle >= max(self.kill_after, limit)
        is_due = is_over or clock.idle >= max(limit, 3 * clock.explained_at)
        is_notice_due = clock.still >= max(Waits.busy, limit, 3 * clock.noticed_at)
        will_speak = (is_notice_due and sign < Sign.MOVING) if sign else is_due
        if will_speak and self.job.insist([one.worked_by for one in standings]):
            standings = standings_of(cohort, self.job, running)
            sign = self._sign_of_life(cohort, standings, used)
        clock.working = clock.working + used.seconds if sign else 0.0
        if clock.working >= limit:  # not at once: a rank that times out is busy for a moment too
            self._moves_again(cohort, clock)
        if sign:
            clock.idle = clock.explained_at = 0.0
        if sign is Sign.MOVING:
            clock.still = clock.noticed_at = 0.0
        for standing in standings:
            view, usual = standing.view, clock.usual_step_seconds
            view.quiet, view.usual_step_seconds, view.warm = clock.idle, usual, bool(usual)
        stall = reports.judge(standings)
        if stall and stall.kind is StallKind.PAUSED:
            clock.restart()
        elif is_due and not sign:
            text = reports.report(stall, standings, cohort.world) if stall else ""
            self._announce(
                text or _about_leftovers(self.tree.refresh(), clock.idle), clock, is_over
            )
        elif is_notice_due and standings and Sign.NONE < sign < Sign.MOVING:
            clock.noticed_at = clock.still
            console.warn(reports.slow_notice(standings, clock.still))

    def _sign_of_life(
        self, cohort: Cohort, standings: list[Standing], used: activity.Usage
    ) -> Sign:
        """One rank at work is enough: the others may be waiting for a file that it writes."""
        members = {process.pid for process in cohort.members}
        ours = {process.serving_thread for process in self.job.processes.values()}
        # Before and after the ranks, any process may be the one that works, such as `wget`.
        beside = [] if cohort.world else self.tree.below(os.getpid(), members | self.tree.spared)
        shared = {process.pid for process in beside}
        quiet_since = max((one.state[recorder.MOVED_AT] for one in cohort.members), default=0) / 1e9

        def sign_of(sighting: activity.Sighting, pids: set[int]) -> Sign:
            uses = {key: u for key, u in used.threads.items() if u.pid in pids and key not in ours}
            return activity.sign_of_life(sighting, uses, used.seconds, quiet_since)

        signs = [sign_of(activity.Sighting(), shared)]
        for standing in standings:
            view, process = standing.view, standing.worked_by
            # A rank that waits for a GPU spins. On a CPU, a busy backward pass is not waiting.
            may_work = standing.is_inferred and not process.uses_nccl
            if not view.ending and (not view.waiting or may_work):
                below = self.tree.below(process.pid, members)
                sign = sign_of(process.sighting, {process.pid, *(one.pid for one in below)})
                signs.append(
                    activity.sign_in_sample(process.sighting, sign) if view.sample >= 0 else sign
                )
        return max(signs)

    def _announce(self, report: str, clock: StallClock, is_over: bool) -> None:
        clock.explained_at = clock.idle
        clock.explained = self._last_stall = "\n".join(filter(None, (report, self._save(report))))
        if is_over:
            self.verdict = clock.explained
        else:
            left = max(self.kill_after - clock.idle, 1) if self.kill_after else 0
            plan = f"\nEnding the job in {left:.0f} s, unless it moves." if left else ""
            console.warn(clock.explained + plan)

    def _save(self, report: str) -> str:
        """Write all stacks, and return the line that says where."""
        alive = [process for process in self.job.processes.values() if process.is_alive]
        dumps = [
            (f"{self.job.name_of(one)} (process {one.pid})", str(one.sighting))
            for one in alive
            if one.state[recorder.ASKED]
        ]
        text = f"{report}\n\n{messages.all_stacks(dumps)}"
        name = f"robusttrain-stacks-{socket.gethostname()}-{os.getpid()}.txt"
        with contextlib.suppress(OSError):
            Path(name).write_text(text, "utf-8", "backslashreplace")
            return f"All stacks: {os.path.abspath(name)}"
        with contextlib.suppress(OSError):
            descriptor, name = tempfile.mkstemp(".txt", "robusttrain-stacks-")
            with open(descriptor, "w", encoding="utf-8", errors="backslashreplace") as file:
                file.write(text)
            return f"All stacks: {name}"
        return "The stacks could not be written to a file."


def _about_leftovers(processes: list[psutil.Process], seconds: float) -> str:
    names = [name_process(process) for process in processes[::-1]]
    return (
        f"The job's Python processes have ended, but it has not exited for {seconds:.0f} s. "
        f"Still there, and idle: {listed(names, 4)}."
    )
