"""The watcher for ranks that we did not start: under torchrun, or a `fit()` in its own process."""

import contextlib
import os
import pickle
import subprocess
import sys
import time

from robusttrain.config.schema import GuardsConfig
from robusttrain.process.fork_server import run_python
from robusttrain.process.signals import ignore_stop_signals
from robusttrain.rundir import console
from robusttrain.rundir.folder import RunFolder
from robusttrain.watch.control_dir import ControlDir
from robusttrain.watch.heartbeat import Phase
from robusttrain.watch.observer import is_gone
from robusttrain.watch.outcome import Ending, Outcome
from robusttrain.watch.stalls import TimeLimits
from robusttrain.watch.waits import Waits
from robusttrain.watch.watcher import POLL_SECONDS, Watcher

_WATCHER = "watcher"


class Sidecar:
    """Started by each machine's first rank. It leaves when that machine's ranks have."""

    def __init__(
        self,
        control: ControlDir,
        folder: RunFolder,
        attempt: str,
        ranks: list[int],
        guards: GuardsConfig,
    ) -> None:
        self.process = run_python(
            f"from {__name__} import main; main()", stdin=subprocess.PIPE, start_new_session=True
        )
        assert self.process.stdin
        with self.process.stdin as pipe:
            pickle.dump((control, folder.name, attempt, ranks, guards, os.getpid()), pipe)

    def wait(self, timeout: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout)


def await_diagnosis(control: ControlDir) -> Outcome | None:
    """What the watcher makes of a fault. It sees the other ranks, which this one cannot."""
    deadline = time.monotonic() + Waits.silent + 4
    while not (diagnosis := control.outcome(_WATCHER)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return diagnosis


def main() -> None:
    ignore_stop_signals()
    control, run_dir, attempt, ranks, guards, owner = pickle.load(sys.stdin.buffer)
    folder = RunFolder(run_dir)
    console.copy_to(folder.logs / "console.log")
    watcher = Watcher(control, folder, attempt, ranks, TimeLimits(guards, supervised=False))
    watcher.views[0].pid = owner
    try:
        _watch(watcher)
    finally:
        watcher.close()
        control.remove()


def _watch(watcher: Watcher) -> None:
    deadline, concluded = 0.0, False
    while True:
        gone = {view.rank: None for view in watcher.views if view.pid and is_gone(view.pid)}
        watcher.poll(gone)
        left = [v.rank in gone or v.phase == Phase.IDLE or not v.pid for v in watcher.views]
        fault = watcher.fault
        if fault and not concluded:
            # A dead machine shows only as silence, which takes a few seconds to be sure of.
            deadline = deadline or time.monotonic() + Waits.silent + 2
            last_chance = all(left) or time.monotonic() > deadline or not watcher.remote
            lost_touch = fault.ending is Ending.LINK and not watcher.own_fault
            if not lost_touch or _name_lost_ranks(watcher, fault, last_chance):
                _conclude(watcher, fault)
                concluded = True
        if all(left):
            # Ranks that were killed before they could speak have not checked out.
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
