"""Run the parts one after the other, each within its own limit and all within one deadline."""

import dataclasses
import signal
import threading
import time
import traceback
from pathlib import Path

from scripts.gpu_check.processes import run_command
from scripts.gpu_check.report import Report
from scripts.gpu_check.results import FOLDER, Part, Result, Verdict, tail

_SHORTEST_TRY = 0.1  # of a part's limit


def stop_on_signals() -> threading.Event:
    """The parts are in process groups of their own, so Ctrl-C does not reach them."""
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda *_: stop.set())
    return stop


def run_parts(
    parts: list[Part], report: Report, scratch: Path, deadline: float, stop: threading.Event
) -> list[Result]:
    """`deadline` is a time of the monotonic clock."""
    for part in parts:
        report.record(part.name, Result(Verdict.NOT_RUN))
    results = []
    for part in parts:
        left = deadline - time.monotonic()
        if part.reason_to_skip:
            result = Result(Verdict.SKIPPED, part.reason_to_skip)
        elif stop.is_set():
            result = Result(Verdict.NOT_RUN, "the check was interrupted")
        elif left < _SHORTEST_TRY * part.limit:
            result = Result(Verdict.NOT_RUN, "no time was left")
        else:
            report.record(part.name, Result(Verdict.RUNNING))
            result = _run_part(part, scratch / part.name, min(part.limit, left), stop)
        report.record(part.name, result)
        report.show(part.name)
        results.append(result)
    return results


def _run_part(part: Part, folder: Path, limit: float, stop: threading.Event) -> Result:
    folder.mkdir()
    command = [word.replace(FOLDER, str(folder)) for word in part.command]
    started = time.monotonic()
    try:
        ending = run_command(command, folder / "output.txt", limit, stop)
        judged = part.judge(folder, ending.output)
    except Exception:  # a bug in the check itself must not stop the other parts
        seconds = time.monotonic() - started
        return Result(Verdict.FAILED, "the check broke", traceback.format_exc(), seconds=seconds)
    verdict, notes = judged.verdict, [judged.summary]
    if ending.status is None:
        cause = "its limit" if limit == part.limit else "the deadline of the whole check"
        verdict = Verdict.CUT
        notes.insert(0, "interrupted" if stop.is_set() else f"ended at {cause}")
    elif ending.status != 0:
        verdict = Verdict.FAILED
        notes.insert(0, f"exit status {ending.status}")
    if ending.undying:
        verdict = Verdict.FAILED
        notes.append(f"processes {ending.undying} outlived SIGKILL")
    is_unexplained = verdict in (Verdict.FAILED, Verdict.CUT) and not judged.details
    return dataclasses.replace(
        judged,
        verdict=verdict,
        summary="; ".join(filter(None, notes)),
        details=tail(ending.output) if is_unexplained else judged.details,
        seconds=time.monotonic() - started,
    )
