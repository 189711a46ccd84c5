"""Evaluation during training: when it is due, the best weights, and early stopping."""

import math
from dataclasses import dataclass

from robusttrain.distributed.communicator import Communicator
from robusttrain.engine import direction
from robusttrain.engine.base_trainer import BaseTrainer
from robusttrain.engine.evaluation import Evaluator
from robusttrain.engine.health import Health
from robusttrain.engine.hooks import Hooks
from robusttrain.engine.post_step import FinishedStep, is_multiple
from robusttrain.engine.reporting import Reporter
from robusttrain.engine.runtime import Progress
from robusttrain.engine.state import Components, TrainingState
from robusttrain.engine.trends import ScoreTrend
from robusttrain.report.progress import format_metrics
from robusttrain.rundir import console
from robusttrain.watch import heartbeat
from robusttrain.watch.heartbeat import Phase

_DEFAULT_EVALUATIONS = 10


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
    _health: Health

    def __post_init__(self) -> None:
        self._config = config = self._trainer.config.eval
        self._every_epochs = config.every_epochs
        if not (config.every_steps or config.every_epochs):
            epochs = 1 if config.patience else self._total_epochs or 1
            self._every_epochs = math.ceil(epochs / _DEFAULT_EVALUATIONS)
        if self._components.scheduler.plateau and not self._evaluator:
            self._trainer.notify(
                "The plateau scheduler will never lower the learning rate, since there is no "
                'validation data. Return some from build_dataset("val"), or use another schedule.',
                "doubt",
            )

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
        self._hooks.eval_start()
        with self._state.evaluated_weights() as model:
            with self._state.evaluating():
                metrics = self._evaluator.evaluate(model)
            name = direction.monitored(self._config, metrics, self._evaluator.labels)
            self._drop_best_of_other_set(name, metrics)
            self._drop_reversed_best(name)
            if is_best := self._is_best(name, metrics[name]):
                heartbeat.current().enter(Phase.SAVING)
                self._state.require_finite_weights()
                self._reporter.write_best_weights(model, metrics)
                self._comm.barrier("the wait for the best weights")
        self._hooks.eval_end(metrics)
        self._evaluator.end()
        progress = self._progress
        self._components.scheduler.after_evaluation(metrics[name], progress.step, progress.epoch)
        if progress.evaluated_step < 0:
            self._introduce(name)
        self._record(metrics, name, is_best)

    def _introduce(self, name: str) -> None:
        """The metric's name is known only from the first evaluation."""
        if self._comm.rank == 0:
            console.say(
                f"The best weights are those with {direction.describe(self._config, name)}."
            )
        mode = "min" if direction.is_lower_better(self._config, name) else "max"
        if (plateau := self._components.scheduler.plateau) and plateau.mode != mode:
            self._trainer.notify(
                f"The plateau scheduler has mode='{plateau.mode}', but it is fed {name}, which "
                f"{'falls' if mode == 'min' else 'rises'} as the model improves. So it will lower "
                f"the learning rate while training goes well. Give it mode='{mode}', or set "
                "eval.monitor or eval.mode to fit it.",
                "doubt",
            )

    def _drop_best_of_other_set(self, name: direction.MetricName, now: dict[str, float]) -> None:
        """The sets may have been renamed or reordered since the checkpoint."""
        progress = self._progress
        before = next(iter(progress.metrics), name)  # it lacks those that were not finite
        is_gone = before not in now and name not in progress.metrics
        is_displaced = not self._config.monitor and name in progress.metrics
        has_names = name.label != "val" or before.count("/") > name.count("/")
        is_other = not before.startswith(f"{name.label}/") or (name.label == "val" and is_gone)
        if has_names and is_other and (is_gone or is_displaced):
            self._trainer.notify(
                f"The validation sets have changed, and the best weights now follow {name}. "
                "The best score so far was on another set, and is forgotten.",
                "warning",
            )
            progress.best, progress.evaluations_since_best, progress.metrics = None, 0, {}
            progress.score_trend = ScoreTrend()

    def _drop_reversed_best(self, name: str) -> None:
        """An earlier release knew fewer names, and may have kept the worst score as the best."""
        progress = self._progress
        if progress.best is not None and self._is_best(name, progress.metrics.get(name, math.nan)):
            self._trainer.notify(
                f"So far, this run took {name} the wrong way, and kept {progress.best:.4g} as its "
                f"best. It now starts anew, with {direction.describe(self._config, name)}.",
                "warning",
            )
            progress.best, progress.evaluations_since_best = None, 0

    def _question_mode(self, name: direction.MetricName, is_last: bool) -> None:
        progress, config = self._progress, self._config
        is_loss = "loss" in name.removeprefix(name.label).lower()
        if config.mode != "auto" or progress.has_questioned_mode or is_loss:
            return
        # A score of a known name also gets worse by overfitting, so it takes more to doubt that.
        margin, fewest = (0.3, 4) if direction.known_mode(name) else (0.02, 2 if is_last else 3)
        if progress.score_trend.opposes_loss(margin, fewest):
            progress.has_questioned_mode = True
            is_lower = direction.is_lower_better(config, name)
            taken, moved, other = (
                ("Lower", "rose", "max") if is_lower else ("Higher", "fell", "min")
            )
            self._trainer.notify(
                f"{taken} {name} is taken as better, but it {moved} while the training loss fell. "
                "If that guess is wrong, best.safetensors and eval.patience follow the worst "
                f"score: set eval.mode={other}, and run.dir to a new folder.",
                "doubt",
            )

    def _is_best(self, name: str, value: float) -> bool:
        best = self._progress.best
        if best is None or not math.isfinite(value):
            return math.isfinite(value)
        return value < best if direction.is_lower_better(self._config, name) else value > best

    def _record(self, metrics: dict[str, float], name: direction.MetricName, is_best: bool) -> None:
        assert self._evaluator
        progress, patience = self._progress, self._config.patience
        if progress.row.get("step") != progress.step:
            progress.row = {"step": progress.step, "epoch": progress.epoch}
        progress.metrics = {key: value for key, value in metrics.items() if math.isfinite(value)}
        progress.row, progress.evaluated_step = {**progress.row, **metrics}, progress.step
        progress.best = metrics[name] if is_best else progress.best
        progress.evaluations_since_best = 0 if is_best else progress.evaluations_since_best + 1
        progress.stopped_early = progress.evaluations_since_best >= (patience or math.inf)
        for label in self._evaluator.labels if self._comm.rank == 0 else ():
            own = {k: v for k, v in progress.metrics.items() if k.startswith(f"{label}/")}
            mark = "  (best)" * (is_best and label == name.label)
            console.say(f"step {progress.step}  {format_metrics(own)}{mark}")
        is_last = progress.stopped_early or self._is_at_end()
        self._health.record_score(name, metrics[name], is_last)
        self._question_mode(name, is_last)
        if progress.stopped_early:
            message = f"Stopping early: {name} has not improved in {patience} evaluations."
            self._trainer.notify(message)

    def _is_at_end(self) -> bool:
        if total_steps := self._trainer.total_steps:
            return self._progress.step >= total_steps
        return self._progress.epoch >= (self._trainer.config.train.epochs or 0)
