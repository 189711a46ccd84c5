"""Run trials under the real supervisor, in a scratch folder, and leave nothing behind. No torch."""

import contextlib
import functools
import os
import pickle
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from robusttrain.config.loading import run_dir_of
from robusttrain.config.schema import Config
from robusttrain.errors import EXIT_INTERRUPTED, EXIT_STOPPED, TrainingFailed, TrainingStopped
from robusttrain.launch.job import Job
from robusttrain.launch.supervisor import Supervisor
from robusttrain.process import signals
from robusttrain.process.fork_server import ForkServer
from robusttrain.rundir import console
from robusttrain.rundir.events import Event
from robusttrain.rundir.files import read_lines
from robusttrain.rundir.folder import RunFolder
from robusttrain.verify.records import TrialRecord, read_record
from robusttrain.verify.trial import Trial
from robusttrain.watch.messages import name_exit
from robusttrain.watch.outcome import Ending, Outcome, StopReason
from robusttrain.watch.stalls import TimeLimits

_POLL_SECONDS = 0.1
_PRELOADED = ("torch", "torch._dynamo", "robusttrain.launch.entry", "robusttrain.verify.recorder")
_ENVIRONMENT = {
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # initialising CUDA would break every later fork
    "TORCH_CPP_LOG_LEVEL": "FATAL",
    "NVIDIA_TF32_OVERRIDE": "0",  # TF32 rounds as coarsely as 16 bits do
    "WANDB_MODE": "disabled",  # for a trainer that starts W&B outside build_writers
}


@dataclass
class TrialResult:
    trial: Trial
    outcome: Outcome
    record: TrialRecord
    events: list[Event]

    @property
    def has_finished(self) -> bool:
        return self.outcome.ending is Ending.FINISHED

    def messages(self, *kinds: str) -> list[str]:
        return list(dict.fromkeys(e["message"] for e in self.events if e["kind"] in kinds))


class Runner:
    """Trials are forks of one interpreter, or of a second, in which sets have another order."""

    def __init__(self, scratch: Path, stop: signals.StopRequest) -> None:
        self.scratch, self._stop = scratch, stop
        self._servers = [ForkServer(_PRELOADED, environment=_ENVIRONMENT) for _ in range(2)]
        self._has_preloaded = False

    @classmethod
    @contextlib.contextmanager
    def opened(cls) -> Iterator["Runner"]:
        stop = signals.StopRequest()
        with signals.on_stop_signals(stop.on_signal):
            try:
                runner = cls(Path(tempfile.mkdtemp(prefix="robusttrain-verify-")), stop)
            except OSError as error:
                problem = f"There is no scratch folder ({error}). Set TMPDIR to a writable one."
                raise TrainingFailed(problem) from None
            try:
                yield runner
            finally:
                for server in runner._servers:
                    _end_descendants(server.pid)
                    server.close()
                shutil.rmtree(runner.scratch, ignore_errors=True)

    @property
    def run_dir(self) -> Path:
        """The same for all trials, since a trainer may keep it in an attribute."""
        return self.scratch / "trial" / "run"

    def count_gpus(self, config: Config) -> int:
        for server in self._servers:  # both start now, so that their imports run side by side
            server.remove_if_orphaned(self.scratch)
        deadline = time.monotonic() + TimeLimits(config.guards).long_limit("startup_timeout")
        with contextlib.closing(self._servers[0].start(_count_gpus)) as child:
            while not child.channel.poll(_POLL_SECONDS) and time.monotonic() < deadline:
                self._obey_stop()
            with contextlib.suppress(EOFError, OSError):
                if child.channel.poll():
                    return int(child.channel.recv())
        raise TrainingFailed("torch could not list the GPUs. Run `robusttrain doctor`.")

    def run(self, trial: Trial, show: Callable[[int, list[Event]], None]) -> TrialResult:
        """`show` is called often, with the number of steps that have begun and the events."""
        trial.records.mkdir(parents=True)
        folder, outcome = RunFolder(self.run_dir), self._start(trial, show)
        if trial.resumes_alone and trial.kill_mark.exists():
            outcome = self._start(trial, show)
        record = read_record(trial.records, list(read_lines(folder.metrics)))
        result = TrialResult(trial, outcome, record, _events_in(folder))
        shutil.rmtree(trial.records.parent, ignore_errors=True)
        if not self._has_preloaded and (modules := record.facts.get("modules")):
            self._has_preloaded = True
            for server in self._servers:
                server.preload(modules)
        return result

    def _start(self, trial: Trial, show: Callable[[int, list[Event]], None]) -> Outcome:
        folder, server = RunFolder(self.run_dir), self._servers[trial.is_fresh]
        with contextlib.closing(server.start(_supervise)) as child:
            with contextlib.suppress(OSError):
                child.channel.send(trial)
            while not child.channel.poll(_POLL_SECONDS) and child.poll() is None:
                self._obey_stop()
                show(len(list(trial.records.glob("*.step"))), _events_in(folder))
            try:
                outcome = child.channel.recv() if child.channel.poll() else None
            except (EOFError, OSError):
                outcome = None
            if outcome is None:
                self._obey_stop()
                log = (self.scratch / "trial" / "output.txt").read_text(errors="replace")
                what = f"The supervisor {name_exit(child.poll(timeout=1))}."
                outcome = Outcome(Ending.CRASH, what, traceback=log[-2000:])
            _end_descendants(server.pid)
        self._obey_stop()
        return outcome

    def _obey_stop(self) -> None:
        if reason := self._stop.reason or signals.console_stop_reason():
            status = EXIT_INTERRUPTED if reason is StopReason.CTRL_C else EXIT_STOPPED
            raise TrainingStopped("Stopped before the checks were done. Nothing is kept.", status)


def _events_in(folder: RunFolder) -> list[Event]:
    return [event for event in read_lines(folder.events().path) if "message" in event]


def _end_descendants(pid: int) -> None:
    """At once: there is nothing to save. They are stopped first, so that none can start another."""
    found: set[psutil.Process] = set()
    while new := _descendants(pid) - found:
        found |= new
        for process in new:
            with contextlib.suppress(psutil.Error):
                process.suspend()
    for process in found:
        with contextlib.suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + 5
    for process in found:
        with contextlib.suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)


def _descendants(pid: int) -> set[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        return set(psutil.Process(pid).children(recursive=True)) if pid else set()
    return set()


def _count_gpus(channel: Connection) -> None:
    import torch

    channel.send(torch.cuda.device_count() if torch.cuda.is_available() else 0)


def _make_trainer(trial: Trial, config: Config) -> Any:
    from robusttrain.verify.recorder import recorded_trainer  # here, since it imports torch

    return recorded_trainer(trial, config)


def _supervise(channel: Connection) -> None:
    """In a process of its own, whose output and temporary files go to the scratch folder."""
    trial: Trial = channel.recv()
    home = trial.records.parent
    with (home / "output.txt").open("ab") as output, open(os.devnull, "rb") as nothing:
        for descriptor, file in enumerate((nothing, output, output)):
            os.dup2(file.fileno(), descriptor)
    os.environ["TMPDIR"] = tempfile.tempdir = str(trial.scratch)
    config = trial.shortened()
    job = Job("fit", config, pickle.dumps(functools.partial(_make_trainer, trial)))
    folder = RunFolder(run_dir_of(config))
    folder.claim()
    supervisor = Supervisor(job, folder)
    supervisor.fork_server.fork_now()
    outcome = supervisor.run()
    console.flush()
    channel.send(outcome)
    channel.poll(None)  # stay, so that whatever the trial has left is still found below us
