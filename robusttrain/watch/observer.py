"""Follow one rank from outside its process: its heartbeat, its state and its stack."""

import contextlib
import os
import socket
import time
from typing import Any

import psutil

from robusttrain.watch import stacks
from robusttrain.watch.control_dir import DUMP_SIGNAL, ControlDir
from robusttrain.watch.heartbeat import HeartbeatReading, Phase, read_heartbeat
from robusttrain.watch.stalls import RankView

_BUSY_SHARE_OF_A_CORE = 0.05
_DUMP_SECONDS = 1.0


def process_state(pid: int) -> str:
    try:
        return psutil.Process(pid).status()
    except psutil.Error:
        return psutil.STATUS_DEAD


def send_signal(pid: int, number: int | None) -> None:
    if pid > 0 and number:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def kill(pid: int) -> None:
    if pid > 0:
        with contextlib.suppress(psutil.Error):
            psutil.Process(pid).kill()


class RankObserver:
    def __init__(self, control: ControlDir, rank: int) -> None:
        self.control = control
        self.view = RankView(rank, socket.gethostname())
        self.reading: HeartbeatReading | None = None
        self.dumps: dict[str, str] = {}
        self.moved = False
        self._progress: tuple[int, ...] = ()
        self._usage: tuple[float, float, int] | None = None

    def update(self, elapsed: float) -> None:
        view = self.view
        reading = read_heartbeat(self.control.rank_heartbeat(view.rank)) or self.reading
        self.reading = reading
        view.quiet += elapsed
        view.idle += elapsed
        worker = None
        if reading:
            view.pid, view.phase, view.step = reading.pid, reading.phase, reading.step
            view.warm, view.usual_step_seconds = reading.warm, reading.usual_step_seconds
            view.collective, view.collectives = reading.collective, reading.collectives
            view.worker_pid, view.split = reading.awaited_pid, reading.split
            worker = read_heartbeat(self.control.worker_heartbeat(view.worker_pid))
            reader = worker or reading
            view.sample, view.epoch, view.file = reader.sample, reader.epoch, reader.file
        view.worker_starting = bool(view.worker_pid) and (not worker or not worker.phase)
        progress = (reading.tick if reading else -1, worker.tick if worker else -1)
        self.moved, self._progress = progress != self._progress, progress
        if self.moved:
            self.restart_clock()
            view.place = view.stray = ""
            view.compiling = view.debugged = view.stopped = view.worker_stopped = False
            view.gpu_waits = view.hook_on_stack = False
            self.dumps = {}
        elif view.pid:
            view.stopped = process_state(view.pid) == psutil.STATUS_STOPPED
            if view.worker_pid > 0:
                view.worker_stopped = process_state(view.worker_pid) == psutil.STATUS_STOPPED
            view.gpu_waits = self._gpu_facts().get("waits", False)
            self._notice_activity()

    def has_lost_files(self) -> bool:
        """Whether something has deleted the files of this rank, as a cleaner of TMPDIR does."""
        view, control = self.view, self.control
        files = control.rank_heartbeat(view.rank), control.stack_file(view.pid)
        return bool(self.reading) and not all(file.exists() for file in files)

    def restart_clock(self) -> None:
        self.view.quiet = self.view.idle = 0.0
        self._usage = None

    def inspect(self) -> None:
        """Ask the rank, and the worker that it waits for, for their stacks."""
        view = self.view
        own = self._dump(view.pid) if self.reading and not view.stopped else ""
        self.dumps = {f"rank {view.rank} (process {view.pid})": own}
        stack = stacks.working_stack(own)
        if view.worker_pid and not view.worker_stopped:
            dump = self._dump(view.worker_pid)
            self.dumps[f"rank {view.rank}'s loader worker (process {view.worker_pid})"] = dump
            stack = stacks.working_stack(dump)
        view.place = stacks.place(stack)
        view.stray = stacks.stray_collective(stack)
        if "name" in (on_gpu := self._gpu_facts()):  # a call that has already returned
            view.stray, view.place = on_gpu["name"], on_gpu["place"]
        view.compiling, view.hook_on_stack = stacks.in_compiler(stack), stacks.in_hook(stack)
        traced = bool(view.pid) and process_state(view.pid) == psutil.STATUS_TRACING_STOP
        view.debugged = traced or stacks.in_debugger(stack)
        method = "eval" if view.phase in (Phase.EVALUATING, Phase.SCORING) else "train"
        view.entry_place = self.control.fetch(f"places-{view.rank}").get(method, "")

    def _gpu_facts(self) -> dict[str, Any]:
        """What the rank has posted about its GPU, unless it has made progress since."""
        facts, reading = self.control.fetch(f"gpu-{self.view.rank}"), self.reading
        is_current = reading and facts.get("position") == [reading.tick, reading.collectives]
        return facts if is_current else {}

    def _dump(self, pid: int) -> str:
        file = self.control.stack_file(pid)
        if DUMP_SIGNAL is None or not self._has_registered(pid):
            return ""
        self.control.make_room()
        try:
            start = size = file.stat().st_size
            send_signal(pid, DUMP_SIGNAL)
            for _ in range(int(_DUMP_SECONDS / 0.02)):
                time.sleep(0.02)
                size, before = file.stat().st_size, size
                if start < size == before:
                    break
            with file.open("rb") as dump:
                dump.seek(start)
                return dump.read().decode(errors="replace")
        except OSError:
            return ""

    def _has_registered(self, pid: int) -> bool:
        """A process that has not registered, or has finished, would be killed by the signal."""
        if pid == self.view.pid:
            return self.control.outcome(self.view.rank) is None
        return self.control.worker_heartbeat(pid).exists()

    def _notice_activity(self) -> None:
        now = time.monotonic()
        # Listing a process's children reads all of /proc: too much for every slow step.
        is_early = self.view.quiet < max(0.4, 2 * self.view.usual_step_seconds)
        if is_early or (self._usage and now - self._usage[0] < 1):
            return
        seconds, characters = 0.0, 0
        with contextlib.suppress(psutil.Error):
            rank = psutil.Process(self.view.pid)
            # A sidecar is a child of the rank that it watches.
            children = [c for c in rank.children(recursive=True) if c.pid != os.getpid()]
            for process in [rank, *children]:
                with contextlib.suppress(psutil.Error, AttributeError):
                    seconds += sum(process.cpu_times()[:4])
                    counters = process.io_counters()
                    characters += counters.read_chars + counters.write_chars
        if self._usage:
            then, seconds_then, characters_then = self._usage
            computing = seconds - seconds_then > _BUSY_SHARE_OF_A_CORE * (now - then)
            if computing or characters - characters_then > 16384:  # more than a stack dump
                self.view.idle = 0.0
        self._usage = now, seconds, characters
