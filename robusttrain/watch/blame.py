"""When ranks fail, find the one whose fault came first."""

import contextlib
import signal

from robusttrain.watch import stacks
from robusttrain.watch.control_dir import ControlDir
from robusttrain.watch.heartbeat import Phase
from robusttrain.watch.messages import activity, name_exit
from robusttrain.watch.outcome import Ending, Outcome
from robusttrain.watch.stalls import RankView

_CRASH_SIGNALS = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGFPE", "SIGILL")


def death(control: ControlDir, view: RankView, status: int | None) -> Outcome:
    """For a rank that died without an outcome. `status` is None unless we are its parent."""
    dump = ""
    with contextlib.suppress(OSError):
        text = control.stack_file(view.pid).read_text(errors="replace")
        dump = "".join(text.rpartition("Fatal Python error")[1:]) if "Fatal Python" in text else ""
    crash_statuses = [-getattr(signal, name) for name in _CRASH_SIGNALS if hasattr(signal, name)]
    crashed = bool(dump) or status in crash_statuses or (status is not None and status >= 0)
    view.place, view.stopped = stacks.place(stacks.working_stack(dump)), False
    starting = view.phase <= Phase.RESTORING
    when = "During start-up" if starting else f"At step {view.step}"
    message = f"{when}, rank {view.rank} {name_exit(status)} while {activity(view)}."
    if status == -9:
        message += " If nobody killed it, the kernel did, for lack of memory: see `dmesg`."
    elif stacks.stray_collective(stacks.working_stack(dump)):
        message += " Check that every rank passes that collective the same shape and dtype."
    return Outcome(
        Ending.CRASH if crashed else Ending.KILLED,
        message,
        view.step,
        view.rank,
        place=view.place,
        evidence=dump,
        while_starting=starting,
    )


def root_cause(outcomes: list[Outcome]) -> Outcome | None:
    """A rank that only lost its peers is never the cause while another has a fault of its own."""
    faults = [outcome for outcome in outcomes if outcome.is_fault]

    def priority(fault: Outcome) -> tuple[bool, bool, bool, float]:
        follows = fault.ending in (Ending.LINK, Ending.PROBE)
        died = fault.ending in (Ending.KILLED, Ending.CRASH)
        return follows, fault.ending is not Ending.REMEDIED, not died, fault.at

    return min(faults, key=priority, default=None)
