"""Announce a loss that diverges or a score that collapses, and track the last healthy step."""

import os
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from robusttrain.engine import direction
from robusttrain.engine.base_trainer import BaseTrainer, overrides
from robusttrain.engine.runtime import Progress
from robusttrain.engine.step import StepResult
from robusttrain.engine.trends import LossTrend
from robusttrain.rundir.events import EventLog

_GOING_ON = (
    "Training goes on, and the closing summary will say how to go back. If this is intended, set "
    "guards.divergence=false."
)


@dataclass
class Health:
    """Every rank reaches the same verdict from the same numbers, and rank 0 announces it."""

    _trainer: BaseTrainer
    _progress: Progress
    _events: EventLog
    _settling_steps: int  # at the run's start, whose losses are not typical

    def __post_init__(self) -> None:
        if self._trainer.rank == 0 and not self._trainer.config.guards.divergence:
            for what in {event.get("what") for event in self._events.read("diverged")}:
                self._events.record(
                    "recovered", self._progress.step, "The guard is off.", what=what
                )

    def record_step(self, result: StepResult, is_last: bool) -> None:
        """Inside the commit."""
        if not result.is_taken or self._progress.step < self._settling_steps:
            return
        self._follow_terms()
        progress, trend = self._progress, self._progress.loss_trend
        had_diverged = trend.has_diverged
        trend.add(result.loss, self._trainer.total_steps, is_last)
        if trend.looks_healthy():  # this loss came from the weights before this step
            self._vouch("loss", progress.step + is_last)
        if trend.has_diverged and not had_diverged:
            self._announce(
                "loss",
                f"By step {progress.step}, the training loss has diverged: it is about "
                f"{trend.level():.4g}, and had been {trend.low:.4g} or less.",
            )
        elif had_diverged and not trend.has_diverged:
            self._withdraw("loss", "the training loss has come down again")

    def record_score(self, name: str, value: float, is_last: bool) -> None:
        progress, config = self._progress, self._trainer.config.eval
        is_lower_better = direction.is_lower_better(config, name)
        is_guess = config.mode == "auto" and not direction.known_mode(name)
        sign = 1 if is_lower_better else -1
        trend, had_collapsed = progress.score_trend, progress.score_trend.has_collapsed
        trend.add(sign * value, progress.loss_trend.level(), is_lower_better, is_last)
        if trend.looks_healthy(is_lower_better):
            self._vouch("score", progress.step)
        if is_guess and trend.opposes_loss(0, 2):
            trend.has_collapsed = False  # it is more likely getting better
        if trend.has_collapsed and not had_collapsed:
            self._announce(
                "score",
                f"By step {progress.step}, {name} has collapsed: it is {value:.4g}, and had been "
                f"{sign * trend.best:.4g}.",
            )
        elif had_collapsed and not trend.has_collapsed:
            self._withdraw("score", f"{name} has come back")
        if not trend.has_improved():
            return
        self._vouch("loss", progress.step)
        if progress.loss_trend.has_diverged:
            progress.loss_trend = LossTrend(terms=progress.loss_trend.terms)
            self._withdraw("loss", f"{name} is at its best, so the loss has only changed its scale")

    def _follow_terms(self) -> None:
        """A new term gives the loss another scale. The logged row has the terms of all ranks."""
        trend = self._progress.loss_trend
        new = [key for key in self._progress.row if key[:6] == "train/" and key not in trend.terms]
        if new and trend.terms:
            self._progress.loss_trend = LossTrend(terms=[*trend.terms, *new])
            if trend.has_diverged:
                self._withdraw("loss", f"the loss has only gained a term, {new[0][6:]}")
        else:
            trend.terms += new

    def _vouch(self, what: str, step: int) -> None:
        if self._trainer.config.guards.divergence:
            self._progress.healthy_steps[what] = step

    def _announce(self, what: str, message: str) -> None:
        trainer = self._trainer
        self._say(
            "diverged",
            f"{message} {_GOING_ON}",
            what=what,
            healthy_step=self._progress.healthy_steps.get(what, 0),
            lr=None if overrides(trainer, "build_optimizer") else trainer.config.optim.lr,
            import_path=_import_path(type(trainer)),
        )

    def _withdraw(self, what: str, reason: str) -> None:
        self._say("recovered", f"By step {self._progress.step}, {reason}.", what=what)

    def _say(self, kind: str, message: str, **details: Any) -> None:
        if self._trainer.rank == 0 and self._trainer.config.guards.divergence:
            self._events.announce(kind, self._progress.step, message, **details)


def _import_path(trainer_class: type) -> str | None:
    """The folder that a new command needs on PYTHONPATH: "" if none, None if no folder will do."""
    module = sys.modules.get(trainer_class.__module__)
    file = getattr(module, "__file__", None)
    if not file or "<" in trainer_class.__qualname__:
        return None
    name = trainer_class.__module__
    root = Path(file).absolute().parents[name.count(".") + (Path(file).stem == "__init__")]
    searched = [os.getcwd(), sysconfig.get_path("purelib")]
    is_found = name.startswith("robusttrain.") or root.resolve() in [
        Path(p).resolve() for p in searched
    ]
    return "" if is_found else str(root)
