"""The optimizer, the schedule and the average of a run that goes on from another."""

import dataclasses
from typing import Any

from robusttrain.checkpoint.snapshot import revive
from robusttrain.config.schema import Config
from robusttrain.data.sampling import Start
from robusttrain.engine.base_trainer import BaseTrainer, overrides
from robusttrain.engine.runtime import Progress
from robusttrain.engine.state import Components
from robusttrain.engine.train_data import TrainData
from robusttrain.errors import ConfigError
from robusttrain.optim import defaults, handover
from robusttrain.rundir import commands
from robusttrain.rundir.folder import RunFolder

_LONGEST_PREVIEW = 200_000  # steps
_HOOKS = ("on_epoch_start", "on_step_end", "on_eval_end")
# For a run from a release that did not describe its optimizer.
_TELLS_THE_KIND = {"betas", "momentum", "alpha", "rho", "lr_decay"}
_USUAL_SETTINGS = {*_TELLS_THE_KIND, *handover.SET_BY_SCHEDULERS, "weight_decay", "eps", "nesterov"}


def record_as_built(trainer: BaseTrainer, folder: RunFolder, parts: Components) -> None:
    """At a run's first start."""
    folder.record["optimizer"] = handover.describe(parts.optimizer, parts.model)
    if trainer.rank == 0:
        folder.write_record(folder.record)


def new_start_needed(config: Config, what: str) -> ConfigError:
    source = config.train.continue_from
    settings = {"train.continue_from": None, "train.init_from": source}
    return ConfigError(
        f"train.continue_from is '{source}', which has {what}. To go on, put that back. To start "
        f"from the weights that fit, with a new optimizer, {commands.fit_again(config, settings)}"
    )


@dataclasses.dataclass
class ContinuedOptimizer:
    _trainer: BaseTrainer
    _progress: Progress
    _parts: Components
    _data: TrainData
    _start: Start

    def adapted(
        self, stored: dict[str, Any], record: dict[str, Any], has_new_rate: bool
    ) -> dict[str, Any]:
        """The checkpoint for `TrainingState.restore`. `apply` then sets the schedule."""
        parts, state = self._parts, stored["optimizer"]
        new = handover.describe(parts.optimizer, parts.model)
        old = record.get("optimizer") or self._guess_as_built(new, state, record, has_new_rate)
        if old["kind"] != new["kind"]:
            problem = f"the state of {old['kind']}, while the optimizer is now {new['kind']}"
            raise new_start_needed(self._trainer.config, problem)
        self._ended_at = float(state["param_groups"][0]["lr"])
        groups = old["groups"]
        if [group["params"] for group in groups] != [group["params"] for group in new["groups"]]:
            if len(groups) != len(state["param_groups"]):
                problem = "other parameter groups, some of which a hook has added"
                raise new_start_needed(self._trainer.config, problem)
            state, groups = handover.regrouped(state, old, new, parts.optimizer.state_dict()), None
        self._handover = handover.Handover(parts.optimizer, parts.scheduler, groups, self._seek)
        self._schedule = revive(stored["scheduler"] or {}, self._trainer.device)
        self._has_average = bool(stored["average"])
        return stored | {"optimizer": state, "scheduler": None}

    def apply(self, keeps_scores: bool) -> list[str]:
        """Returns what to tell the user."""
        progress, parts, total = self._progress, self._parts, self._data.total_steps
        step, epoch, batch, lines = progress.step, progress.epoch, progress.batch, []
        is_inside = progress.epoch_has_begun and batch != self._data.steps_in_epoch
        self._steps_left_in_epoch = (self._data.steps_in_epoch or 0) - batch
        if self._data.steps_in_epoch is None:
            self._steps_left_in_epoch = self._data.steps_per_epoch or 0
        steps = range(step, min(total or step + 1, step + _LONGEST_PREVIEW))
        with handover.quietly():
            self._handover.apply(self._schedule, step, keeps_scores)
            first, last = self._handover.preview(steps, is_inside)
        progress.step, progress.epoch = step, epoch
        if parts.ema and not self._has_average:
            parts.ema.restart()
            lines.append("The average of the weights begins here.")
        text = f"The learning rate had reached {self._ended_at:.4g}. It is {first:.4g} at step "
        text += f"{step + 1}"
        if parts.scheduler.plateau:
            text += ", and falls when the score stalls"
        elif total:
            text += f", and {last:.4g} at step {steps.stop}" + ", the last" * (steps.stop == total)
        lines.append(f"{text}.")
        if not (first or last):
            lines.append("So nothing will be learnt. Give the schedule the new length, or a rate.")
        return lines

    def _seek(self, step: int) -> int:
        """A schedule may read `self.step` or `self.epoch`. Earlier epochs are estimated."""
        start, per_epoch = self._start, self._data.steps_per_epoch
        epoch = start.epoch
        if step < start.step - start.batch:
            epoch = step * start.epoch // (start.step - start.batch)
        elif per_epoch and step >= start.step + self._steps_left_in_epoch:
            epoch += 1 + (step - start.step - self._steps_left_in_epoch) // per_epoch
        self._progress.step, self._progress.epoch = step, epoch
        return epoch

    def _guess_as_built(
        self, new: dict[str, Any], state: dict[str, Any], record: dict[str, Any], has_new_rate: bool
    ) -> dict[str, Any]:
        trainer, parts, stored = self._trainer, self._parts, state["param_groups"]
        before, optim = record.get("experiment", {}), trainer.config.optim
        if _TELLS_THE_KIND & stored[0].keys() != _TELLS_THE_KIND & new["groups"][0].keys():
            return {"kind": "another kind of optimizer"}
        multipliers = before.get("optim.lr_multipliers", optim.lr_multipliers)
        if multipliers != optim.lr_multipliers and not overrides(trainer, "build_optimizer"):
            earlier = dataclasses.replace(optim, lr_multipliers=multipliers)
            new = handover.describe(defaults.default_optimizer(parts.model, earlier), parts.model)
        sizes = [len(group["params"].split()) for group in new["groups"]]
        if sizes != [len(group["params"]) for group in stored[: len(sizes)]]:
            raise new_start_needed(trainer.config, "other parameter groups in its optimizer")
        may_have_fallen = parts.scheduler.plateau or any(overrides(trainer, h) for h in _HOOKS)
        taken = _USUAL_SETTINGS | (set() if may_have_fallen and not has_new_rate else {"lr"})
        groups = [
            {key: value for key, value in built.items() if key not in taken}
            | handover.as_json({key: ended[key] for key in taken & ended.keys()})
            for built, ended in zip(new["groups"], stored, strict=False)
        ]
        return {**new, "groups": groups}
