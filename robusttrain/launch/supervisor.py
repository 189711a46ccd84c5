"""Start the ranks of one machine, watch them, and restart them after a fault. No torch."""

import contextlib
import os
import pkgutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

from robusttrain.config.schema import Config
from robusttrain.doctor.nccl import FALLBACKS, as_shell, likely_cause
from robusttrain.errors import TrainingFailed
from robusttrain.launch.restart_policy import (
    BLOCKING_LAUNCHES,
    Decision,
    RestartPolicy,
    saved_words,
    stopped_outcome,
)
from robusttrain.process import signals
from robusttrain.process.fork_server import Child, ForkServer
from robusttrain.process.rank_info import RankInfo
from robusttrain.rundir import console
from robusttrain.rundir.folder import RunFolder
from robusttrain.watch.control_dir import ControlDir, Flag
from robusttrain.watch.heartbeat import Phase
from robusttrain.watch.outcome import Ending, Outcome, StopReason
from robusttrain.watch.stalls import TimeLimits
from robusttrain.watch.waits import Waits
from robusttrain.watch.watcher import POLL_SECONDS, Watcher

_SERVER_ENVIRONMENT = {
    # Asks the driver's management library, so that looking for GPUs does not spoil later forks.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    # NCCL's watchdog would log pages of C++ frames for each fault that we go on to explain.
    "TORCH_CPP_LOG_LEVEL": os.environ.get("TORCH_CPP_LOG_LEVEL", "FATAL"),
}


@dataclass(frozen=True)
class Assignment:
    """What a rank is told when it starts."""

    job: Any
    rank_info: RankInfo
    control: ControlDir
    environment: dict[str, str]
    is_restart: bool


class _Entry:
    """Calls a function by name, so that this process never imports it, nor torch."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, channel: Connection) -> None:
        pkgutil.resolve_name(self.name)(channel)


def _count_gpus(channel: Connection) -> None:
    import torch

    channel.send(torch.cuda.device_count() if torch.cuda.is_available() else 0)


class Supervisor:
    def __init__(self, config: Config, folder: RunFolder, entry: str, job: Any) -> None:
        self.config = config
        self.folder = folder
        self.entry = entry
        self.job = job
        lock = folder.lock_descriptor
        self.fork_server = ForkServer(
            preload=["torch", "torch._dynamo", entry.partition(":")[0]],
            grace=Waits.orphan,
            keep_open=[] if lock is None else [lock],
            environment=_SERVER_ENVIRONMENT,
        )
        self.limits = TimeLimits(config.guards)
        self.stop = StopReason.NONE
        self.first_stop_at = 0.0
        self.impatient = False
        self.environment: dict[str, str] = {}
        self.unproven_fallback = False

    def run(self, count_ranks: Callable[[int], int]) -> Outcome:
        """Run the job to its end. `count_ranks` turns the number of GPUs into a world size."""
        try:
            with signals.on_stop_signals(self._request_stop):
                gpus = self._census()
                return self._stopped(0) if gpus is None else self._attempts(count_ranks(gpus), gpus)
        finally:
            self.fork_server.close()

    def _census(self) -> int | None:
        """The number of GPUs, from a process that can be killed if the driver hangs."""
        limit, waited, told = self.limits.long_limit("startup_timeout"), 0.0, False
        with contextlib.closing(self.fork_server.start(_count_gpus)) as child:
            while not child.channel.poll(POLL_SECONDS):
                waited += POLL_SECONDS
                if self.stop:
                    return None
                if waited >= min(Waits.explain, limit) and not told:
                    told = True
                    console.warn(
                        f"Importing torch and listing the GPUs has taken {waited:.0f} s. "
                        "Check that `nvidia-smi` answers, and run `robusttrain doctor`."
                    )
                if waited >= limit:
                    raise TrainingFailed("Start-up ran out of time (guards.startup_timeout).")
            with contextlib.suppress(EOFError, OSError):
                return int(child.channel.recv())
        raise TrainingFailed("torch could not be started. Run `robusttrain doctor`.")

    def _attempts(self, world_size: int, gpus: int) -> Outcome:
        over_nccl = 1 < world_size <= gpus
        restarts = RestartPolicy(self.config.run.max_restarts, list(FALLBACKS) * over_nccl)
        while True:
            watcher = self._attempt(world_size, len(restarts.seen), restarts.traced_step)
            with contextlib.closing(watcher):
                first, fault = watcher.outcomes.get(0), watcher.fault
                if first and first.ending is Ending.STOPPED and self._is_relaunch(watcher):
                    self._end_tracing(restarts, first.step)
                    continue
                if first and not first.is_fault:
                    return first
                if fault is None:
                    return self._stopped(0)
                if fault.while_starting:  # a start from a later checkpoint is no repeat
                    fault.step = max(self.folder.saved_steps(), default=0)
                decision = Decision(False) if self.stop else restarts.decide(fault)
                if fault.ending is Ending.REFUSED:
                    return fault
                action = self._action(decision)
                watcher.write_diagnosis(fault, action)
            if not decision.restart:
                return self._give_up(fault, action)
            self._announce_restart(fault, action)
            self.limits.stalled_step = fault.step if fault.ending is Ending.STALL else None
            if decision.environment:
                self.environment, self.unproven_fallback = decision.environment, True

    def _is_relaunch(self, watcher: Watcher) -> bool:
        return not self.stop and watcher.control.flags[Flag.STOP] == StopReason.RELAUNCH

    def _end_tracing(self, restarts: RestartPolicy, step: int) -> None:
        message = (
            f"The kernel did not fail again at step {restarts.traced_step}. Going on without "
            f"{as_shell(BLOCKING_LAUNCHES)}. If it comes back, look for Xid errors in dmesg."
        )
        self.folder.events().announce("warning", step, message)
        restarts.traced_step = None

    def _attempt(self, world_size: int, number: int, traced_step: int | None) -> Watcher:
        control = ControlDir.create()
        environment = self.environment | ({} if traced_step is None else BLOCKING_LAUNCHES)
        self.fork_server.remove_if_orphaned(control.path)
        ranks = list(range(world_size))
        watcher = Watcher(control, self.folder, control.path.as_posix(), ranks, self.limits)
        children = {rank: self.fork_server.start(_Entry(self.entry)) for rank in ranks}
        try:
            for rank, child in children.items():
                rank_info = RankInfo(rank, world_size, rank, world_size)
                with contextlib.suppress(OSError):  # already dead, which the watcher will say
                    child.channel.send(
                        Assignment(self.job, rank_info, control, environment, number > 0)
                    )
            self._watch(watcher, children, traced_step)
        finally:
            for child in children.values():
                child.close()
            control.remove()
        return watcher

    def _watch(self, watcher: Watcher, children: dict[int, Child], traced_step: int | None) -> None:
        flags, preloaded = watcher.control.flags, False
        while True:
            statuses = {rank: child.poll() for rank, child in children.items()}
            gone = {rank: status for rank, status in statuses.items() if status is not None}
            for view in watcher.views:
                view.pid = children[view.rank].pid
            watcher.poll(gone)
            if len(gone) == len(children):
                return
            if console.is_closed() and not signals.outlives_the_terminal():
                self.stop = self.stop or StopReason.CONSOLE_CLOSED
            if flags[Flag.STOP] > StopReason.RELAUNCH:
                self.stop = StopReason(max(self.stop, flags[Flag.STOP]))
            elif traced_step is not None and watcher.views[0].step > traced_step:
                flags[Flag.STOP] = StopReason.RELAUNCH
            if self.stop:
                flags[Flag.STOP] = self.stop
                if self.impatient or all(view.phase < Phase.RESTORING for view in watcher.views):
                    return
            if self.unproven_fallback and watcher.views[0].phase > Phase.PROBING:
                self.unproven_fallback = False
                message = (
                    f"The ranks work with {as_shell(self.environment)}. Export that to skip the "
                    f"failed try. {likely_cause(self.environment)}"
                )
                self.folder.events().announce("fallback", 0, message)
            if not preloaded and (loaded := watcher.control.fetch("modules")):
                preloaded = True
                self.fork_server.preload(loaded["names"])  # so that a restart imports nothing
            wait([c.sentinel for rank, c in children.items() if rank not in gone], POLL_SECONDS)

    def _request_stop(self, reason: StopReason) -> None:
        if not self.stop:
            self.first_stop_at = time.monotonic()
        elif reason is StopReason.CTRL_C and time.monotonic() - self.first_stop_at > 1:
            self.impatient = True
        self.stop = max(self.stop, reason)

    def _action(self, decision: Decision) -> str:
        saved = saved_words(self.folder)
        if decision.restart:
            return f"{saved}; {decision.reason}."
        return f"{decision.reason}. {saved}." if decision.reason else f"{saved}."

    def _announce_restart(self, fault: Outcome, action: str) -> None:
        pointer = f"Details: {self.folder.shown(self.folder.diagnosis)}"
        details = {"cause": fault.ending, "rank": fault.rank}
        message = f"{fault.message}\n{action} {pointer}"
        self.folder.events().announce("restart", fault.step, message, **details)

    def _give_up(self, fault: Outcome, action: str) -> Outcome:
        if self.stop and fault.ending not in (Ending.ERROR, Ending.FAILED):
            self.folder.events().announce("warning", fault.step, fault.message, rank=fault.rank)
            return self._stopped(fault.step)
        fault.message += f"\n{action} Details: {self.folder.shown(self.folder.diagnosis)}"
        return fault

    def _stopped(self, step: int) -> Outcome:
        return stopped_outcome(self.folder, self.stop or StopReason.SIGNAL, step)
