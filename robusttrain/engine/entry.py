"""The two ways into a rank: started by our supervisor, or in a process that was already there."""

import contextlib
import multiprocessing.spawn
import operator
import os
import pickle
import secrets
import signal
import sys
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import torch.distributed as dist

from robusttrain.config.loading import run_dir_of
from robusttrain.config.locate import import_trainer
from robusttrain.config.schema import Config
from robusttrain.distributed import rendezvous
from robusttrain.engine.launching import INSIDE_A_RANK, Job
from robusttrain.engine.rank import Rank
from robusttrain.errors import ConfigError
from robusttrain.launch.exiting import leave
from robusttrain.launch.placement import Placement, torchrun_placement
from robusttrain.launch.recovery import saved_words
from robusttrain.launch.sidecar import Sidecar, await_verdict
from robusttrain.launch.supervisor import Assignment
from robusttrain.report.closing import close_run
from robusttrain.rundir import console
from robusttrain.rundir.folder import RunFolder
from robusttrain.watch import heartbeat
from robusttrain.watch.board import Board, Ending, Outcome
from robusttrain.watch.heartbeat import Phase
from robusttrain.watch.verdict import Policy
from robusttrain.watch.wording import PEER_TO_PEER_FIX

if TYPE_CHECKING:
    from robusttrain.engine.trainer import Trainer

_SIDECAR_SECONDS = 5.0


def supervised_rank(channel: Connection) -> NoReturn:
    assignment: Assignment = channel.recv()
    job, placement, board = assignment.job, assignment.placement, assignment.board
    os.environ.update(assignment.environment, **placement.as_environment())
    rank = Rank(job.command, placement, board, RunFolder(run_dir_of(job.config)), job.config.guards)
    rank.is_restart = assignment.is_restart
    outcome = rank.run(_file_store(board), lambda: _rebuild(job))
    leave(outcome.exit_status, outcome.is_fault)


def outside_placement() -> Placement | None:
    """This process's place in a job that something else has started."""
    if (placement := torchrun_placement()) or not dist.is_initialized():
        return placement
    rank, size = dist.get_rank(), dist.get_world_size()
    return Placement(rank, size, rank, size) if size > 1 else None


def run_here(
    command: str, config: Config, make_trainer: "Callable[[], Trainer]", owns_process: bool
) -> tuple[Outcome, BaseException | None]:
    """Be one rank, with a watcher beside it. Returns the outcome and this rank's own exception."""
    placement, folder = outside_placement() or Placement(), RunFolder(run_dir_of(config))
    store, attempt = None, secrets.token_hex(8)
    if placement.world_size > 1:
        limit = Policy(config.guards).long_limit("startup_timeout")
        store, attempt = rendezvous.join(placement, limit)
        _claim_together(folder, store, placement)
    else:
        folder.claim(patience=1)
    ranks = placement.local_ranks
    board = _shared_board(store, placement) if store else Board.create()
    store = store or _file_store(board)
    rank = Rank(command, placement, board, folder, config.guards)
    rank.owns_process = owns_process
    sidecar = None
    if placement.local_rank == 0:
        sidecar = Sidecar(board, folder, attempt, ranks, config.guards)
    if owns_process and placement.world_size > 1:
        # When one rank dies, torchrun sends the rest SIGTERM, and they have yet to say why.
        signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        outcome = rank.run(store, make_trainer)
        if outcome.is_fault:
            outcome = _explained(outcome, board, folder, placement)
        if owns_process and not board.is_first_to("speak") and not outcome.traceback:
            outcome.message = ""  # one rank of each machine says what all of them know
        rank.team.disconnect(in_order=not outcome.is_fault)
    finally:
        heartbeat.current().enter(Phase.IDLE)
        board.check_out()
        if sidecar:
            sidecar.wait(_SIDECAR_SECONDS)
    if placement.rank == 0 and command == "fit":
        close_run(folder, outcome, config.log.report)
    console.copy_to(None)
    folder.release()
    if placement.world_size > 1 and not outcome.is_fault:
        _part_together(store, placement)
    return outcome, rank.error


def _file_store(board: Board) -> dist.Store:
    """A file, so that nothing has to listen for the other ranks. Windows has no HashStore."""
    store = dist.FileStore(str(board.path / "store"), -1)
    store.set_timeout(timedelta(days=1))  # the watcher has the real limit
    return store


def _shared_board(store: dist.Store, placement: Placement) -> Board:
    key = f"board/{placement.local_ranks[0]}"
    if placement.local_rank == 0:
        store.set(key, str(Board.create().path))
    return Board(Path(store.get(key).decode()))


def _claim_together(folder: RunFolder, store: dist.Store, placement: Placement) -> None:
    if placement.rank == 0:
        try:
            folder.claim(patience=10)
            store.set("refusal", "-")
        except ConfigError as error:
            store.set("refusal", str(error))
            _part_together(store, placement)
            raise
    elif (refusal := store.get("refusal").decode()) != "-":
        _part_together(store, placement)
        raise ConfigError(refusal)


def _part_together(store: dist.Store, placement: Placement) -> None:
    """torchrun kills all ranks when one exits with a status, and rank 0 may host the store."""
    with contextlib.suppress(RuntimeError):
        store.set(f"left/{placement.rank}", "1")
        others = range(placement.world_size) if placement.rank == 0 else [0]
        store.wait([f"left/{rank}" for rank in others], timedelta(seconds=30))


def _explained(outcome: Outcome, board: Board, folder: RunFolder, placement: Placement) -> Outcome:
    """The watcher's account, where this rank saw only the effects."""
    verdict = await_verdict(board)
    if verdict and outcome.ending in (Ending.LINK, Ending.PROBE, Ending.STALL):
        outcome.message = verdict.message
        if verdict.ending is Ending.REFUSED:
            outcome.ending, outcome.exit_status = verdict.ending, verdict.exit_status
    if outcome.ending is Ending.PROBE and PEER_TO_PEER_FIX not in outcome.message:
        outcome.message += f" {PEER_TO_PEER_FIX}"
    if outcome.ending is not Ending.REFUSED:
        again = (
            "with --max-restarts, torchrun resumes it"
            if placement.world_size > 1
            else "a new start resumes it"
        )
        details = folder.shown(folder.diagnosis)
        saved = saved_words(folder) + f"; {again}" * bool(folder.saved_steps())
        outcome.message += f"\n{saved}. Details: {details}"
    return outcome


def _rebuild(job: Job) -> "Trainer":
    if job.script:
        os.environ[INSIDE_A_RANK] = "1"
        multiprocessing.spawn.prepare(job.script)
        del os.environ[INSIDE_A_RANK]
        try:
            trainer_class = operator.attrgetter(job.script["class"])(sys.modules["__main__"])
        except AttributeError:
            raise ConfigError(
                f"The ranks cannot find {job.script['class']} in your script. Define it at the top "
                'level, outside `if __name__ == "__main__":`.'
            ) from None
    elif job.pickled_class:
        trainer_class = pickle.loads(job.pickled_class)
    else:
        trainer_class = import_trainer(job.config)
    return trainer_class(job.config)
