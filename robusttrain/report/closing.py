"""End a run: write its status and its report, and print its incidents. No torch."""

import threading

from robusttrain.report import going_back
from robusttrain.rundir import console
from robusttrain.rundir.folder import RunFolder
from robusttrain.watch.outcome import Ending, Outcome

_REPORT_SECONDS = 20.0


def close_run(folder: RunFolder, outcome: Outcome, with_report: bool) -> None:
    state = "failed" if outcome.is_fault else outcome.ending.value
    step = {"step": outcome.step} if outcome.step else {}
    if outcome.ending is Ending.REFUSED and not outcome.step and folder.has_work():
        return  # a refused start must not change the status of the existing run
    folder.update_status(state=state, message=outcome.text, **step)
    if outcome.ending is Ending.REFUSED:
        return
    if outcome.ending is not Ending.FINISHED:
        folder.events().record(state, outcome.step, outcome.message, rank=outcome.rank)
    if with_report:
        writer = threading.Thread(target=_write_report, args=(folder,), daemon=True)
        writer.start()
        writer.join(_REPORT_SECONDS)
    if incidents := folder.events().summary():
        console.warn("\n".join(incidents))
    if advice := going_back.advice(folder):
        console.warn(advice)


def _write_report(folder: RunFolder) -> None:
    from robusttrain.report.html import write_report

    try:
        write_report(folder.path)
    except Exception as error:  # a failed report must not fail the run
        console.warn(f"report.html was not written ({error}). Try `robusttrain report`.")
