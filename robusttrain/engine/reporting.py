"""Where rank 0 sends rows, progress and weights."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from robusttrain.checkpoint.weights import write_weights
from robusttrain.config.loading import storable
from robusttrain.errors import ConfigError
from robusttrain.report.metrics import MetricsLog, Row
from robusttrain.report.progress import ProgressDisplay
from robusttrain.report.writers import QueuedWriter, TensorBoardWriter
from robusttrain.rundir.events import EventLog
from robusttrain.rundir.folder import RunFolder

if TYPE_CHECKING:
    from robusttrain.engine.trainer import Trainer


class Reporter:
    """Every rank has one; all but rank 0's do nothing."""

    def __init__(self, trainer: "Trainer", folder: RunFolder, events: EventLog) -> None:
        self.trainer = trainer
        self.folder = folder
        self.events = events
        self.is_active = trainer.rank == 0
        self.metrics = MetricsLog(folder.metrics, events)
        self.writers: list[QueuedWriter] = []
        self.display: ProgressDisplay | None = None

    def open(self, for_training: bool) -> None:
        trainer, runtime = self.trainer, self.trainer._runtime
        if not self.is_active:
            return
        if trainer.config.log.tensorboard:
            resumed = trainer.step if for_training and runtime.resuming else None
            control = TensorBoardWriter(self.folder.tensorboard, resumed)
            runtime.tensorboard = QueuedWriter("TensorBoard", control, self.events)
            self.writers.append(runtime.tensorboard)
        for writer in trainer.build_writers():
            name = getattr(writer, "__name__", type(writer).__name__)
            if not callable(writer):
                raise ConfigError(
                    f"build_writers gave a {name}, which cannot be called with a row."
                )
            self.writers.append(QueuedWriter(f"The writer {name}", writer, self.events))
        if for_training:
            self._facts()  # better refused now than when the first weights are written
            self.metrics.resume(runtime.progress.row)
            self.display = ProgressDisplay(trainer.step, trainer.total_steps)

    def write(self, row: Row) -> None:
        if self.is_active:
            self.metrics.write(row)
            for writer in self.writers:
                writer.put(row)

    def show_progress(self) -> None:
        if self.display:
            progress = self.trainer._runtime.progress
            self.display.advance(progress.step, progress.epoch, progress.row)

    def write_weights(self, path: Path, metrics: dict[str, float]) -> None:
        if self.is_active:
            state = self.trainer._runtime.model.state_dict()  # type: ignore[union-attr]
            write_weights(path, state, **self._facts(), step=self.trainer.step, metrics=metrics)

    def close(self) -> None:
        if self.display:
            self.display.close()
            self.display = None
        while self.writers:
            self.writers.pop().close(self.trainer.step)
        self.trainer._runtime.tensorboard = None

    def _facts(self) -> dict[str, Any]:
        config, description = self.trainer.config, self.trainer.describe()
        try:
            description = json.loads(json.dumps(dict(description)))
        except (TypeError, ValueError) as error:
            raise ConfigError(
                f"describe() must return a mapping that JSON holds: {error}"
            ) from None
        options = storable(config)["options"]
        return {"trainer": config.trainer, "options": options, "description": description}
