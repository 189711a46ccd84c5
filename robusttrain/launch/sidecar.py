"""The watcher for ranks that we did not start: under torchrun, or a `fit()` in its own process."""

import os
import pickle
import subprocess
import sys
import time

from robusttrain.config.schema import GuardsConfig
from robusttrain.process.fork_server import run_python
from robusttrain.process.signals import ignore_stop_signals
from robusttrain.rundir import console
from robusttrain.rundir.folder import RunFolder, is_gone
from robusttrain.watch.control_dir import ControlDir
from robusttrain.watch.heartbeat import Phase
from robusttrain.watch.outcome import Ending, Outcome
from robusttrain.watch.stalls import TimeLimits
from robusttrain.watch.waits import Waits
from robusttrain.watch.watcher import POLL_SECONDS, Watched, Watcher

_WATCHER = "watcher"


def start(watched: Watched, guards: GuardsConfig) -> subprocess.Popen[bytes]:
    """Called by each machine's first rank. The process exits when that machine's ranks have."""
    code = f"from {__name__} import main; main()"
    process = run_python(code, stdin=subprocess.PIPE, start_new_session=True)
    assert process.stdin
    with process.stdin as pipe:
        pickle.dump((watched, guards, os.getpid()), pipe)
    return process


def await_diagnosis(control: ControlDir) -> Outcome | None:
    """The watcher's diagnosis of a fault. Unlike a rank, it can see all the ranks."""
    deadline = time.monotonic() + Waits.silent + 4
    while not (diagnosis := control.outcome(_WATCHER)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return diagnosis


def main() -> None:
    ignore_stop_signals()
    watched, guards, owner = pickle.load(sys.stdin.buffer)
    console.copy_to(RunFolder(watched.run_dir).logs / "console.log")
    watcher = Watcher(watched, TimeLimits(guards, supervised=False))
    watcher.views[0].pid = owner
    try:
        _watch(watcher)
    finally:
        watcher.close()
        watched.control.remove()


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
