"""Find a schedule that is written in the wrong unit, by running a copy of it ahead of training."""

import contextlib
import copy
import io
import math
import pickle
import warnings
from typing import Any

import cloudpickle
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from robusttrain.optim.schedule import Schedule
from robusttrain.wording import counted, first_line

_LONGEST_PREVIEW = 20_000
_VANISHED = 1.001e-3  # of the peak; a little more, since 0.1 ** 3 is too


def unit_mistake(schedule: Schedule, owner: object, total_steps: int | None) -> str | None:
    """A warning, if the schedule plainly does not fit the run. `owner` is the trainer."""
    scheduler, per_epoch = schedule.scheduler, schedule.steps_per_epoch
    if scheduler is None or schedule.plateau or not total_steps:
        return None
    name, epochs = type(scheduler).__name__, math.ceil(total_steps / (per_epoch or total_steps))
    if schedule.is_timm and getattr(scheduler, "t_in_epochs", False):
        length = getattr(scheduler, "t_initial", 0)
        if not per_epoch or length < max(total_steps / 2, 3 * epochs):
            return None
        return (
            f"The {name} seems to be written in steps, but it is stepped once an epoch. Its "
            f"t_initial is {length}, and the run has {counted(epochs, 'epoch')}. Give it "
            "t_in_epochs=False."
        )
    rates, error = _preview(scheduler, owner, min(total_steps, _LONGEST_PREVIEW))
    if error:
        fails_after_epochs = per_epoch and max(epochs - 1, 2) <= len(rates) <= epochs + 2
        sign = f"At step {len(rates)} it will raise ({error})" if fails_after_epochs else None
    else:
        sign = sign_of_epochs(rates, total_steps, per_epoch)
    if not sign:
        return None
    factor = f"{per_epoch:,}, the steps in an epoch" if per_epoch else "the steps in an epoch"
    fix = f"write its lengths with total_steps, or multiply them by {factor}"
    return (
        f"The {name} seems to be written in epochs, but it is stepped after every step. {sign}, "
        f"and the run has {total_steps:,} steps. In build_scheduler, "
        f"{'give it t_in_epochs=True' if schedule.is_timm else fix}."
    )


def sign_of_epochs(rates: list[float], total_steps: int, per_epoch: int | None) -> str | None:
    """What gives the mistake away in `rates`, the learning rates of the first steps."""
    if not (peak := max(rates, default=0)) > 0:
        return None
    epochs = math.ceil(total_steps / per_epoch) if per_epoch else 0
    changes = [step for step in range(1, len(rates)) if rates[step] != rates[step - 1]]
    falls = [step for step in changes if rates[step] < rates[step - 1]]
    if not falls:
        return None

    def is_between_epochs(step: int) -> bool:
        return per_epoch is not None and step % per_epoch == 0

    falls_early = falls[0] <= epochs and not all(map(is_between_epochs, changes))
    vanished = 1 + max(step for step, rate in enumerate(rates) if rate > _VANISHED * peak)
    if vanished <= min(len(rates) / 2, total_steps / (2 if falls_early else 5)):
        return f"From step {vanished} on, the learning rate is at most a thousandth of its peak"
    if not per_epoch or per_epoch < 4:  # with so few steps in an epoch, nothing else is plain
        return None
    about_epochs = range(epochs - 1, epochs + epochs // 4 + 2)  # a warm-up may come on top
    if falls_early and changes[-1] < about_epochs.stop and rates[-1] <= 0.7 * peak:
        return f"The learning rate falls for the last time at step {changes[-1]}"
    low = next(
        (step - 1 for step in changes if step > falls[0] and rates[step] > rates[step - 1]), 0
    )
    if low and rates[low] <= peak / 2:
        is_cycle = rates[low + 1] > 0.9 * peak or math.isclose(rates[low], rates[0])
        if low + 1 < per_epoch / 2 or (low in about_epochs and not is_cycle):
            return f"The learning rate is at its lowest at step {low} and then rises again"
    return None


def _preview(scheduler: Any, owner: object, steps: int) -> tuple[list[float], str]:
    """The sum of the groups' learning rates at each step, and the error that ended it, if any."""
    rates: list[float] = []
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            twin = Schedule(_detached_copy(scheduler, owner), None)
            groups = twin.scheduler.optimizer.param_groups
            for step in range(steps):
                rates.append(sum(float(group["lr"]) for group in groups))
                twin.after_step(step + 1)
    except Exception as error:  # the user's code, or something in it that cannot be copied
        return rates, first_line(error)
    return rates, ""


def _detached_copy(scheduler: Any, owner: object) -> Any:
    """A copy that shares nothing that a step could change. `deepcopy` would share closures."""
    kept: dict[int, Any] = {}

    class Packer(cloudpickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if id(value) in kept:
                pass
            elif isinstance(value, Optimizer):
                kept[id(value)] = _stand_in(value)
            elif value is owner:
                kept[id(value)] = copy.copy(owner)
            elif isinstance(value, type | nn.Module | nn.Parameter | Dataset | DataLoader):
                kept[id(value)] = value
            else:
                return None
            return id(value)

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, key: int) -> Any:
            return kept[key]

    stream = io.BytesIO()
    Packer(stream).dump(scheduler)
    return Unpacker(io.BytesIO(stream.getvalue())).load()


def _stand_in(optimizer: Optimizer) -> Optimizer:
    """An optimizer with the same groups and settings, and none of the parameters."""
    settings = copy.deepcopy([{**group, "params": None} for group in optimizer.param_groups])
    return torch.optim.SGD([{**group, "params": [torch.zeros(1)]} for group in settings])
