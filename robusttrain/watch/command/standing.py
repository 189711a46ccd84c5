"""Where one process of the job stands, in the terms of our own watcher."""

import re
from collections.abc import Collection
from dataclasses import dataclass

import psutil

from robusttrain.watch import messages, stacks
from robusttrain.watch.command import partings
from robusttrain.watch.command.activity import awaited_threads
from robusttrain.watch.command.calls import Collective
from robusttrain.watch.command.injected import recorder
from robusttrain.watch.command.injected.torch_hooks import GRADIENTS
from robusttrain.watch.command.job import Cohort, WatchedJob, World
from robusttrain.watch.command.loops import source_line
from robusttrain.watch.command.processes import JobProcess
from robusttrain.watch.heartbeat import NO_SAMPLE, Phase
from robusttrain.watch.observer import process_state
from robusttrain.watch.stalls import RankView

JOINING = "init_process_group"
_ASKS = re.compile(r"\b(input|getpass)\(|stdin\.read")
_EXITING = ("_shutdown", "_exit_function", "_python_exit")


@dataclass
class Standing:
    process: JobProcess
    view: RankView
    worker: JobProcess | None = None  # the loader worker that it waits for
    call: Collective | None = None  # the collective that it waits in
    waits_for: str = ""  # that call's group, or a function such as `recv`
    is_inferred: bool = False  # from the counts: its stack shows some later line

    @property
    def worked_by(self) -> JobProcess:
        return self.worker or self.process

    @property
    def is_exiting(self) -> bool:
        return self.view.phase == Phase.EXITING


def standings_of(cohort: Cohort, job: WatchedJob, running: Collection[int]) -> list[Standing]:
    """`running` are the threads that compute at this moment."""
    standings = [_standing_of(one, job.workers_of(one), cohort.world) for one in cohort.members]
    if cohort.world and cohort.world.membership.size > 1:
        _assume_gpus_wait(standings, cohort.world, running)
    return standings


def _standing_of(process: JobProcess, workers: list[JobProcess], world: World | None) -> Standing:
    rank = -1 if process.rank is None else process.rank
    view = RankView(rank, pid=process.pid, phase=Phase.COMPUTING, doing="stuck")
    standing = Standing(process, view)
    if not process.is_alive:
        view.ending = "ended"
        view.doing, view.place = how_it_ended(process)
        return standing
    stack, state = process.sighting.stack, process_state(process.pid)
    view.place, view.stopped = stacks.place(stack), state == psutil.STATUS_STOPPED
    view.debugged = state == psutil.STATUS_TRACING_STOP or any(
        map(_is_attended, [process, *workers])
    )
    if not _find_open_wait(standing, world):
        _find_loading(standing, workers)
        if view.sample == NO_SAMPLE and not standing.worker:
            _find_hidden_wait(standing, world)
    if not view.collective and not standing.worker and view.sample == NO_SAMPLE:
        _describe_own_code(standing)
    return standing


def how_it_ended(process: JobProcess) -> tuple[str, str]:
    """What happened, and where."""
    if not process.has_failed:
        return "has already exited", stacks.place(process.exit_stack)
    if process.error:
        error = process.error
        what = "lost contact with the others" if error.is_lost_peer else f"raised {error}"
        return what, stacks.place(error.stack)
    return messages.name_exit(process.status), stacks.place(process.crash or process.exit_stack)


def _is_attended(process: JobProcess) -> bool:
    """Whether it waits for a person."""
    stack = process.sighting.stack
    asks = bool(stack) and bool(_ASKS.search(source_line(stack[0])))
    prompts = any(frame.function in ("interact", "prompt_for_code") for frame in stack)
    return asks or prompts or any(stacks.in_debugger(one.stack) for one in process.sighting.threads)


def _find_open_wait(standing: Standing, world: World | None) -> bool:
    """Whether its stack ends in a collective."""
    process, view = standing.process, standing.view
    section, function = process.section, stacks.stray_collective(process.sighting.stack)
    if not function and (not section or section.label == GRADIENTS):
        return False
    group, call = process.last_group, None
    if world and group:
        comparison = world.comparisons[group.name]
        call, first = comparison.latest.get(view.rank), comparison.awaited(view.rank)
        if first and first.site is section:  # DDP starts several at once
            call = first
    is_in_it = call and (
        call.site is section or (function and stacks.stray_collective(call.site.stack) == function)
    )
    if group and call and is_in_it:
        _wait_in(standing, group.name, call)
    else:
        view.collective = standing.waits_for = function or (section.label if section else "")
    return True


def _find_hidden_wait(standing: Standing, world: World | None) -> None:
    """In the backward pass, or on a GPU, where the host runs on and blocks in some later line."""
    process, rank, group = standing.process, standing.view.rank, standing.process.last_group
    if not world or not group or not _is_frozen(process):
        return
    stack, gpu_waits = process.sighting.stack, process.sighting.gpu_waits
    latest, line = world.comparisons[group.name].latest.get(rank), source_line(stack[0])
    in_backward = stacks.in_autograd_engine(stack) and latest and latest.site is process.section
    may_block = ".wait(" in line or (gpu_waits is None and "sleep(" not in line)
    if not (in_backward or gpu_waits or may_block):
        return
    awaited = [(name, world.comparisons[name].awaited(rank)) for name in world.groups()]
    awaited.append((group.name, latest if in_backward or gpu_waits else None))
    for name, call in awaited:
        if call:
            _wait_in(standing, name, call)
            standing.is_inferred = True
            return


def _assume_gpus_wait(standings: list[Standing], world: World, running: Collection[int]) -> None:
    """Without the flight recorder: if all ranks spin in one line, they wait for their GPUs."""
    live = [one for one in standings if not one.view.ending]
    if all(
        one.process.sighting.gpu_waits is None
        and one.process.state[recorder.STEPS]
        and one.process.pid in running
        and _is_frozen(one.process)
        and not one.view.waiting
        for one in live
    ):
        for one in live:
            if group := one.process.last_group:
                _wait_in(one, group.name, world.comparisons[group.name].latest[one.view.rank])


def _is_frozen(process: JobProcess) -> bool:
    now, before = (
        stacks.outside_operators(s.stack) for s in (process.sighting, process.earlier_sighting)
    )
    return bool(now) and now == before


def _wait_in(standing: Standing, group: str, call: Collective) -> None:
    standing.call, standing.waits_for = call, group
    standing.view.collective = partings.name_call(call)
    standing.view.place = partings.place_of(call) or standing.view.place


def _find_loading(standing: Standing, workers: list[JobProcess]) -> None:
    process, view = standing.process, standing.view
    if not process.state[recorder.FETCHING]:
        return

    def suspicion(worker: JobProcess) -> tuple[bool, bool, bool]:
        is_stopped = process_state(worker.pid) == psutil.STATUS_STOPPED
        is_loading = worker.state[recorder.SAMPLE] != NO_SAMPLE
        return is_stopped, is_loading, bool(stacks.place(worker.sighting.stack))

    worker = max((one for one in workers if one.is_alive), key=suspicion, default=None)
    if worker and any(suspicion(worker)):
        standing.worker, view.worker_pid = worker, worker.pid
        view.worker_stopped = suspicion(worker)[0]
        view.worker_starting = not worker.state[recorder.MOVED_AT] and not any(
            frame.function == "fetch" for frame in worker.sighting.stack
        )
    reader = standing.worked_by
    view.place = stacks.place(reader.sighting.loading.stack) or view.place
    view.sample, view.file = reader.state[recorder.SAMPLE], reader.sighting.loading.file


def _describe_own_code(standing: Standing) -> None:
    process, view = standing.process, standing.view
    stack = process.sighting.stack
    is_exiting = process.has_finished or any(
        frame.function in _EXITING and stacks.is_stdlib(frame.file) for frame in stack
    )
    if is_exiting:
        view.phase, view.doing = Phase.EXITING, "exiting"
        if process.error:
            where = stacks.place(process.error.stack)
            view.doing = f"exiting after it raised {process.error} {where}".rstrip()
        if any(frame.function == "join" and "multiprocessing" in frame.file for frame in stack):
            view.doing += ", and waiting for a process that it has started"
    elif any("/elastic/rendezvous/" in frame.file for frame in stack):
        view.doing, view.place = "waiting for the other machines to join", ""
    elif view.stopped:
        view.doing = "running"
    elif process.state[recorder.FETCHING]:
        view.doing = "waiting for a batch"
    elif process.rank is not None and not process.membership:
        view.doing = "stuck before joining the others"
    others = [one for one in awaited_threads(process.sighting) if one is not process.sighting.main]
    for thread in others:
        if (place := stacks.place(thread.stack)) and (is_exiting or not thread.is_daemon):
            waiter = f" {view.place}" if view.place else ""
            view.doing += f"{waiter}, waiting for its thread {thread.name}"
            view.place = place
            return
    view.place = view.place or (str(stack[0]) if stack and not is_exiting else "")
