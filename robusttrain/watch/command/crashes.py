"""After a watched job has crashed, find the rank that failed first."""

import re
import signal
import traceback

from robusttrain.watch import blame, messages, stacks
from robusttrain.watch.command import partings
from robusttrain.watch.command.calls import Site
from robusttrain.watch.command.injected import recorder
from robusttrain.watch.command.job import Cohort, Job
from robusttrain.watch.command.processes import JobProcess, Raised
from robusttrain.watch.command.standing import how_it_ended, name_error
from robusttrain.watch.outcome import Ending, Outcome

_LINK_TYPES = ("DistNetworkError", "DistStoreError")
_TIMEOUT = re.compile(r"Timed out|Socket Timeout|Broken pipe")
_UNUSED = "Expected to have finished reduction"
# A death is noticed late, and the peers' errors are not. So it counts as later only by this much.
_LATE_SECONDS = 0.5
# A launcher that has seen a failure sends SIGTERM to the other ranks at once.
_LAUNCHER_SECONDS = 0.005


def crash_report(job: Job, has_failed: bool, stall: str) -> str:
    """`stall` is the report of a stall that lasted until the end, if there was one."""
    cohorts = [job.cohort_of(world) for world in job.worlds[::-1]]
    candidates = [*cohorts, job.outside_worlds(alive=False)] if has_failed else cohorts[:1]
    for cohort in candidates:
        if cause := _first_failure(cohort.members):
            return _explain(job, cohort, *cause, stall)
    return ""


def _first_failure(members: list[JobProcess]) -> tuple[JobProcess, Outcome] | None:
    failed = [(one, _outcome(one)) for one in members if one.has_failed]
    own = [
        (process, outcome)
        for process, outcome in failed
        if not any(_follows(process, other, its) for other, its in failed if other is not process)
    ]
    cause = blame.root_cause([outcome for _, outcome in own])
    return next((pair for pair in own if pair[1] is cause), None)


def _outcome(process: JobProcess) -> Outcome:
    if process.error:
        ending = Ending.ERROR if _own_error(process) else Ending.LINK
        is_interrupt = process.error[0].name == "KeyboardInterrupt"
        return Outcome(Ending.STOPPED if is_interrupt else ending, at=process.failed_at)
    crashed = bool(process.crash) or blame.is_crash(process.status)
    return Outcome(Ending.CRASH if crashed else Ending.KILLED, at=process.ended_at)


def _follows(process: JobProcess, other: JobProcess, its: Outcome) -> bool:
    """Whether it died of the other's failure: the launcher or NCCL's watchdog ended it."""
    if process.error or not its.is_fault:
        return False
    since = other.ended_at if its.ending is Ending.LINK else its.at
    delay = _LAUNCHER_SECONDS if process.status == -signal.SIGTERM else _LATE_SECONDS
    return bool(since) and process.ended_at > since + delay


def _own_error(process: JobProcess) -> Raised | None:
    """Clean-up after an error often fails too, because the peers are gone."""
    return next((error for error in process.error if not _is_lost_peer(error)), None)


def _is_lost_peer(error: Raised) -> bool:
    in_torch = bool(error.stack) and "/torch/distributed/" in error.stack[0].file
    is_timeout = in_torch and bool(_TIMEOUT.search(error.text))
    is_torchs = error.name in ("RuntimeError", "DistBackendError")
    is_link = is_torchs and bool(blame.LINK_ERROR.search(error.text))
    return error.name in _LINK_TYPES or is_timeout or is_link


def _explain(job: Job, cohort: Cohort, process: JobProcess, cause: Outcome, stall: str) -> str:
    # gloo aborts a rank at a mismatch, and NCCL at a timeout. Neither is that rank's own fault.
    only_waited = cause.ending is Ending.LINK or process.status == -signal.SIGABRT
    if only_waited and stall:
        return f"The job has failed, because of this stall:\n{stall}"
    error = _own_error(process) or next(iter(process.error), None)
    lines = [_traceback(error)] if error and not only_waited and len(cohort.members) > 1 else []
    found = partings.find_partings(cohort.world, only_waited)
    summary = _summary(job, process, error, len(cohort.members) > 1)
    calls = [parting.calls.values() for parting in found]
    if found and only_waited:
        lines += [f"{summary}\nBut the cause is that the ranks' collectives do not match."]
        return "\n".join([*lines, partings.explain(found), partings.advice(calls)])
    if found:
        lines += ["The ranks' collectives did not match.", partings.explain(found)]
        lines.append(partings.advice(calls))
    elif cause.ending is Ending.LINK and (absent := _who_never_came(cohort, process)):
        return f"{summary}\n{absent}"
    return "\n".join([*lines, summary])


def _summary(job: Job, process: JobProcess, error: Raised | None, has_peers: bool) -> str:
    what, place = how_it_ended(process)
    hint = blame.likely_cause(process.status, process.crash)
    if error:
        what, place, hint = f"raised {name_error(error)}", stacks.place(error.stack), ""
        if _UNUSED in error.text:
            hint = "The usual cause is unused parameters: pass find_unused_parameters=True to DDP."
    if (sample := process.state[recorder.SAMPLE]) != recorder.NO_SAMPLE:
        place = f"while loading {messages.name_sample(sample, '')} {place}"
    for worker in job.workers_of(process):
        sample = worker.state[recorder.SAMPLE]
        if error and str(worker.pid) in error.text and sample != recorder.NO_SAMPLE:
            loading = f"{messages.name_sample(sample, '')} {stacks.place(worker.crash)}"
            hint = f"That worker was loading {loading.rstrip()}."
    first = "The first to fail was" if has_peers else "The job failed in"
    return f"{f'{first} {process.name}: it {what} {place}'.rstrip()}. {hint}".rstrip()


def _who_never_came(cohort: Cohort, waiter: JobProcess) -> str:
    """The waiter has only lost contact. Name those that had left, or were behind."""
    world, group = cohort.world, waiter.last_group
    comparison = world.comparisons[group.name] if world and group else None
    latest = comparison.latest if comparison else {}
    awaited = latest.get(waiter.rank or 0)
    rows, calls = [], [awaited] if awaited else []
    for other in cohort.members:
        last = latest.get(other.rank or 0)
        is_behind = awaited and (not last or last.position < awaited.position)
        if other is not waiter and (is_behind or not other.membership):
            text = f"its last collective was {partings.name_call(last)}" if last else ""
            text = f"{text}, {partings.place_of(last)}" if last else "it made no collective"
            left = "" if other.has_failed or other.is_alive else ", and has exited"
            rows.append((other.rank or 0, f"never came{left}; {text}"))
            if left:
                calls.append(other.call_now(0, Site()))
    if not rows:
        return "It only lost contact. If the job has other machines, the cause may be there."
    lines = ["It was only waiting:", messages.table(partings.merged(rows))]
    return "\n".join([*lines, partings.advice([calls])] if len(calls) > 1 else lines)


def _traceback(error: Raised) -> str:
    frames = [(file, line, function, None) for file, line, function in error.stack[::-1]]
    body = "".join(traceback.StackSummary.from_list(frames).format())  # type: ignore[arg-type]
    return f"Traceback (most recent call last):\n{body}{error.name}: {error.text}".rstrip()
