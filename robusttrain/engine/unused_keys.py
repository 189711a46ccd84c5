"""Name the `optim` keys that were set, but that a subclass's own optimizer or schedule ignores."""

import contextlib
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

from robusttrain.config.interpolation import is_referenced
from robusttrain.config.locate import is_from_run_folder
from robusttrain.config.parsing import COMMAND_LINE
from robusttrain.config.schema import Config, OptimConfig
from robusttrain.engine.base_trainer import BaseTrainer, overrides
from robusttrain.engine.subclass_checks import code_of, instructions
from robusttrain.optim import defaults

# The keys that only the default of each method reads.
_KEYS = {
    "build_optimizer": "name lr lr_multipliers weight_decay momentum nesterov betas",
    "build_scheduler": "schedule warmup_steps final_lr_ratio poly_power step_milestones step_gamma",
}


@contextlib.contextmanager
def announcing_unused(trainer: BaseTrainer) -> Iterator[None]:
    """Build the optimizer and the scheduler inside this block."""
    read: set[str] = set()

    class RecordingConfig(OptimConfig):
        __slots__ = ()

        def __getattribute__(self, name: str) -> Any:
            read.add(name)
            if sys._getframe(1).f_globals is vars(defaults):  # the subclass has called super()
                read.update(*(keys.split() for keys in _KEYS.values() if name in keys.split()))
            return super().__getattribute__(name)

    config = trainer.config
    config.optim.__class__ = RecordingConfig
    try:
        yield
    finally:
        config.optim.__class__ = OptimConfig
    for method, keys in _KEYS.items():
        unused = [key for key in keys.split() if key not in read and _was_set(config, key)]
        if unused and overrides(trainer, method):
            read_later = set().union(*map(_keys_named_in, code_of(type(trainer), BaseTrainer)))
            if names := [f"optim.{key}" for key in unused if key not in read_later]:
                trainer.notify(
                    f"{' and '.join(names)} {'is' if len(names) == 1 else 'are'} set, but not "
                    f"used: {type(trainer).__name__}.{method} replaces the default that reads "
                    f"such keys. Read self.config.{names[0]} there, or remove the setting.",
                    "warning",
                )


def _was_set(config: Config, key: str) -> bool:
    if is_referenced(config.source, f"optim.{key}"):
        return False
    origin = config.source.origins.get(f"optim.{key}")
    # A run's own config.yaml lists every key.
    is_written = origin and (origin.place == COMMAND_LINE or not is_from_run_folder(config))
    return bool(is_written) or getattr(config.optim, key) != getattr(OptimConfig(), key)


def _keys_named_in(code: CodeType) -> set[str]:
    """What a method may read from `config.optim` at another time, as in a hook or a lambda."""
    steps = list(instructions(code))
    names = [step.argval if step.opname == "LOAD_ATTR" else None for step in steps]
    found = set()
    for place in range(1, len(steps) - 1):
        if names[place] == "optim" and steps[place - 1].argval != "torch":
            # Without an attribute after it, the section is kept or passed on under another name.
            found |= {names[place + 1]} if names[place + 1] else set(names)
    return {name for name in found if name}
