"""Run any command under the monitor: start it, end it if asked to, and start it again."""

import contextlib
import itertools
import os
import signal
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import psutil

from robusttrain.errors import EXIT_FAILED, ConfigError, TrainingFailed
from robusttrain.process.descendants import ended_with_this_process
from robusttrain.process.relay import SignalRelay
from robusttrain.rundir import console
from robusttrain.watch.command.job import WatchedJob, inject
from robusttrain.watch.command.monitor import POLL_SECONDS, JobMonitor
from robusttrain.watch.command.tree import ProcessTree, name_process
from robusttrain.watch.command.visibility import CANNOT_SEE
from robusttrain.watch.control_dir import ControlDir
from robusttrain.watch.messages import name_exit
from robusttrain.watch.waits import Waits
from robusttrain.wording import listed


@dataclass(frozen=True)
class WatchOptions:
    explain_after: float
    kill_after: float | None
    restarts: int


def run_watched(command: Sequence[str], options: WatchOptions) -> int:
    """The command's exit status, negative for a signal."""
    with contextlib.ExitStack() as stack:
        if options.kill_after:
            stack.enter_context(ended_with_this_process())
        relay = stack.enter_context(contextlib.closing(SignalRelay()))
        tree, restarts = ProcessTree(), 0
        while True:
            attempt = CommandRun(relay, tree, options)
            status = attempt.run(command)
            if not status or relay.stop_signal or restarts == options.restarts:
                return status
            if not attempt.wait_for_stragglers():
                return status
            restarts += 1
            why = "was stuck" if attempt.was_ended else name_exit(status).replace(" by itself", "")
            console.warn(f"The command {why}. Restarting ({restarts} of {options.restarts}).")


class CommandRun:
    def __init__(self, relay: SignalRelay, tree: ProcessTree, options: WatchOptions) -> None:
        self.relay, self.tree, self.options = relay, tree, options
        self.pid = 0
        self.status: int | None = None
        self.monitor: JobMonitor | None = None
        self.was_ended = False

    def run(self, command: Sequence[str]) -> int:
        with _injected() as (job, environment):
            try:
                self.pid = self.relay.start(command, environment)
            except OSError as error:
                raise ConfigError(
                    f"Cannot run '{command[0]}': {error.strerror}. Give a program and its "
                    "arguments, as in: robusttrain watch -- python train.py"
                ) from None
            if job:
                limits = self.options.explain_after, self.options.kill_after
                self.monitor = JobMonitor(job, self.tree, self.pid, *limits)
            with self._monitoring():
                while self.status is None and not (self.monitor and self.monitor.verdict):
                    self._wait()
            return self._finish()

    def wait_for_stragglers(self) -> bool:
        """Whether a restart is safe: two copies of a job would write over each other's files."""
        deadline = time.monotonic() + Waits.orphan
        while self.monitor and not self.relay.stop_signal:
            running = {process.pid for process in self.tree.refresh()}
            left = [one for one in self.monitor.live_ranks() if one.pid in running]
            if not left:
                break
            if time.monotonic() > deadline:
                names = listed([f"{one.name} (process {one.pid})" for one in left], 8)
                console.warn(
                    f"Not restarting, because the command has left {names} running. With "
                    "--kill-after, such processes are ended."
                )
                return False
            self._wait()
        return not self.relay.stop_signal

    def _finish(self) -> int:
        words = ""
        if self.status is None and self.monitor:
            self.was_ended, words = True, self.monitor.verdict
            console.warn("The job is stuck, and --kill-after has passed. Ending it.")
            self._end_all()
        else:
            with self._guarded():
                if self.monitor and not self.relay.stop_signal:
                    words = self.monitor.closing_words(self.status or 0)
            if self.options.kill_after:
                self._end_leftovers()
        if words:
            console.warn(words)
        return EXIT_FAILED if self.was_ended else self.status or 0

    def _end_leftovers(self) -> None:
        deadline = time.monotonic() + Waits.interrupt  # helpers exit by themselves, a little later
        while (left := self.tree.refresh()) and time.monotonic() < deadline:
            self._wait(POLL_SECONDS / 4)
        if left:
            names = [name_process(process) for process in left]
            console.warn(f"Ending what the command has left behind: {listed(names, 4)}.")
            self._end_all()

    def _end_all(self) -> None:
        """SIGTERM first, so that ranks that can still save do so."""
        for numbers in ([signal.SIGTERM, signal.SIGCONT], [signal.SIGKILL]):
            deadline = time.monotonic() + Waits.survivor
            sent: set[psutil.Process] = set()
            while (left := self.tree.refresh()) and time.monotonic() < deadline:
                for process, number in itertools.product(set(left) - sent, numbers):
                    with contextlib.suppress(psutil.Error):
                        process.send_signal(number)
                sent |= set(left)
                self._wait(POLL_SECONDS / 4)
        self._wait(0)
        if left:
            pids = listed([process.pid for process in left], 8)
            console.warn(f"Process {pids} cannot be killed: it hangs in a driver or on a disk.")

    def _wait(self, seconds: float = POLL_SECONDS) -> None:
        self.relay.wait(self.pid if self.status is None else 0, seconds, self._note_exit)

    def _note_exit(self, pid: int, status: int) -> None:
        if pid == self.pid:
            self.status = status
        if self.monitor:
            self.monitor.job.note_exit(pid, status, time.time())

    @contextlib.contextmanager
    def _monitoring(self) -> Iterator[None]:
        """On a thread, so that signals are passed on whatever the monitor is waiting for."""
        is_over = threading.Event()

        def follow() -> None:
            with self._guarded():
                while self.monitor and not self.monitor.verdict and not is_over.wait(POLL_SECONDS):
                    self.monitor.poll()

        thread = threading.Thread(target=follow, name="monitor", daemon=True)
        thread.start()
        yield
        is_over.set()
        thread.join(Waits.survivor)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """A mistake of ours must not cost the job, or its exit status."""
        try:
            yield
        except Exception:
            self.monitor = None
            console.warn(f"{traceback.format_exc()}{CANNOT_SEE} this job any longer.")


@contextlib.contextmanager
def _injected() -> Iterator[tuple[WatchedJob | None, dict[str, str]]]:
    with contextlib.ExitStack() as stack:
        try:
            control = ControlDir.create()
            stack.callback(control.remove)
            job, environment = WatchedJob(control.path), inject(control.path)
        except (TrainingFailed, OSError) as error:
            console.warn(f"{CANNOT_SEE} this job, which runs unwatched. {error}")
            job, environment = None, dict(os.environ)
        yield job, environment
