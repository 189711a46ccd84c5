"""The two ways into a rank: started by our supervisor, or in a process that was already there."""

import contextlib
import os
import secrets
import signal
import subprocess
from collections.abc import Callable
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
from robusttrain.errors import ConfigError
from robusttrain.launch import sidecar
from robusttrain.launch.job import Assignment, rebuild_trainer
from robusttrain.launch.rank import Rank
from robusttrain.launch.restart_policy import saved_words
from robusttrain.process.exiting import exit_process
from robusttrain.process.rank_info import RankInfo, torchrun_rank_info
from robusttrain.report.closing import close_run
from robusttrain.rundir import console
from robusttrain.rundir.folder import RunFolder
from robusttrain.watch import heartbeat
from robusttrain.watch.control_dir import ControlDir
from robusttrain.watch.heartbeat import Phase
from robusttrain.watch.messages import PEER_TO_PEER_FIX
from robusttrain.watch.outcome import Ending, Outcome
from robusttrain.watch.stalls import TimeLimits
from robusttrain.watch.watcher import Watched

_SIDECAR_SECONDS = 5.0


def supervised_rank(channel: Connection) -> NoReturn:
    assignment: Assignment = channel.recv()
    job, rank_info, control = assignment.job, assignment.rank_info, assignment.control
    os.environ.update(assignment.environment, **rank_info.as_environment())
    comm = Communicator(rank_info, control, job.config.guards)
    folder = RunFolder(run_dir_of(job.config))
    rank = Rank(job.command, comm, folder, is_restart=assignment.is_restart)
    outcome = rank.run(_file_store(control), lambda: rebuild_trainer(job))
    exit_process(outcome.exit_status, outcome.is_fault)


def external_rank_info() -> RankInfo | None:
    """This process's rank, if torchrun or the user's own launcher started it."""
    if (rank_info := torchrun_rank_info()) or not dist.is_initialized():
        return rank_info
    rank, size = dist.get_rank(), dist.get_world_size()
    return RankInfo(rank, size, rank, size) if size > 1 else None


def run_here(
    command: str, config: Config, make_trainer: Callable[[], BaseTrainer], owns_process: bool
) -> tuple[Outcome, BaseException | None]:
    """Run a rank in this process, with a watcher. Returns the outcome and this rank's exception."""
    rank_info, folder = external_rank_info() or RankInfo(), RunFolder(run_dir_of(config))
    store, attempt = None, secrets.token_hex(8)
    if rank_info.world_size > 1:
        limit = TimeLimits(config.guards).long_limit("startup_timeout")
        store, attempt = rendezvous.join(rank_info, limit)
        _claim_together(folder, store, rank_info)
    else:
        folder.claim(patience=1)
    control = _shared_control_dir(store, rank_info) if store else ControlDir.create()
    store = store or _file_store(control)
    rank = Rank(command, Communicator(rank_info, control, config.guards), folder, owns_process)
    watched = Watched(control, folder.name, attempt, rank_info.local_ranks)
    watcher = sidecar.start(watched, config.guards) if rank_info.local_rank == 0 else None
    if owns_process and rank_info.world_size > 1:
        # When one rank dies, torchrun sends SIGTERM to the rest, which must still report it.
        signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        outcome = rank.run(store, make_trainer)
        if outcome.is_fault:
            outcome = _explained(outcome, control, folder, rank_info)
        if owns_process and not control.is_first_to("speak") and not outcome.traceback:
            outcome.message = ""  # all ranks have the same message: print it once a machine
        rank.comm.disconnect(cleanly=not outcome.is_fault)
    finally:
        heartbeat.current().enter(Phase.IDLE)
        control.unregister()
        if watcher:
            with contextlib.suppress(subprocess.TimeoutExpired):
                watcher.wait(_SIDECAR_SECONDS)
    if rank_info.rank == 0 and command == "fit":
        close_run(folder, outcome, config.log.report)
    console.copy_to(None)
    folder.release()
    if rank_info.world_size > 1 and not outcome.is_fault:
        _leave_together(store, rank_info)
    return outcome, rank.error


def _file_store(control: ControlDir) -> dist.Store:
    """A file, so that no port has to be opened. Windows has no HashStore."""
    store = dist.FileStore(str(control.path / "store"), -1)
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
            _leave_together(store, rank_info)
            raise
    elif (refusal := store.get("refusal").decode()) != "-":
        _leave_together(store, rank_info)
        raise ConfigError(refusal)


def _leave_together(store: dist.Store, rank_info: RankInfo) -> None:
    """torchrun kills all ranks when one exits with a status, and rank 0 may host the store."""
    with contextlib.suppress(RuntimeError):
        store.set(f"left/{rank_info.rank}", "1")
        others = range(rank_info.world_size) if rank_info.rank == 0 else [0]
        store.wait([f"left/{rank}" for rank in others], timedelta(seconds=30))


def _explained(
    outcome: Outcome, control: ControlDir, folder: RunFolder, rank_info: RankInfo
) -> Outcome:
    """Use the watcher's diagnosis where this rank saw only the effects of a fault."""
    diagnosis = sidecar.await_diagnosis(control)
    if diagnosis and outcome.ending in (Ending.LINK, Ending.PROBE, Ending.STALL):
        outcome.message = diagnosis.message
        if diagnosis.ending is Ending.REFUSED:
            outcome.ending, outcome.exit_status = diagnosis.ending, diagnosis.exit_status
    if outcome.ending is Ending.PROBE and PEER_TO_PEER_FIX not in outcome.message:
        outcome.message += f" {PEER_TO_PEER_FIX}"
    if outcome.ending is not Ending.REFUSED:
        resumer = "with --max-restarts, torchrun" if rank_info.world_size > 1 else "a new start"
        details = folder.shown(folder.diagnosis)
        saved = saved_words(folder) + f"; {resumer} resumes it" * bool(folder.saved_steps())
        outcome.message += f"\n{saved}. Details: {details}"
    return outcome
