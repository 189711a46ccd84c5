"""The watcher for ranks that we did not start: under torchrun, or a `fit()` in its own process."""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
import time

from robusttrain.config.schema import GuardsConfig
from robusttrain.process import descendants
from robusttrain.process.fork_server import run_python
from robusttrain.process.signals import ignore_stop_signals
from robusttrain.process.tending import continue_until_exit
from robusttrain.rundir import console
from robusttrain.rundir.folder import RunFolder, is_gone
from robusttrain.watch import heartbeat
from robusttrain.watch.control_dir import ControlDir
from robusttrain.watch.heartbeat import Phase
from robusttrain.watch.messages import name_exit
from robusttrain.watch.outcome import Ending, Outcome
from robusttrain.watch.stalls import TimeLimits
from robusttrain.watch.waits import Waits
from robusttrain.watch.watcher import POLL_SECONDS, Watched, Watcher

_WATCHER = "watcher"
_EXIT_SECONDS = 5.0
_MOST_FAILURES_A_MINUTE = 10


class Sidecar:
    """Held by each machine's first rank. The process exits when that machine's ranks have."""

    def __init__(self, watched: Watched, guards: GuardsConfig) -> None:
        self._arguments = pickle.dumps((watched, guards, os.getpid()))
        self._events = RunFolder(watched.run_dir).events(watched.ranks[0])
        self._is_needed = True
        self._process = self._start()
        self._thread = threading.Thread(target=self._tend, name="sidecar", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        self._is_needed = False
        self._thread.join(_EXIT_SECONDS)

    def _start(self) -> subprocess.Popen[bytes]:
        code = f"from {__name__} import main; main()"
        process = run_python(code, stdin=subprocess.PIPE, start_new_session=True)
        assert process.stdin
        with contextlib.suppress(BrokenPipeError), process.stdin as pipe:
            pipe.write(self._arguments)
        return process

    def _tend(self) -> None:
        failures: list[float] = []
        while True:
            continue_until_exit(self._process.pid, "The watcher")
            if not (status := self._process.wait()) or not self._is_needed:
                return
            now, step = time.monotonic(), heartbeat.current().data.step
            failures = [at for at in failures if now - at < 60] + [now]
            fate = f"The watcher (process {self._process.pid}) {name_exit(status)}"
            if len(failures) == _MOST_FAILURES_A_MINUTE:
                message = f"{fate}, again. Going on without one: a stall will not be ended."
                self._events.announce("fallback", step, message)
                return
            self._process = self._start()
            self._events.announce("warning", step, f"{fate}. Starting another.")


def await_diagnosis(control: ControlDir) -> Outcome | None:
    """The watcher's diagnosis of a fault. Unlike a rank, it can see all the ranks."""
    deadline = time.monotonic() + Waits.silent + 4
    while not (diagnosis := control.outcome(_WATCHER)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return diagnosis


def main() -> None:
    ignore_stop_signals()
    descendants.exempt_this_process()
    watched, guards, owner = pickle.load(sys.stdin.buffer)
    console.copy_to(RunFolder(watched.run_dir).logs / "console.log")
    watcher = Watcher(watched, TimeLimits(guards, supervised=False))
    watcher.views[0].pid = owner
    try:
        _watch(watcher)
    finally:
        watcher.close()
    watched.control.remove()  # not after an error: the next watcher needs it


def _watch(watcher: Watcher) -> None:
    deadline, concluded = 0.0, False
    while True:
        gone = {view.rank: None for view in watcher.views if view.pid and is_gone(view.pid)}
        watcher.poll(gone)
        left = [v.rank in gone or v.phase == Phase.IDLE or not v.pid for v in watcher.views]
        fault = watcher.fault
        if fault and not concluded:
            # A dead machine can only be recognised by a few seconds of silence.
            deadline = deadline or time.monotonic() + Waits.silent + 2
            last_chance = all(left) or time.monotonic() > deadline or not watcher.remote
            lost_contact = fault.ending is Ending.LINK and not watcher.own_fault
            if not lost_contact or _name_lost_ranks(watcher, fault, last_chance):
                _conclude(watcher, fault)
                concluded = True
        if all(left):
            # If all ranks were killed, none of them has printed the fault.
            if fault and all(view.phase != Phase.IDLE for view in watcher.views):
                console.warn(fault.text)
            return
        time.sleep(POLL_SECONDS / 4 if any(view.ending for view in watcher.views) else POLL_SECONDS)


def _name_lost_ranks(watcher: Watcher, fault: Outcome, last_chance: bool) -> bool:
    lost = [v for v in watcher.remote if v.unreachable or v.ending not in ("", Ending.LINK)]
    for view in lost:
        fate = "is not heard from: that machine is down" if view.unreachable else "has failed"
        fault.message += f"\n  rank {view.rank} on {view.host} {fate}"
    if last_chance and not lost:
        for view in watcher.remote:
            fault.message += f"\n  rank {view.rank} on {view.host} is alive, but cannot be reached"
    return bool(lost) or last_chance


def _conclude(watcher: Watcher, fault: Outcome) -> None:
    if fault.ending is not Ending.REFUSED:
        details = {"rank": fault.rank, "cause": fault.ending}
        watcher.status_writer.record("fault", fault.step, fault.message, **details)
        watcher.write_diagnosis(fault)
    watcher.control.post_outcome(_WATCHER, fault)
