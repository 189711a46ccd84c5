"""The two ways into a rank: started by our supervisor, or in a process that was already there."""

import contextlib
import os
import secrets
import signal
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

import torch.distributed as dist

from robusttrain.config.loading import run_dir_of
from robusttrain.config.schema import Config
from robusttrain.distributed import rendezvous
from robusttrain.distributed.communicator import Communicator
from robusttrain.engine.base_trainer import BaseTrainer
from robusttrain.errors import ConfigError, SeparateRuns
from robusttrain.launch import sidecar
from robusttrain.launch.job import Assignment, rebuild_trainer
from robusttrain.launch.rank import Rank
from robusttrain.launch.restart_policy import saved_words, stopped_outcome
from robusttrain.process import signals
from robusttrain.process.exiting import exit_process
from robusttrain.process.launchers import RANK_PID, external_launch
from robusttrain.process.rank_info import RankInfo, rank_info_from_environment
from robusttrain.report.closing import close_run
from robusttrain.report.trackers.owner import Trackers
from robusttrain.rundir import console
from robusttrain.rundir.folder import RunFolder
from robusttrain.watch import control_dir, heartbeat
from robusttrain.watch.control_dir import ControlDir
from robusttrain.watch.heartbeat import Phase
from robusttrain.watch.messages import PEER_TO_PEER_FIX
from robusttrain.watch.outcome import Ending, Outcome
from robusttrain.watch.stalls import TimeLimits
from robusttrain.watch.watcher import Watched

_rank_threads: dict[int, threading.Lock] = {}  # by process, since a fork may run a rank of its own


def supervised_rank(channel: Connection) -> NoReturn:
    assignment: Assignment = channel.recv()
    job, rank_info, control = assignment.job, assignment.rank_info, assignment.control
    os.environ.update(assignment.environment, **rank_info.as_environment())
    os.environ[RANK_PID] = str(os.getpid())
    comm = Communicator(rank_info, control, job.config.guards)
    folder = RunFolder(run_dir_of(job.config))
    rank = Rank(job.command, comm, folder, is_restart=assignment.is_restart)
    with _only_rank_of_this_process():
        outcome = rank.run(_file_store(control), lambda: rebuild_trainer(job))
    exit_process(outcome.exit_status, outcome.is_fault)


def external_rank_info() -> RankInfo | None:
    """This process's rank, if torchrun, Slurm, Kubernetes or the user's launcher started it."""
    launch = external_launch()
    if dist.is_initialized() and not (launch and launch.is_torchrun):
        rank, size = dist.get_rank(), dist.get_world_size()
        return RankInfo(rank, size, rank, size) if size > 1 or launch else None
    return rank_info_from_environment() if launch else None


def run_here(
    command: str, config: Config, make_trainer: Callable[[], BaseTrainer], owns_process: bool
) -> tuple[Outcome, BaseException | None]:
    """Run a rank in this process, with a watcher. Returns the outcome and this rank's exception."""
    with _only_rank_of_this_process():
        return _run_here(command, config, make_trainer, owns_process)


@contextlib.contextmanager
def _only_rank_of_this_process() -> Iterator[None]:
    lock = _rank_threads.setdefault(os.getpid(), threading.Lock())
    if not lock.acquire(blocking=False):
        raise ConfigError(
            "Another fit() or evaluate() is running in this process, in a thread or around this "
            "call. Two would share the random generators, and change each other's results. Run "
            "them one after the other, or each in a process of its own."
        )
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def _variables_of(rank_info: RankInfo) -> Iterator[None]:
    """Add those of torchrun's variables that the launcher has not set."""
    wanted = rank_info.as_environment() if rank_info.world_size > 1 else {}
    wanted[RANK_PID] = str(os.getpid())
    added = {name: value for name, value in wanted.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def _run_here(
    command: str, config: Config, make_trainer: Callable[[], BaseTrainer], owns_process: bool
) -> tuple[Outcome, BaseException | None]:
    rank_info, folder = external_rank_info() or RankInfo(), RunFolder(run_dir_of(config))
    trackers = Trackers(config, command)
    launch, store, attempt = external_launch(), None, secrets.token_hex(8)
    is_torchrun = bool(launch and launch.is_torchrun)
    if rank_info.world_size > 1:
        limit = TimeLimits(config.guards).long_limit("startup_timeout")
        store, attempt = rendezvous.join(rank_info, launch, limit)
        try:
            if not is_torchrun:
                rank_info = rendezvous.find_local_ranks(store, rank_info, folder.path)
            _claim_together(folder, store, rank_info)
        except ConfigError:
            _leave_together(store, rank_info)
            raise
        except SeparateRuns:
            _leave_together(store, rank_info)
            os.environ["WORLD_SIZE"] = "1"
            console.warn(f"Each Slurm task has its own run.dir, so {folder.name} trains alone.")
            raise
    else:
        folder.claim(patience=1)
    control = _shared_control_dir(store, rank_info) if store else ControlDir.create()
    store = store or _file_store(control)
    rank = Rank(command, Communicator(rank_info, control, config.guards), folder, owns_process)
    watched = Watched(control, folder.given_name, attempt, rank_info.local_ranks)
    watcher = sidecar.Sidecar(watched, config.guards) if rank_info.local_rank == 0 else None
    if rank_info.rank == 0:
        trackers.start(folder)
    if owns_process and rank_info.world_size > 1:
        # When one rank dies, torchrun sends SIGTERM to the rest, which must still report it.
        signals.ignore(signal.SIGTERM)
    try:
        with _variables_of(rank_info):
            outcome = rank.run(store, make_trainer)
        is_clean = not outcome.is_fault
        if not is_clean:
            outcome = _explained(outcome, control, folder, is_torchrun)
        if owns_process and not control.is_first_to("speak") and not outcome.traceback:
            outcome.message = ""  # all ranks have the same message: print it once a machine
        rank.comm.disconnect(cleanly=is_clean)
    finally:
        heartbeat.current().enter(Phase.IDLE)
        control_dir.unregister()
        if watcher:
            watcher.wait()
    trackers.end(outcome.ending)
    if rank_info.rank == 0 and command == "fit":
        close_run(folder, outcome, config.log.report)
    trackers.wait()
    console.copy_to(None)
    folder.release()
    if rank_info.world_size > 1 and is_clean:
        _leave_together(store, rank_info)
    return outcome, rank.error


def _file_store(control: ControlDir) -> dist.Store:
    """A file, so that no port has to be opened. Windows has no HashStore."""
    store = dist.FileStore(str(control.store_file()), -1)
    store.set_timeout(timedelta(days=1))  # the watcher has the real limit
    return store


def _shared_control_dir(store: dist.Store, rank_info: RankInfo) -> ControlDir:
    key = f"control/{rank_info.local_ranks[0]}"
    if rank_info.local_rank == 0:
        store.set(key, str(ControlDir.create().path))
    return ControlDir(Path(store.get(key).decode()))


def _claim_together(folder: RunFolder, store: dist.Store, rank_info: RankInfo) -> None:
    if rank_info.rank == 0:
        try:
            folder.claim(patience=10)
            store.set("refusal", "-")
        except ConfigError as error:
            store.set("refusal", str(error))
            raise
    elif (refusal := store.get("refusal").decode()) != "-":
        raise ConfigError(refusal)


def _leave_together(store: dist.Store, rank_info: RankInfo) -> None:
    """torchrun kills all ranks when one exits with a status, and rank 0 may host the store."""
    with contextlib.suppress(RuntimeError):
        store.set(f"left/{rank_info.rank}", "1")
        others = range(rank_info.world_size) if rank_info.rank == 0 else [0]
        store.wait([f"left/{rank}" for rank in others], timedelta(seconds=30))


def _explained(
    outcome: Outcome, control: ControlDir, folder: RunFolder, is_torchrun: bool
) -> Outcome:
    """Use the watcher's diagnosis where this rank saw only the effects of a fault."""
    diagnosis = sidecar.await_diagnosis(control)
    if diagnosis and outcome.ending in (Ending.LINK, Ending.PROBE, Ending.STALL):
        outcome.message = diagnosis.message
        if diagnosis.ending is Ending.REFUSED:
            outcome.ending, outcome.exit_status = diagnosis.ending, diagnosis.exit_status
    cause = diagnosis or outcome
    if cause.stop_reason and cause.ending in (Ending.ERROR, Ending.STALL):
        # The signal may also have ended the user's subprocess, and so caused the fault.
        stopped = stopped_outcome(folder, cause.stop_reason, outcome.step)
        stopped.message = f"{outcome.message}\n{stopped.message}"
        return stopped
    if outcome.ending is Ending.PROBE and PEER_TO_PEER_FIX not in outcome.message:
        outcome.message += f" {PEER_TO_PEER_FIX}"
    if outcome.ending is not Ending.REFUSED and not folder.is_dry_run:
        resumer = "with --max-restarts, torchrun" if is_torchrun else "a new start"
        resumes = bool(folder.saved_steps()) and folder.name == folder.given_name  # not if moved
        saved = saved_words(folder) + f"; {resumer} resumes it" * resumes
        outcome.message += f"\n{saved}.{folder.diagnosis_pointer()}"
    return outcome
