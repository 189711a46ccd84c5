"""The process that copies metrics.jsonl to one tracker, and closes the tracked run.

The file is its queue, so training never waits for it, and a kill or an outage loses no row. It
lives through restarts, and outlives the process that started it for long enough to report its end.
"""

import contextlib
import hashlib
import os
import pickle
import re
import sys
import threading
import time
from typing import NoReturn

import psutil
from filelock import FileLock

from robusttrain.config.extending import ConfigFile
from robusttrain.process import descendants
from robusttrain.process.signals import ignore_stop_signals
from robusttrain.report.trackers.history import (
    TITLES,
    MetricsFollower,
    RunIdentity,
    TrackedRun,
    Upload,
    is_ready,
)
from robusttrain.report.trackers.mlflow_run import MlflowRun
from robusttrain.report.trackers.wandb_run import WandbRun
from robusttrain.rundir import console
from robusttrain.rundir.files import read_json
from robusttrain.rundir.folder import RunFolder, is_gone
from robusttrain.watch.outcome import Ending
from robusttrain.watch.waits import Waits

CATCH_UP = "metrics.jsonl has every row: the same command sends the rest, even for a finished run."
_POLL_SECONDS = 1.0
_MOST_RETRY_SECONDS = 60.0
_TICK_SECONDS = 0.25
_BUSY_SHARE = 0.03  # of a core: with less, the process is waiting and not working


def closing_limit() -> float:
    """The longest delay of the exit. Only an uploader that is busy, not waiting, may use it all."""
    return max(6 * Waits.tracker, 120.0)


class Uploader:
    def __init__(self, upload: Upload, earlier_state: str) -> None:
        self._upload, self._earlier_state = upload, earlier_state
        self._title, self._folder = TITLES[upload.tool], RunFolder(upload.run_dir)
        self._run: TrackedRun | None = None
        self._follower = MetricsFollower()
        self._ending: Ending | None = None
        self._has_ended = threading.Event()
        self._rounds, self._is_calling = 0, False
        self._is_behind = False
        self._said: set[str] = set()

    def end(self, ending: Ending) -> None:
        self._ending = self._ending or ending
        self._has_ended.set()

    def work(self) -> None:
        # The uploader of a start that was killed may still be closing the tracked run.
        lock = FileLock(self._folder.logs / f".{self._upload.tool}.lock")
        with contextlib.suppress(OSError, NotImplementedError):  # not every disk has locks
            lock.acquire()
        pause, is_started = _POLL_SECONDS, False
        while not self._has_ended.wait(pause if is_started else _TICK_SECONDS):
            if is_started := is_started or is_ready(self._folder):
                problem = self._try_to_send(self._upload.is_training)
                pause = min(2 * pause, _MOST_RETRY_SECONDS) if problem else _POLL_SECONDS
                self._note(problem)
        if state := self._final_state(is_started or is_ready(self._folder)):
            # Twice: a scheduler's signal to every process also ends the library's own helper.
            problem = self._try_to_send(False, state) and self._try_to_send(False, state)
            if problem:
                self._give_up(problem)

    def watch(self, owner: int) -> NoReturn:
        """In another thread: notice the owner's death, and a call that does not return."""
        waited, used, seen, deadline = 0.0, time.process_time(), 0, None
        while True:
            time.sleep(_TICK_SECONDS)
            if is_gone(owner):
                self.end(Ending.KILLED)
            before, used = used, time.process_time()
            if deadline is None and (self._ending or self._rounds != seen or not self._is_calling):
                waited, seen = 0.0, self._rounds
                deadline = time.monotonic() + closing_limit() if self._ending else None
            elif used - before < _BUSY_SHARE * _TICK_SECONDS:
                waited += _TICK_SECONDS
            if deadline and (waited > Waits.tracker or time.monotonic() > deadline):
                self._give_up("it did not answer in time")
                _exit()
            if waited > Waits.tracker:
                self._note(f"no answer for {Waits.tracker:.0f} s")

    def _final_state(self, is_started: bool) -> str:
        """Empty for a start that must neither make a tracked run nor change one."""
        state, folder = self._earlier_state or str(self._ending), self._folder
        if not is_started:
            if self._ending is Ending.REFUSED or not (
                self._upload.is_training and folder.has_work()
            ):
                return ""
            state = "finished" if folder.final_weights.exists() else state
        return state if state in ("finished", "stopped") else "failed"

    def _try_to_send(self, as_running: bool, final_state: str = "") -> str:
        """What went wrong, if anything. The next try then asks the tracker what it has."""
        self._rounds, self._is_calling = self._rounds + 1, True
        try:
            if not self._run:
                kind = MlflowRun if self._upload.tool == "mlflow" else WandbRun
                self._run = kind(self._upload.project, self._identity(), as_running, self._warn)
                self._follower = MetricsFollower()
                self._say_once(f"{self._title}: {self._run.address}")
            if not self._folder.is_lost():
                self._run.send(self._follower.read(self._folder.metrics))
            if final_state:
                self._run.finish(final_state)
        except Exception as error:
            self._run = None
            return f"{type(error).__name__}: {' '.join(str(error).split())[:500].rstrip('.')}"
        finally:
            self._is_calling = False
        return ""

    def _identity(self) -> RunIdentity:
        folder = self._folder
        if folder.is_lost():
            raise FileNotFoundError("the run folder is gone")
        by_path = hashlib.sha256(os.fsencode(folder.path)).hexdigest()[:16]  # old runs have no id
        stored = str(read_json(folder.marker).get("id"))
        config = ConfigFile.read(folder.config, folder.shown(folder.config)).tree
        config.pop("version", None)
        return RunIdentity(
            stored if re.fullmatch("[0-9a-f]+", stored) else by_path, folder.path, config
        )

    def _note(self, problem: str) -> None:
        was_behind, self._is_behind = self._is_behind, bool(problem)
        if problem and not was_behind:
            plan = "Training goes on, and the rows are sent when it works again."
            self._announce("warning", f"{self._title} takes no rows ({problem}). {plan}")
        elif was_behind and not problem:
            console.warn(f"{self._title} works again, and has caught up.")

    def _give_up(self, problem: str) -> None:
        message = f"{self._title} may lack rows, and how the run ended. Cause: {problem}."
        self._announce("dropped", f"{message} {CATCH_UP}")

    def _warn(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._announce("warning", message)

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            console.warn(_without_passwords(message))

    def _announce(self, kind: str, message: str) -> None:
        step = read_json(self._folder.status).get("step", 0)
        self._folder.events().announce(kind, step, _without_passwords(message))


def _without_passwords(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


def _exit() -> NoReturn:
    """At once, and with the library's own helpers: their exit handlers could wait for a server."""
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
            child.wait(1)
    console.flush()
    os._exit(0)


def main() -> NoReturn:
    ignore_stop_signals()
    descendants.exempt_this_process()
    upload, earlier_state, owner = pickle.load(sys.stdin.buffer)
    console.copy_to(RunFolder(upload.run_dir).logs / "console.log")
    uploader = Uploader(upload, earlier_state)

    def await_ending() -> None:
        with contextlib.suppress(EOFError):  # the owner has died, which `watch` sees
            uploader.end(pickle.load(sys.stdin.buffer))

    threading.Thread(target=await_ending, daemon=True).start()
    threading.Thread(target=uploader.watch, args=(owner,), daemon=True).start()
    uploader.work()
    _exit()
