"""The life of one rank: join, work, and whatever happens, leave an outcome and a checkpoint."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from robusttrain.distributed.communicator import Communicator
from robusttrain.engine.base_trainer import BaseTrainer
from robusttrain.engine.session import Session
from robusttrain.errors import EXIT_FINISHED, Stalled, StopRequested
from robusttrain.launch.failures import outcome_of_error
from robusttrain.launch.restart_policy import stopped_outcome
from robusttrain.process import descendants, forks, signals
from robusttrain.process.allocator import keep_freed_memory
from robusttrain.process.fork_server import CAN_FORK, ForkServer
from robusttrain.rundir import console
from robusttrain.rundir.folder import RunFolder
from robusttrain.watch import heartbeat
from robusttrain.watch.control_dir import Flag
from robusttrain.watch.heartbeat import Phase
from robusttrain.watch.outcome import Ending, Outcome, StopReason
from robusttrain.watch.resources import usable_cores

# Libraries that are slow to import, and whose import starts no thread and touches no device.
_SAFE_TO_PRELOAD = ("torch", "torchvision", "timm", "tensorboard", "PIL", "robusttrain")
_MAX_THREADS_WITH_GPU = 4


@dataclass
class Rank:
    command: str
    comm: Communicator
    folder: RunFolder
    owns_process: bool = True  # false inside the user's script or notebook
    is_restart: bool = False

    def __post_init__(self) -> None:
        self.error: BaseException | None = None
        self._control = self.comm.control
        self._fork_server = ForkServer()
        self._stop = signals.StopRequest()
        self._trainer: BaseTrainer | None = None
        self._session: Session | None = None

    def run(self, store: dist.Store, make_trainer: Callable[[], BaseTrainer]) -> Outcome:
        with (
            descendants.ended_with_this_process() as is_sure,
            forks.not_inherited(lambda: self.folder.lock_descriptor),
        ):
            if CAN_FORK and not is_sure and self.comm.rank == 0 and not self.is_restart:
                self._announce_fallback(
                    "RLIMIT_LOCKS cannot be set here, so processes that the trainer starts may "
                    "outlive a rank that is killed."
                )
            return self._run(store, make_trainer)

    def _run(self, store: dist.Store, make_trainer: Callable[[], BaseTrainer]) -> Outcome:
        rank, control, pid = self.comm.rank, self._control, os.getpid()
        control.register(control.rank_heartbeat(rank))
        if self.owns_process:
            control.record_crashes()
        console.copy_to(self.folder.logs / "console.log")
        with signals.on_stop_signals(self._on_stop_signal), signals.interruptible():
            try:
                metrics = self._work(store, make_trainer)
                outcome = Outcome(Ending.FINISHED, metrics=metrics, exit_status=EXIT_FINISHED)
            except BaseException as error:
                if os.getpid() != pid:
                    forks.exit_as_python_would(error)
                # An exception after an abort is only an effect of it.
                cause = self.comm.monitor.failure if isinstance(error, Exception) else None
                self.error = cause or error
                outcome = outcome_of_error(self.error, self.comm, self._step, self.is_restart)
                outcome.stop_reason = self._stop.reason or control.flags[Flag.STOP]
            outcome.step, outcome.rank = self._step, rank
            if outcome.is_fault:
                control.post_outcome(rank, outcome)
            if self.error and not isinstance(self.error, StopRequested) and not outcome.on_device:
                self._rescue()
            if outcome.ending is Ending.STOPPED:
                outcome = stopped_outcome(self.folder, self._stop_reason(), self._step)
            if not outcome.is_fault:
                control.post_outcome(rank, outcome)
            heartbeat.current().enter(Phase.SAVING)
            if self._session:
                self._session.close()
            self._fork_server.close()
            heartbeat.current().enter(Phase.EXITING)
        return outcome

    @property
    def _step(self) -> int:
        return self._trainer.step if self._trainer else 0

    def _work(self, store: dist.Store, make_trainer: Callable[[], BaseTrainer]) -> dict[str, float]:
        self._trainer = trainer = make_trainer()
        session = Session(trainer, self.comm, self.folder, self._fork_server, self.is_restart)
        self._session = session
        if self.owns_process and trainer.config.data.workers != 0:
            self._fork_server.fork_now()
        session.connect(store)
        for notice in self.comm.notices if not self.is_restart else ():
            self._announce_fallback(notice)
        self._tune_process()
        return (session.fit if self.command == "fit" else session.evaluate)(self._post_modules)

    def _announce_fallback(self, message: str) -> None:
        self.folder.events(self.comm.rank).announce("fallback", 0, message)

    def _tune_process(self) -> None:
        comm = self.comm
        if "OMP_NUM_THREADS" not in os.environ and (self.owns_process or comm.world_size > 1):
            cores = max(
                min(usable_cores(), torch.get_num_threads()) // comm.rank_info.local_size, 1
            )
            torch.set_num_threads(min(cores, _MAX_THREADS_WITH_GPU) if comm.on_gpu else cores)
        if self.owns_process and not comm.on_gpu:
            keep_freed_memory()

    def _post_modules(self) -> None:
        """The supervisor's fork server imports these, so that a restart does not have to."""
        if self.comm.rank == 0 and not self.is_restart:
            loaded = [name for name in list(sys.modules) if name.split(".")[0] in _SAFE_TO_PRELOAD]
            names = [n for n in loaded if n.count(".") < 3 and not n.startswith("torch._")]
            self._control.post("modules", {"names": names})

    def _on_stop_signal(self, reason: StopReason) -> None:
        self._stop.on_signal(reason)
        self._control.flags[Flag.STOP] = max(self._control.flags[Flag.STOP], reason)
        has_nothing_to_save = heartbeat.current().phase <= Phase.RESTORING
        if not self.error and (has_nothing_to_save or self._stop.is_forced):
            raise KeyboardInterrupt

    def _stop_reason(self) -> int:
        if isinstance(self.error, StopRequested):
            return self.error.reason
        return self._control.flags[Flag.STOP] or StopReason.CTRL_C

    def _rescue(self) -> None:
        try:
            if self._session:
                self._session.rescue()
        except (Exception, Stalled) as error:
            message = f"Rank {self.comm.rank} could not save step {self._step}: {error}"
            self.folder.events(self.comm.rank).announce("checkpoint_failed", self._step, message)
