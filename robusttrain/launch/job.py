"""Decide where the ranks run, and turn their outcome into metrics or an exception. No torch."""

import copy
import inspect
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from robusttrain.config.loading import plain, run_dir_of
from robusttrain.config.schema import DEFAULT_BATCH_SIZE, Config
from robusttrain.errors import ConfigError, TrainingFailed, TrainingStopped
from robusttrain.launch.supervisor import Supervisor
from robusttrain.report.closing import close_run
from robusttrain.rundir import console
from robusttrain.rundir.folder import RunFolder
from robusttrain.watch.outcome import Ending, Outcome

if TYPE_CHECKING:
    from robusttrain.engine.trainer import Trainer

INSIDE_A_RANK = "ROBUSTTRAIN_LOADING_SCRIPT"
_RANK_ENTRY = "robusttrain.launch.entry:supervised_rank"


@dataclass
class Job:
    """All that a new process needs to rebuild a trainer."""

    command: str
    config: Config
    pickled_class: bytes | None = None  # for a class that no import can reach
    script: dict[str, Any] = field(default_factory=dict)  # for one defined in the running script


def name_of(trainer_class: type) -> str:
    module = trainer_class.__module__
    if module in ("__main__", "__mp_main__"):
        module = Path(getattr(sys.modules[module], "__file__", None) or "__main__").stem
    return f"{module}:{trainer_class.__qualname__}"


def launch(trainer: "Trainer", command: str) -> dict[str, float]:
    """`fit()` and `evaluate()`: here if this process is one rank, else in ranks that it starts."""
    import torch

    from robusttrain.launch import entry

    if os.environ.get(INSIDE_A_RANK):
        raise ConfigError(
            "Each rank imports your script, which then calls fit() or evaluate() again. Put that "
            'call under `if __name__ == "__main__":`.'
        )
    config = trainer.config
    if not entry.external_rank_info() and count_ranks(config, torch.cuda.device_count()) > 1:
        outcome = supervise(_job_for(trainer, command))
        trainer._runtime.progress.step = outcome.step
        return result_of(outcome)
    outcome, error = entry.run_here(command, config, lambda: trainer, owns_process=False)
    if error and outcome.ending in (Ending.ERROR, Ending.REFUSED):
        raise error
    return result_of(outcome)


def count_ranks(config: Config, gpus: int) -> int:
    if config.run.devices != "auto":
        return config.run.devices
    batch = (
        None
        if config.train.batch_size_per_device
        else config.train.batch_size or DEFAULT_BATCH_SIZE
    )
    return max(min(gpus, batch or gpus), 1)


def supervise(job: Job) -> Outcome:
    config = job.config
    folder = RunFolder(run_dir_of(config))
    folder.claim()
    console.copy_to(folder.logs / "console.log")

    def announce_count(gpus: int) -> int:
        ranks = count_ranks(config, gpus)
        if config.run.devices == "auto" and ranks < gpus:
            message = f"Using {ranks} of {gpus} GPUs, since the batch has only {ranks} samples."
            folder.events().announce("fallback", 0, message)
        return ranks

    try:
        try:
            outcome = Supervisor(config, folder, _RANK_ENTRY, job).run(announce_count)
        except TrainingFailed as error:
            outcome = Outcome(Ending.FAILED, str(error))
        if job.command == "fit":
            close_run(folder, outcome, config.log.report)
        return outcome
    finally:
        console.copy_to(None)
        folder.release()


def result_of(outcome: Outcome) -> dict[str, float]:
    console.flush()
    if outcome.ending is Ending.FINISHED:
        return outcome.metrics
    if outcome.ending is Ending.STOPPED:
        raise TrainingStopped(outcome.message, outcome.exit_status)
    raise (ConfigError if outcome.ending is Ending.REFUSED else TrainingFailed)(outcome.text)


def _job_for(trainer: "Trainer", command: str) -> Job:
    import cloudpickle

    trainer_class, config = type(trainer), copy.copy(trainer.config)
    config.options = plain(config.options)
    try:
        inspect.signature(trainer_class).bind(config)
    except TypeError:
        raise ConfigError(
            f"Each rank rebuilds the trainer as {trainer_class.__name__}(config), so __init__ can "
            "take nothing else. Move its other arguments into Options."
        ) from None
    main = sys.modules["__main__"]
    file, spec = getattr(main, "__file__", ""), getattr(main, "__spec__", None)
    is_top_level = "<" not in trainer_class.__qualname__
    if trainer_class.__module__ == "__main__" and is_top_level and os.path.isfile(file or ""):
        by_name = spec and not spec.name.endswith("__main__")
        origin = (
            {"init_main_from_name": spec.name}
            if spec and by_name
            else {"init_main_from_path": os.path.abspath(file)}
        )
        script = {**origin, "sys_argv": sys.argv, "class": trainer_class.__qualname__}
        return Job(command, config, script=script)
    try:
        return Job(command, config, cloudpickle.dumps(trainer_class))
    except Exception as error:
        raise ConfigError(
            f"{trainer_class.__name__} cannot be sent to other processes ({error}). Define it in "
            "a .py file and import it, or set run.devices=1."
        ) from None
