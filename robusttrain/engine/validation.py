"""Evaluation during training: when it is due, the best weights, and early stopping."""

import math
import re
from dataclasses import dataclass

from torch.optim.lr_scheduler import ReduceLROnPlateau

from robusttrain.config.schema import EvalConfig
from robusttrain.distributed.communicator import Communicator
from robusttrain.engine.base_trainer import BaseTrainer
from robusttrain.engine.evaluation import Evaluator
from robusttrain.engine.hooks import Hooks
from robusttrain.engine.post_step import FinishedStep, is_multiple
from robusttrain.engine.reporting import Reporter
from robusttrain.engine.runtime import Progress
from robusttrain.engine.state import Components, TrainingState
from robusttrain.errors import ConfigError
from robusttrain.report.progress import format_metrics
from robusttrain.rundir import console
from robusttrain.watch import heartbeat
from robusttrain.watch.heartbeat import Phase

_DEFAULT_EVALUATIONS = 10
# Whole words only: `terrain` and `cherry` are classes, not errors.
_LOWER_IS_BETTER = re.compile(
    r"((log|val)?loss(es)?|err(or)?s?|r?mse|mae|mape|nll|b?ce|l[12]|[cw]er|fid|epe|ppl)\d*"
    r"|perplexity"
)
_HIGHER_IS_BETTER = re.compile(r"m?iou|m?a[pr]\d*|acc(uracy)?|dice|f1|precision|recall|auc")


@dataclass
class Validation:
    _trainer: BaseTrainer
    _comm: Communicator
    _progress: Progress
    _state: TrainingState
    _components: Components
    _hooks: Hooks
    _reporter: Reporter
    _evaluator: Evaluator | None
    _total_epochs: float | None

    def __post_init__(self) -> None:
        self._config = config = self._trainer.config.eval
        self._every_epochs = config.every_epochs
        if not (config.every_steps or config.every_epochs):
            epochs = 1 if config.patience else self._total_epochs or 1
            self._every_epochs = math.ceil(epochs / _DEFAULT_EVALUATIONS)

    def is_due(self, step: FinishedStep) -> bool:
        by_steps = is_multiple(step.number, self._config.every_steps)
        by_epochs = step.ends_epoch and is_multiple(step.epoch + 1, self._every_epochs)
        return self._evaluator is not None and (step.is_last or by_steps or by_epochs)

    def is_due_after_stream(self, is_last: bool) -> bool:
        progress = self._progress
        is_due = is_last or is_multiple(progress.epoch, self._every_epochs)
        return self._evaluator is not None and is_due and progress.evaluated_step != progress.step

    def run(self) -> None:
        assert self._evaluator
        self._reporter.show_progress()
        self._components.model.zero_grad()  # frees memory for the evaluation
        with self._state.evaluated_weights() as model:
            metrics = self._evaluator.evaluate(model)
            name = monitored(self._config, metrics)
            if is_best := self._is_best(name, metrics[name]):
                heartbeat.current().enter(Phase.SAVING)
                self._state.require_finite_weights()
                self._reporter.write_best_weights(model, metrics)
                self._comm.barrier("the wait for the best weights")
        self._hooks.eval_end(metrics)
        if isinstance(self._components.scheduler, ReduceLROnPlateau):
            self._components.scheduler.step(metrics[name])
        self._record(metrics, name, is_best)

    def _is_best(self, name: str, value: float) -> bool:
        best = self._progress.best
        if best is None or not math.isfinite(value):
            return math.isfinite(value)
        return value < best if is_lower_better(self._config, name) else value > best

    def _record(self, metrics: dict[str, float], name: str, is_best: bool) -> None:
        progress, patience = self._progress, self._config.patience
        if progress.row.get("step") != progress.step:
            progress.row = {"step": progress.step, "epoch": progress.epoch}
        progress.metrics = {key: value for key, value in metrics.items() if math.isfinite(value)}
        progress.row, progress.evaluated_step = {**progress.row, **metrics}, progress.step
        progress.best = metrics[name] if is_best else progress.best
        progress.evaluations_since_best = 0 if is_best else progress.evaluations_since_best + 1
        progress.stopped_early = progress.evaluations_since_best >= (patience or math.inf)
        if self._comm.rank == 0:
            line = f"step {progress.step}  {format_metrics(progress.metrics)}"
            console.say(line + "  (best)" * is_best)
        if progress.stopped_early:
            message = f"Stopping early: {name} has not improved in {patience} evaluations."
            self._trainer.notify(message)


def monitored(config: EvalConfig, metrics: dict[str, float]) -> str:
    name = f"val/{config.monitor.removeprefix('val/')}" if config.monitor else next(iter(metrics))
    if name not in metrics:
        raise ConfigError(
            f"eval.monitor is '{config.monitor}', which the evaluation does not give. "
            f"Set it to one of: {', '.join(list(metrics)[:20])}."
        )
    return name


def is_lower_better(config: EvalConfig, name: str) -> bool:
    if config.mode != "auto":
        return config.mode == "min"
    for part in name.split("/"):  # the first match decides: in `iou/error`, `error` is a class
        words = re.findall(r"[a-z]+\d*", re.sub(r"(?=Loss|Err)", " ", part).lower())
        if any(map(_LOWER_IS_BETTER.fullmatch, words)):
            return True
        if any(map(_HIGHER_IS_BETTER.fullmatch, words)):
            return False
    return False
