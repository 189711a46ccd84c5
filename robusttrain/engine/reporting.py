"""Where rank 0 sends rows, progress and weights."""

from dataclasses import dataclass
from pathlib import Path

from torch import nn

from robusttrain.checkpoint.weights import write_weights
from robusttrain.engine.base_trainer import BaseTrainer
from robusttrain.engine.loading import model_facts
from robusttrain.engine.runtime import Progress
from robusttrain.errors import ConfigError, TrainingFailed
from robusttrain.report.metrics import MetricsLog
from robusttrain.report.progress import ProgressDisplay, format_metrics
from robusttrain.report.trackers.history import mark_ready
from robusttrain.report.writers import QueuedWriter, TensorBoardWriter
from robusttrain.rundir import console, rescue
from robusttrain.rundir.events import EventLog
from robusttrain.rundir.files import append_line
from robusttrain.rundir.folder import RunFolder


@dataclass
class Reporter:
    """Every rank has one, but only rank 0's does anything."""

    trainer: BaseTrainer
    progress: Progress
    folder: RunFolder
    events: EventLog

    def __post_init__(self) -> None:
        self.is_active = self.trainer.rank == 0
        self.metrics = MetricsLog(self.folder.metrics, self.events)
        self.guard = rescue.FolderGuard(self.folder)
        self.writers: list[QueuedWriter] = []
        self.display: ProgressDisplay | None = None

    def open_tensorboard(self, for_training: bool) -> QueuedWriter | None:
        if not (self.is_active and self.trainer.config.log.tensorboard):
            return None
        resumed = self.progress.step if for_training and self.trainer.resuming else None
        writer = TensorBoardWriter(self.folder.tensorboard, resumed)
        self.writers.append(QueuedWriter("TensorBoard", writer, self.events))
        return self.writers[-1]

    def open(self, for_training: bool) -> None:
        trainer = self.trainer
        if not self.is_active:
            return
        for writer in trainer.build_writers():
            name = getattr(writer, "__name__", type(writer).__name__)
            if not callable(writer):
                raise ConfigError(
                    f"build_writers gave a {name}, which cannot be called with a row."
                )
            self.writers.append(QueuedWriter(f"The writer {name}", writer, self.events))
        if for_training:
            self.metrics.resume(self.progress.row)
            self.display = ProgressDisplay(trainer.step, trainer.total_steps)
        if trainer.config.log.mlflow or trainer.config.log.wandb:
            mark_ready(self.folder)

    def write_row(self) -> None:
        if self.is_active:
            self.metrics.write(self.progress.row)
            for writer in self.writers:
                writer.put(self.progress.row)

    def write_scores(self, metrics: dict[str, float]) -> None:
        """The result of `robusttrain eval`."""
        if self.is_active:
            row = {"step": self.progress.step, "eval": True, **metrics}
            try:
                append_line(self.folder.metrics, row)
            except OSError as error:
                console.warn(f"The scores were not added to metrics.jsonl ({error}).")
            for writer in self.writers:
                writer.put(row)
            console.say("\n".join(format_metrics({name: v}) for name, v in metrics.items()))

    def show_progress(self) -> None:
        if self.display:
            self.display.advance(self.progress.step, self.progress.epoch, self.progress.row)
            if self.progress.step != self.trainer.total_steps:  # then it is better to finish
                self.guard.check()

    def write_weights(self, path: Path, model: nn.Module, metrics: dict[str, float]) -> None:
        if self.is_active:
            step = self.progress.step
            rescue.relocate(self.folder)
            facts = model_facts(self.trainer)
            write_weights(path, model.state_dict(), **facts, step=step, metrics=metrics)

    def write_best_weights(self, model: nn.Module, metrics: dict[str, float]) -> None:
        try:
            self.write_weights(self.folder.best_weights, model, metrics)
        except TrainingFailed as error:
            self.events.announce("checkpoint_failed", self.progress.step, str(error))

    def close(self) -> None:
        if self.display:
            self.display.close()
            self.display = None
        while self.writers:
            self.writers.pop().close(self.trainer.step)
