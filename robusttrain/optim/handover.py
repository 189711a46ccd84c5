"""Give an earlier run's optimizer state to a new optimizer and schedule, with the new settings.

`load_state_dict` alone would also bring back the old rate, betas and length of the schedule.
"""

import contextlib
import io
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from robusttrain.errors import ConfigError
from robusttrain.optim.schedule import Schedule
from robusttrain.optim.several import members
from robusttrain.watch import heartbeat
from robusttrain.wording import first_line

Settings = dict[str, Any]

_PARAMETERS = ("params", "param_names")
SET_BY_SCHEDULERS = ("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum")
_SCHEDULED = ("lr", "momentum", "betas")
_PLATEAU_COUNTS = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")
_NOT_SETTINGS = ("_last_lr", "_step_count", "_is_initial", "_get_lr_called_within_step", "verbose")


def describe(optimizer: Optimizer, model: nn.Module) -> dict[str, Any]:
    """For run.json, before any step: a later run tells by it what its user has changed."""
    places = {parameter: str(place) for place, parameter in enumerate(model.parameters())}
    groups = [
        {**as_json(_settings(group)), "params": " ".join(places[p] for p in group["params"])}
        for group in optimizer.param_groups
    ]
    return {"kind": " and ".join(type(m).__name__ for m in members(optimizer)), "groups": groups}


def regrouped(stored: dict[str, Any], old: Settings, new: Settings, built: Settings) -> Settings:
    """The `built` state dict, with each parameter's `stored` state. The rest are descriptions."""
    before, now = (" ".join(g["params"] for g in one["groups"]).split() for one in (old, new))
    by_place = {place: stored["state"].get(number) for number, place in enumerate(before)}
    state = {number: by_place[place] for number, place in enumerate(now) if by_place.get(place)}
    return {**built, "state": built["state"] | state}


@dataclass
class Handover:
    """Make it before the checkpoint is loaded, and call `apply` after that."""

    _optimizer: Optimizer
    _schedule: Schedule
    _before: list[Settings] | None  # the old groups as they were built; None if they were others
    _seek: Callable[[int], int]  # shows a step to the user's code, and returns its epoch

    def __post_init__(self) -> None:
        groups = self._optimizer.param_groups
        self._built = {_key(group): _settings(group) for group in groups}
        self._old = dict(zip(self._built, self._before or (), strict=False))
        self._fresh = [_copied(part.state_dict()) for part in self._schedule.parts]

    def apply(self, stored: Settings, step: int, keeps_scores: bool) -> None:
        """Put the schedule where it would be after `step` steps. `stored` is the old one's state.

        What a hook or a plateau has done to a setting stays, unless the user has changed that.
        """
        groups, parts = self._optimizer.param_groups, self._schedule.parts
        ended = {_key(group): _settings(group) for group in groups}
        states = stored.get("parts", [stored])
        states = states if len(states) == len(parts) else [{}] * len(parts)
        added = ended.keys() - self._built.keys()
        for key in added:
            self._follow_first_group(key, ended[key])
        kept = {key for key in ended if self._has_same_rate(key)}
        for key, group in zip(ended, groups, strict=True):
            group.update(_copied(self._built[key]))
        for part, fresh, state in zip(parts, self._fresh, states, strict=True):
            if part.scheduler is None:
                continue
            own = {_key(group) for group in _groups_of(part, groups)}
            if not own & added:  # else the hook has given the scheduler its new group too
                if own <= kept and len(state.get("base_lrs", ())) == len(fresh.get("base_lrs", ())):
                    fresh = fresh | {
                        k: state[k] for k in {"base_lrs"} & state.keys() & fresh.keys()
                    }
                part.load_state_dict(_copied(fresh))
            if not (self._catch_up(part, state, step, ended) and own <= kept):
                kept -= own
            elif part.plateau and keeps_scores:
                counts = state.get("plateau", state)
                if counts.get("mode") == part.plateau.mode:
                    vars(part.plateau).update({key: counts[key] for key in _PLATEAU_COUNTS})
        for key, group in zip(ended, groups, strict=True):
            built, old = self._built[key], self._old.get(key, {})
            for name, value in ended[key].items():
                if name in SET_BY_SCHEDULERS and name not in built:
                    del group[name]
                elif name in _SCHEDULED and key not in kept:
                    continue
                elif name == "lr" or name not in built or old.get(name) == as_json(built[name]):
                    group[name] = value

    def preview(self, steps: range, has_begun_epoch: bool) -> tuple[float, float]:
        """The first group's rate in the first and in the last of these steps."""
        schedule, rates = self._schedule, []
        epoch = self._seek(steps.start) if has_begun_epoch else -1
        with self._undone(schedule):
            for step in steps:
                with _stepping(step):
                    if epoch != (epoch := self._seek(step)):
                        schedule.start_epoch(epoch)
                    if step in (steps[0], steps[-1]):
                        rates.append(float(self._optimizer.param_groups[0]["lr"]))
                    schedule.after_step(step + 1)
        return rates[0], rates[-1]

    def _follow_first_group(self, key: int, ended: Settings) -> None:
        """A group that a hook has added is not described, so it changes as the first one does."""
        old, new = next(iter(self._old.values())), next(iter(self._built.values()))
        own = ended | {"lr": _base_rate(ended)}
        self._old[key] = before = as_json(own)
        shared = {name: new[name] for name in new if before.get(name) == old.get(name)}
        ratio = float(_base_rate(new)) / (_base_rate(old) or 1)
        rates = {name: own[name] * ratio for name in ("lr", "initial_lr") if name in own}
        self._built[key] = own | shared | rates

    def _has_same_rate(self, key: int) -> bool:
        built, old = as_json(self._built[key]), self._old.get(key)
        names = SET_BY_SCHEDULERS if "initial_lr" in built else ("initial_lr", "lr")
        return old is not None and all(old.get(name) == built.get(name) for name in names)

    def _catch_up(
        self, part: Schedule, state: Settings, step: int, ended: dict[int, Settings]
    ) -> bool:
        """Replay the steps so far. True if the rates that the old run ended with still hold."""
        groups = _groups_of(part, self._optimizer.param_groups)
        for earlier in range(step - 1):
            with _stepping(earlier):
                self._seek(earlier)
                part.after_step(earlier + 1)
        with _stepping(step - 1):
            part.start_epoch(self._seek(step - 1))
            with self._undone(part):
                for group in groups:
                    group["lr"] = group["lr"] + 1
                part.after_step(step)
                disturbed = [float(group["lr"]) for group in groups]
            part.after_step(step)
        if part.plateau:
            return True
        now = part.state_dict()
        if as_json(now) != as_json(state):
            return False
        if disturbed != [float(group["lr"]) for group in groups]:  # it builds on the last rate
            return True
        # A function of the step, which the state does not show, may have changed with the length.
        last = as_json(state.get("_last_lr"))
        was_overridden = last != [float(ended[_key(group)]["lr"]) for group in groups]
        return last == as_json(now.get("_last_lr")) or was_overridden

    @contextlib.contextmanager
    def _undone(self, schedule: Schedule) -> Iterator[None]:
        state = _copied(schedule.state_dict())
        groups = [(group, _settings(group)) for group in self._optimizer.param_groups]
        yield
        schedule.load_state_dict(state)
        for group, settings in groups:
            group.update(settings)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """For `apply` and `preview`: schedulers warn and print when they are stepped alone."""
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        yield


@contextlib.contextmanager
def _stepping(step: int) -> Iterator[None]:
    heartbeat.note_progress()
    try:
        yield
    except Exception as error:  # the user's scheduler
        raise ConfigError(
            f"The schedule does not reach the new length: at step {step + 1}, it raises "
            f"({first_line(error)}). In build_scheduler, write its length with total_steps."
        ) from None


def _groups_of(part: Schedule, default: list[Settings]) -> list[Settings]:
    return list(getattr(getattr(part.scheduler, "optimizer", None), "param_groups", default))


def _key(group: Settings) -> int:
    """Loading a state dict replaces the groups, but not their lists of parameters."""
    return id(group["params"])


def _base_rate(group: Settings) -> Any:
    return group.get("initial_lr", group["lr"])


def _settings(group: Settings) -> Settings:
    return {key: _copied(value) for key, value in group.items() if key not in _PARAMETERS}


def _copied(value: Any) -> Any:
    """Not `deepcopy`, which would copy a trainer along with one of its methods."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    if type(value) is list:
        return [_copied(item) for item in value]
    return value.clone() if isinstance(value, torch.Tensor) else value


def as_json(value: Any) -> Any:
    """As JSON holds it, without code and without a scheduler's bookkeeping."""
    if isinstance(value, dict):
        wanted = (key for key in value if key not in _NOT_SETTINGS and not callable(value[key]))
        return {str(key): as_json(value[key]) for key in wanted}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return value.tolist()
    return value if isinstance(value, int | float | str | None) else type(value).__name__
