"""The class that users subclass: the engine's base class, and the two ways to launch it."""

import torch

from robusttrain.engine.base_trainer import BaseTrainer, attach
from robusttrain.engine.runtime import Progress, Runtime
from robusttrain.errors import ConfigError, SeparateRuns, TrainingFailed, TrainingStopped
from robusttrain.launch import entry
from robusttrain.launch.job import job_for, refuse_launch_during_import
from robusttrain.launch.supervisor import count_ranks, supervise
from robusttrain.rundir import console
from robusttrain.watch.outcome import Ending


class Trainer(BaseTrainer):
    """Write `build_model`, `build_dataset` and `compute_losses`; call `fit()`.

    Every method runs on every rank unless it says otherwise, and none needs a collective.
    """

    def fit(self) -> dict[str, float]:
        """Train, or resume, and return the final metrics.

        Raises `ConfigError`, `DataError`, `TrainingStopped` or `TrainingFailed`; an exception from
        this process's own rank is raised as it is.
        """
        return _launch(self, "fit")

    def evaluate(self) -> dict[str, float]:
        """Score `eval.weights`, or else the run's weights, or else the model as it is built."""
        return _launch(self, "eval")


def _launch(trainer: Trainer, command: str) -> dict[str, float]:
    """Run in this process if it is one rank. Otherwise, start the ranks and supervise them."""
    refuse_launch_during_import()
    config = trainer.config
    if entry.external_rank_info() or count_ranks(config, torch.cuda.device_count()) == 1:
        try:
            outcome, error = entry.run_here(command, config, lambda: trainer, owns_process=False)
        except SeparateRuns:
            return _launch(trainer, command)
        if error and outcome.ending in (Ending.ERROR, Ending.REFUSED):
            raise error
    else:
        outcome = supervise(job_for(type(trainer), config, command))
        attach(trainer, Runtime(progress=Progress(outcome.step)))
    console.flush()
    if outcome.ending is Ending.FINISHED:
        return outcome.metrics
    if outcome.ending is Ending.STOPPED:
        raise TrainingStopped(outcome.message, outcome.exit_status)
    raise (ConfigError if outcome.ending is Ending.REFUSED else TrainingFailed)(outcome.text)
