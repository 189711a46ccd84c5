"""The life of one rank: join, work, and whatever happens, leave an outcome and a checkpoint."""

import contextlib
import functools
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from robusttrain import __version__
from robusttrain.config.schema import GuardsConfig
from robusttrain.data.worker import WorkerError
from robusttrain.distributed import consistency
from robusttrain.distributed.communicator import Communicator, choose_device, is_link_error
from robusttrain.doctor.gpu import kernel_problem, require_usable_gpus
from robusttrain.doctor.quick import host_findings, version_notice
from robusttrain.engine import kernels, overview
from robusttrain.engine.evaluation import StopRequested
from robusttrain.engine.recovery import RestartNeeded
from robusttrain.engine.runtime import Runtime
from robusttrain.engine.session import Session
from robusttrain.errors import (
    EXIT_BAD_INPUT,
    EXIT_FINISHED,
    ConfigError,
    PeerLost,
    RobustTrainError,
    Stalled,
    TrainingFailed,
)
from robusttrain.launch.restart_policy import stopped_outcome
from robusttrain.process import signals
from robusttrain.process.allocator import keep_freed_memory
from robusttrain.process.fork_server import CAN_FORK, ForkServer
from robusttrain.process.rank_info import RankInfo
from robusttrain.rundir import console
from robusttrain.rundir.folder import RunFolder, experiment
from robusttrain.watch import heartbeat, stacks
from robusttrain.watch.control_dir import ControlDir, Flag
from robusttrain.watch.heartbeat import Phase
from robusttrain.watch.outcome import Ending, Outcome, StopReason
from robusttrain.watch.resources import usable_cores
from robusttrain.watch.stalls import TimeLimits

if TYPE_CHECKING:
    from robusttrain.engine.trainer import Trainer

# Free to change between starts, but not between the ranks of one.
_MUST_MATCH = ("train.micro_batch_size", "eval.", "checkpoint.every_steps", "log.every_steps")
# Libraries that are slow to import, and that start no thread and touch no device when they are.
_SAFE_TO_PRELOAD = ("torch", "torchvision", "timm", "tensorboard", "PIL", "robusttrain")
_MOST_THREADS_BESIDE_A_GPU = 4


class Rank:
    def __init__(
        self,
        command: str,
        rank_info: RankInfo,
        control: ControlDir,
        folder: RunFolder,
        guards: GuardsConfig,
    ) -> None:
        self.command = command
        self.control = control
        self.folder = folder
        self.comm = Communicator(rank_info, control, TimeLimits(guards))
        self.fork_server = ForkServer()
        self.owns_process = True  # false inside the user's script or notebook
        self.is_restart = False
        self.trainer: Trainer | None = None
        self.session: Session | None = None
        self.error: BaseException | None = None
        self._first_stop_at = 0.0
        self._settings = contextlib.ExitStack()  # of torch, for as long as the run lasts

    def run(self, store: dist.Store, make_trainer: "Callable[[], Trainer]") -> Outcome:
        rank = self.comm.rank
        self.control.register(self.control.rank_heartbeat(rank))
        if self.owns_process:
            self.control.record_crashes()
        console.copy_to(self.folder.logs / "console.log")
        with signals.on_stop_signals(self._request_stop), signals.interruptible(), self._settings:
            try:
                metrics = self._work(store, make_trainer)
                outcome = Outcome(Ending.FINISHED, metrics=metrics, exit_status=EXIT_FINISHED)
            except BaseException as error:
                # What goes wrong after an abort is only its effect.
                cause = self.comm.monitor.failure if isinstance(error, Exception) else None
                self.error = cause or error
                outcome = self._classify(self.error)
            outcome.step, outcome.rank = self._step, rank
            if outcome.is_fault:
                self.control.post_outcome(rank, outcome)
            if self.error and not isinstance(self.error, StopRequested) and not outcome.on_device:
                self._rescue()
            if outcome.ending is Ending.STOPPED:
                outcome = stopped_outcome(self.folder, self._stop_reason(), self._step)
            if not outcome.is_fault:
                self.control.post_outcome(rank, outcome)
            heartbeat.current().enter(Phase.SAVING)
            if self.session:
                self.session.close()
            self.fork_server.close()
            heartbeat.current().enter(Phase.EXITING)
        return outcome

    @property
    def _step(self) -> int:
        return self.trainer.step if self.trainer else 0

    def _work(self, store: dist.Store, make_trainer: "Callable[[], Trainer]") -> dict[str, float]:
        self.trainer = trainer = make_trainer()
        comm, beat, config = self.comm, heartbeat.current(), trainer.config
        events = self.folder.events(comm.rank)
        trainer._runtime = Runtime(
            comm.rank_info, events=events, is_repeating_start=self.is_restart
        )
        if self.owns_process and config.data.workers != 0:
            self.fork_server.fork_now()
        beat.enter(Phase.JOINING)
        require_usable_gpus(lambda text: trainer.notify(text, "warning"))
        self._choose_kernels(trainer)
        comm.connect(store)
        trainer._runtime.device = comm.device
        self._tune()
        beat.enter(Phase.PROBING)
        if comm.device.type == "cuda" and (problem := kernel_problem(comm.device.index)):
            raise TrainingFailed(f"Rank {comm.rank} cannot use its GPU. {problem}")
        consistency.probe_links(comm)
        beat.enter(Phase.BUILDING)
        consistency.require_shared_folder(comm, self.folder)
        self._require_one_config(trainer)
        self._introduce(trainer)
        self.session = Session(trainer, comm, self.folder, self.fork_server)
        self.session.on_ready = self._on_ready
        return self.session.fit() if self.command == "fit" else self.session.evaluate()

    def _choose_kernels(self, trainer: "Trainer") -> None:
        if trainer.config.train.deterministic:
            device, _ = choose_device(self.comm.rank_info)
            announce = functools.partial(trainer.notify, kind="warning")
            self._settings.enter_context(kernels.deterministic(device, announce))

    def _tune(self) -> None:
        comm = self.comm
        if "OMP_NUM_THREADS" not in os.environ and (self.owns_process or comm.world_size > 1):
            cores = max(
                min(usable_cores(), torch.get_num_threads()) // comm.rank_info.local_size, 1
            )
            on_gpu = comm.device.type == "cuda"
            torch.set_num_threads(min(cores, _MOST_THREADS_BESIDE_A_GPU) if on_gpu else cores)
        if self.owns_process and comm.device.type == "cpu":
            keep_freed_memory()

    def _require_one_config(self, trainer: "Trainer") -> None:
        facts = {
            "torch": torch.__version__.split("+")[0],
            **experiment(trainer.config, _MUST_MATCH),
        }
        facts.pop("trainer")
        if found := consistency.differences(self.comm, facts, "the comparison of the configs"):
            raise ConfigError(
                f"The ranks do not have the same config:{found}\nGive every machine the same file "
                "and the same overrides."
            )
        if self.comm.rank == 0:
            if self.command == "fit" or not self.folder.has_work():
                self.folder.adopt(trainer.config)
            elif not trainer.config.eval.weights:
                self.folder.check_same_experiment(trainer.config, only=("trainer", "options."))
        self.comm.barrier("the check of the run folder")

    def _introduce(self, trainer: "Trainer") -> None:
        comm, devices = self.comm, trainer.config.run.devices
        if comm.rank == 0 and not self.is_restart:
            console.say(
                f"robusttrain {__version__}: {type(trainer).__name__} in {self.folder.name}"
            )
        overview.show(trainer, {"devices": overview.devices(comm)})
        notices = []
        if comm.device.type == "cuda" and comm.world_size > 1 and comm.backend != "nccl":
            notices.append(
                "There are more ranks than GPUs, or no NCCL: they share over gloo, slowly."
            )
        if devices not in ("auto", comm.world_size):
            notices.append(
                f"run.devices={devices} is ignored: torchrun started {comm.world_size} ranks."
            )
        if not CAN_FORK:
            notices.append(
                "This is not Linux: stack dumps, fast restarts and cgroup limits are off."
            )
        if threading.current_thread() is not threading.main_thread():
            notices.append("This is not the main thread, so a signal cannot trigger a checkpoint.")
        for notice in notices:
            trainer.notify(notice, "fallback")
        if newer := version_notice():
            trainer.notify(newer)
        if comm.rank_info.local_rank == 0:
            for finding in host_findings(self.folder.path, comm.rank_info.local_size):
                trainer.notify(finding, "warning", every_rank=True)

    def _on_ready(self) -> None:
        assert self.trainer
        self.trainer._runtime.is_repeating_start = False
        if self.comm.rank == 0 and not self.is_restart:
            loaded = [name for name in list(sys.modules) if name.split(".")[0] in _SAFE_TO_PRELOAD]
            roots = [
                name for name in loaded if name.count(".") < 3 and not name.startswith("torch._")
            ]
            self.control.post("modules", {"names": roots})

    def _request_stop(self, reason: StopReason) -> None:
        flags, now = self.control.flags, time.monotonic()
        is_repeated = reason is StopReason.CTRL_C and 0 < self._first_stop_at < now - 1
        self._first_stop_at = self._first_stop_at or now
        flags[Flag.STOP] = max(flags[Flag.STOP], reason)
        phase = heartbeat.current().phase
        if not self.error and (phase <= Phase.RESTORING or is_repeated):
            raise KeyboardInterrupt  # there is nothing to save yet, or no patience left

    def _stop_reason(self) -> int:
        if isinstance(self.error, StopRequested):
            return self.error.reason
        return self.control.flags[Flag.STOP] or StopReason.CTRL_C

    def _classify(self, error: BaseException) -> Outcome:
        rank, phase = self.comm.rank, heartbeat.current().phase
        heartbeat.current().stop_waiting()
        if isinstance(error, OSError) and console.notice_if_closed():
            self.control.flags[Flag.STOP] = StopReason.CONSOLE_CLOSED
            return Outcome(Ending.STOPPED)
        if isinstance(error, StopRequested | KeyboardInterrupt):
            return Outcome(Ending.STOPPED)
        if isinstance(error, RestartNeeded):
            return Outcome(Ending.REMEDIED, str(error))
        if isinstance(error, Stalled):
            return Outcome(Ending.STALL, f"Rank {rank} was stuck {stacks.place_of_error(error)}.")
        if not self.comm.monitor.failure and (
            cuda := kernels.device_error(error, self.comm.device)
        ):
            return self._device_fault(error, cuda)
        if isinstance(error, PeerLost) or is_link_error(error):
            known = str(error) if isinstance(error, PeerLost) else ""
            return Outcome(
                Ending.PROBE if phase == Phase.PROBING else Ending.LINK,
                known or f"Rank {rank} lost contact with the others while {phase.words}.",
                evidence=str(error.__cause__ or error),
            )
        if isinstance(error, RobustTrainError):
            ending = Ending.REFUSED if error.exit_status == EXIT_BAD_INPUT else Ending.FAILED
            return Outcome(ending, str(error), exit_status=error.exit_status)
        if isinstance(error, WorkerError):
            kind, place, trace = error.summary.split(":")[0], error.place, error.trace
        else:
            kind, place = type(error).__name__, stacks.place_of_error(error)
            trace = "".join(traceback.format_exception(error))
        when = "During start-up" if phase <= Phase.RESTORING else f"At step {self._step}"
        message = f"{when}, rank {rank} raised {kind} {place}".rstrip() + "."
        if "more than 1 value per channel" in str(error):
            message += " BatchNorm needs two samples in a pass here: raise the (micro-)batch size."
        elif "view size is not compatible" in str(error):
            message += " With train.channels_last, use .reshape in place of .view."
        starting = phase <= Phase.RESTORING and not self.is_restart
        return Outcome(Ending.ERROR, message, place=place, traceback=trace, while_starting=starting)

    def _device_fault(self, error: BaseException, cuda: str) -> Outcome:
        message = f"At step {self._step}, a kernel failed on rank {self.comm.rank}'s GPU ({cuda})"
        place = trace = ""
        if os.environ.get("CUDA_LAUNCH_BLOCKING") == "1":
            place, trace = stacks.place_of_error(error), "".join(traceback.format_exception(error))
            message = f"{message} {place}".rstrip() + "."
        else:
            message += ". CUDA says so late; with CUDA_LAUNCH_BLOCKING=1 it names the line."
        if "assert" in cuda:
            message += " The usual cause is a label or an index that is out of range."
        return Outcome(Ending.ERROR, message, place=place, traceback=trace, on_device=True)

    def _rescue(self) -> None:
        if self.session and self.session.state:
            try:
                self.session.state.rescue()
            except (Exception, Stalled) as error:
                message = f"Rank {self.comm.rank} could not save step {self._step}: {error}"
                self.folder.events(self.comm.rank).announce(
                    "checkpoint_failed", self._step, message
                )
