"""After a watched job has crashed, find the rank that failed first."""

import signal
import time

from robusttrain.watch import blame, messages
from robusttrain.watch.command import partings
from robusttrain.watch.command.calls import Site
from robusttrain.watch.command.injected import recorder
from robusttrain.watch.command.job import Cohort, WatchedJob
from robusttrain.watch.command.processes import JobProcess
from robusttrain.watch.command.standing import how_it_ended
from robusttrain.watch.outcome import Ending, Outcome

_RELAYED = ("CalledProcessError", "ProcessRaisedException", "ProcessExitedException")
_UNUSED = "Expected to have finished reduction"
# A death is noticed late, and the peers' errors are not. So it counts as later only by this much.
_LATE_SECONDS = 0.6
# A launcher that has seen a failure sends SIGTERM to the other ranks at once.
_LAUNCHER_SECONDS = 0.005
_RECENT_SECONDS = 600.0  # an older failure is one that the command has lived with


def crash_report(job: WatchedJob, has_failed: bool, stall: str) -> str:
    """`stall` is the report of a stall that lasted until the end, if there was one."""
    cohorts = [job.cohort_of(world) for world in job.worlds[::-1]]
    candidates = [*cohorts, job.outside_worlds(alive=False)] if has_failed else cohorts[:1]
    for cohort in candidates:
        ends = [process.ended_at or time.time() for process in cohort.members]
        is_recent = max(ends, default=0) > time.time() - _RECENT_SECONDS
        if is_recent and (cause := _first_failure(cohort.members)):
            process = cause[0]
            if process.rank is None:  # a script may live with the failure of a subprocess
                cause = _own_failure_above(job, process) or cause
                process = cause[0]
            has_only_exited = (
                process.rank is None and not process.error and (process.status or 0) > 0
            )
            return "" if has_only_exited else _explain(job, cohort, *cause, stall)
    return ""


def _own_failure_above(job: WatchedJob, process: JobProcess) -> tuple[JobProcess, Outcome] | None:
    above = [one for one in job.ancestors(process) if one.error and one.error.name not in _RELAYED]
    return _first_failure(above[-1:])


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
        ending = Ending.LINK if process.error.is_lost_peer else Ending.ERROR
        is_interrupt = process.error.name == "KeyboardInterrupt"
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


def _explain(
    job: WatchedJob, cohort: Cohort, process: JobProcess, cause: Outcome, stall: str
) -> str:
    # gloo aborts a rank at a mismatch, and NCCL at a timeout. Neither is that rank's own fault.
    only_waited = cause.ending is Ending.LINK or process.status == -signal.SIGABRT
    if only_waited and stall:
        return f"The job has failed, because of this stall:\n{stall}"
    has_peers = len(cohort.members) > 1
    summary = _summary(job, process, has_peers)
    if only_waited and (found := partings.find_partings(cohort.world)):
        advice = partings.advice(parting.calls.values() for parting in found)
        return (
            f"{summary}\nThe ranks' collectives did not match.\n{partings.explain(found)}\n{advice}"
        )
    if cause.ending is Ending.LINK:
        elsewhere = "If the job has other machines, the cause may be there."
        return _who_never_came(cohort, process) or f"{summary} {elsewhere}"
    trace = [process.error.traceback()] if process.error and has_peers else []
    return "\n".join([*trace, summary])


def _summary(job: WatchedJob, process: JobProcess, has_peers: bool) -> str:
    what, place = how_it_ended(process)
    error = process.error
    hint = "" if error else blame.likely_cause(process.status, process.crash)
    if error and _UNUSED in error.text:
        hint = "The usual cause is unused parameters: pass find_unused_parameters=True to DDP."
    if (sample := process.state[recorder.SAMPLE]) != recorder.NO_SAMPLE:
        what += f" while loading {messages.name_sample(sample, '')}"
    for worker in job.workers_of(process):
        sample = worker.state[recorder.SAMPLE]
        # torch ends the other workers with SIGTERM. Its error does not always name the dead one.
        has_died = (worker.status or 0) < 0 and worker.status != -signal.SIGTERM
        is_named = error and f"{worker.pid})" in error.text
        if (has_died or is_named) and sample != recorder.NO_SAMPLE:
            hint = f"Its loader worker died while loading {messages.name_sample(sample, '')}."
    first = "The first to fail was" if has_peers else "The job failed in"
    return f"{f'{first} {process.name}: it {what} {place}'.rstrip()}. {hint}".rstrip()


def _who_never_came(cohort: Cohort, waiter: JobProcess) -> str:
    """The waiter has only lost contact. Name those that had left, or were behind."""
    world, group = cohort.world, waiter.last_group
    latest = world.comparisons[group.name].latest if world and group else {}
    awaited = latest.get(waiter.rank or 0)
    rows, calls = [], [awaited] if awaited else []
    for other in cohort.members:
        last = latest.get(other.rank or 0)
        is_behind = awaited and (not last or last.position < awaited.position)
        if other is not waiter and (is_behind or not other.membership):
            has_left = not other.has_failed and not other.is_alive
            text = f"after {partings.describe(last)}" if last else "without a call in this group"
            rows.append((other.rank or 0, f"{'exited' if has_left else 'got no further'} {text}"))
            calls += [other.call_now(0, Site())] if has_left else []
    if not rows:
        return ""
    absent = messages.name_ranks(rank for rank, _ in rows)
    waiting = partings.describe(awaited) if awaited else "init_process_group"
    rows.append((waiter.rank or 0, f"was only waiting, in {waiting}"))
    lines = [f"The job failed because {absent} never came.", messages.table(partings.merged(rows))]
    return "\n".join([*lines, partings.advice([calls])] if len(calls) > 1 else lines)
