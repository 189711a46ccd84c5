"""When ranks fail, find the one whose fault came first."""

import contextlib
import re
import signal

from robusttrain.watch import stacks
from robusttrain.watch.control_dir import ControlDir
from robusttrain.watch.heartbeat import Phase
from robusttrain.watch.messages import activity, name_exit
from robusttrain.watch.outcome import Ending, Outcome
from robusttrain.watch.stalls import RankView

# In the error of a rank that has only lost its peers
LINK_ERROR = re.compile(r"gloo/transport|Connection (closed|reset) by peer|NCCL|connectFullMesh")
_CRASH_SIGNALS = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGFPE", "SIGILL")


def death(control: ControlDir, view: RankView, status: int | None) -> Outcome:
    """For a rank that died without an outcome. `status` is None unless we are its parent."""
    dump = ""
    with contextlib.suppress(OSError):
        dump = crash_dump(control.stack_file(view.pid).read_text(errors="replace"))
    crashed = bool(dump) or is_crash(status)
    view.place, view.stopped = stacks.place(stacks.working_stack(dump)), False
    starting = view.phase <= Phase.RESTORING
    when = "During start-up" if starting else f"At step {view.step}"
    message = f"{when}, rank {view.rank} {name_exit(status)} while {activity(view)}."
    return Outcome(
        Ending.CRASH if crashed else Ending.KILLED,
        f"{message} {likely_cause(status, stacks.working_stack(dump))}".rstrip(),
        view.step,
        view.rank,
        place=view.place,
        evidence=dump,
        while_starting=starting,
    )


def crash_dump(dumps: str) -> str:
    """What faulthandler wrote as the process crashed, if it did."""
    return "".join(dumps.rpartition("Fatal Python error")[1:]) if "Fatal Python" in dumps else ""


def is_crash(status: int | None) -> bool:
    """Whether a process ended by its own doing, and was not killed from outside."""
    crash_statuses = [-getattr(signal, name) for name in _CRASH_SIGNALS if hasattr(signal, name)]
    return status in crash_statuses or (status is not None and status >= 0)


def likely_cause(status: int | None, stack: stacks.Stack) -> str:
    if status == -9:
        return "If nobody killed it, the kernel did, for lack of memory: see `dmesg`."
    if stacks.stray_collective(stack):
        return "Check that every rank passes that collective the same shape and dtype."
    return ""


def root_cause(outcomes: list[Outcome]) -> Outcome | None:
    """A rank that only lost its peers is never the cause while another has a fault of its own."""
    faults = [outcome for outcome in outcomes if outcome.is_fault]

    def priority(fault: Outcome) -> tuple[bool, bool, bool, float]:
        follows = fault.ending in (Ending.LINK, Ending.PROBE)
        died = fault.ending in (Ending.KILLED, Ending.CRASH)
        return follows, fault.ending is not Ending.REMEDIED, not died, fault.at

    return min(faults, key=priority, default=None)
