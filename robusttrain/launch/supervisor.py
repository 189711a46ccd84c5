"""Start the ranks of one machine, watch them, and restart them after a fault. No torch."""

import contextlib
import os
from multiprocessing.connection import Connection, wait

from robusttrain.config.loading import run_dir_of
from robusttrain.config.schema import DEFAULT_BATCH_SIZE, Config
from robusttrain.doctor.nccl import BLOCKING_LAUNCHES, FALLBACKS, as_shell, likely_cause
from robusttrain.errors import TrainingFailed
from robusttrain.launch.job import Assignment, Job
from robusttrain.launch.restart_policy import Decision, RestartPolicy, saved_words, stopped_outcome
from robusttrain.process import signals
from robusttrain.process.fork_server import Child, ForkServer
from robusttrain.process.launchers import unused_nodes_notice
from robusttrain.process.rank_info import RankInfo
from robusttrain.report.closing import close_run
from robusttrain.report.trackers.owner import Trackers
from robusttrain.rundir import console
from robusttrain.rundir.folder import RunFolder
from robusttrain.watch.control_dir import ControlDir, Flag
from robusttrain.watch.heartbeat import Phase
from robusttrain.watch.outcome import Ending, Outcome, StopReason
from robusttrain.watch.stalls import TimeLimits
from robusttrain.watch.waits import Waits
from robusttrain.watch.watcher import POLL_SECONDS, Watched, Watcher

_SERVER_ENVIRONMENT = {
    # Look for GPUs through NVML. Initialising CUDA would break every later fork.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    # NCCL's watchdog would log pages of C++ frames for each fault, which we explain ourselves.
    "TORCH_CPP_LOG_LEVEL": os.environ.get("TORCH_CPP_LOG_LEVEL", "FATAL"),
}


def count_ranks(config: Config, gpus: int) -> int:
    if config.run.devices != "auto":
        return config.run.devices
    if config.train.batch_size_per_device:
        return max(gpus, 1)
    return max(min(gpus, config.train.batch_size or DEFAULT_BATCH_SIZE), 1)


def supervise(job: Job) -> Outcome:
    folder = RunFolder(run_dir_of(job.config))
    trackers = Trackers(job.config, job.command)
    folder.claim()
    console.copy_to(folder.logs / "console.log")
    if notice := unused_nodes_notice():
        folder.events().announce("warning", 0, notice)
    try:
        trackers.start(folder)
        outcome = Supervisor(job, folder).run()
        trackers.end(outcome.ending)
        if job.command == "fit":
            close_run(folder, outcome, job.config.log.report)
        return outcome
    finally:
        trackers.wait()
        console.copy_to(None)
        folder.release()


def _run_rank(channel: Connection) -> None:
    from robusttrain.launch.entry import supervised_rank  # here, since it imports torch

    supervised_rank(channel)


def _count_gpus(channel: Connection) -> None:
    import torch

    channel.send(torch.cuda.device_count() if torch.cuda.is_available() else 0)


class Supervisor:
    def __init__(self, job: Job, folder: RunFolder) -> None:
        self.job, self.config, self.folder = job, job.config, folder
        lock = folder.lock_descriptor
        self.fork_server = ForkServer(
            preload=["torch", "torch._dynamo", f"{__package__}.entry"],
            grace=Waits.orphan,
            keep_open=[] if lock is None else [lock],
            environment=_SERVER_ENVIRONMENT,
        )
        self.limits = TimeLimits(self.config.guards)
        self.stop = signals.StopRequest()
        self.environment: dict[str, str] = {}
        self.is_trying_fallback = False

    def run(self) -> Outcome:
        try:
            with signals.on_stop_signals(self.stop.on_signal):
                gpus = self._probe_gpus()
                return self._stopped(0) if gpus is None else self._attempts(gpus)
        except TrainingFailed as error:
            return Outcome(Ending.FAILED, str(error))
        finally:
            self.fork_server.close()

    def _probe_gpus(self) -> int | None:
        """The number of GPUs, from a process that can be killed if the driver hangs."""
        limit, waited, told = self.limits.long_limit("startup_timeout"), 0.0, False
        with contextlib.closing(self.fork_server.start(_count_gpus)) as child:
            while not child.channel.poll(POLL_SECONDS):
                waited += POLL_SECONDS
                if self.stop.reason:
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

    def _attempts(self, gpus: int) -> Outcome:
        world_size = count_ranks(self.config, gpus)
        if self.config.run.devices == "auto" and world_size < gpus:
            message = f"Using {world_size} of {gpus} GPUs, since the batch has only {world_size}"
            self.folder.events().announce("fallback", 0, f"{message} samples.")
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
                saved = max(self.folder.saved_steps(), default=0)
                if fault.while_starting:  # so that a start from a later checkpoint is not a repeat
                    fault.step = saved
                decision = Decision(False) if self.stop.reason else restarts.decide(fault, saved)
                if fault.ending is Ending.REFUSED:
                    return fault
                action = self._action(decision)
                watcher.write_diagnosis(fault, action)
            if not decision.restart:
                return self._give_up(fault, action)
            self._announce_restart(fault, action)
            self.limits.stalled_step = fault.step if fault.ending is Ending.STALL else None
            if decision.environment:
                self.environment, self.is_trying_fallback = decision.environment, True

    def _is_relaunch(self, watcher: Watcher) -> bool:
        return not self.stop.reason and watcher.control.flags[Flag.STOP] == StopReason.RELAUNCH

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
        watcher = Watcher(
            Watched(control, self.folder.given_name, str(control.path), ranks), self.limits
        )
        children = {rank: self.fork_server.start(_run_rank) for rank in ranks}
        try:
            for rank, child in children.items():
                rank_info = RankInfo(rank, world_size, rank, world_size)
                with contextlib.suppress(OSError):  # it is dead: the watcher reports that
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
            if flags[Flag.STOP] > StopReason.RELAUNCH:
                self.stop.add(flags[Flag.STOP])
            if len(gone) == len(children):
                return
            if all(rank in gone or watcher.has_killed_long_ago(rank) for rank in children):
                self.fork_server.close()  # it does not answer; the next attempt starts another
            self.stop.add(self.stop.reason or signals.console_stop_reason())
            if traced_step is not None and watcher.views[0].step > traced_step:
                flags[Flag.STOP] = max(flags[Flag.STOP], StopReason.RELAUNCH)
            if self.stop.reason:
                flags[Flag.STOP] = self.stop.reason
                has_nothing_to_save = all(view.phase < Phase.RESTORING for view in watcher.views)
                if self.stop.is_forced or has_nothing_to_save:
                    return
            if self.is_trying_fallback and watcher.views[0].phase > Phase.PROBING:
                self.is_trying_fallback = False
                message = (
                    f"The ranks work with {as_shell(self.environment)}. Export that to skip the "
                    f"failed try. {likely_cause(self.environment)}"
                )
                self.folder.events().announce("fallback", 0, message)
            if not preloaded and (loaded := watcher.control.fetch("modules")):
                preloaded = True
                self.fork_server.preload(loaded["names"])  # so that a restart imports nothing
            wait([c.sentinel for rank, c in children.items() if rank not in gone], POLL_SECONDS)

    def _action(self, decision: Decision) -> str:
        if self.folder.is_dry_run:
            return f"{decision.reason[:1].upper()}{decision.reason[1:]}." * bool(decision.reason)
        saved = saved_words(self.folder)
        if decision.restart:
            return f"{saved}; {decision.reason}."
        return f"{decision.reason}. {saved}." if decision.reason else f"{saved}."

    def _announce_restart(self, fault: Outcome, action: str) -> None:
        details = {"cause": fault.ending, "rank": fault.rank}
        message = f"{fault.message}\n{action}{self.folder.diagnosis_pointer()}"
        self.folder.events().announce("restart", fault.step, message, **details)

    def _give_up(self, fault: Outcome, action: str) -> Outcome:
        # An exception may be an effect of the signal, if that also ended the user's subprocess.
        is_users = fault.ending is Ending.ERROR and fault.stop_reason <= StopReason.RELAUNCH
        if self.stop.reason and not is_users and fault.ending is not Ending.FAILED:
            self.folder.events().announce("warning", fault.step, fault.message, rank=fault.rank)
            return self._stopped(fault.step)
        fault.message += f"\n{action}{self.folder.diagnosis_pointer()}".rstrip()
        return fault

    def _stopped(self, step: int) -> Outcome:
        return stopped_outcome(self.folder, self.stop.reason or StopReason.SIGNAL, step)
