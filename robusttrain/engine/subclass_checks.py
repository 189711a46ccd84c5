"""Catch the mistakes in a Trainer subclass that would otherwise go unnoticed."""

import dataclasses
import difflib
import inspect
import warnings
from typing import Any

from robusttrain.errors import ConfigError

_REQUIRED = ("build_model", "build_dataset", "compute_losses")
_OPTIONAL = (
    "count_items",
    "eval_batch",
    "summarize",
    "collate",
    "build_optimizer",
    "build_scheduler",
    "build_writers",
)
_OTHER_FRAMEWORKS = {
    "configure_optimizers": "build_optimizer",
    "validation_step": "eval_batch",
    "collate_fn": "collate",
}


def check_names(subclass: type, base: type) -> None:
    """Runs when the class is defined."""
    hooks = [name for name in vars(base) if name.startswith("on_")]
    for name in dir(subclass):
        if name.startswith("on_") and name not in hooks and callable(getattr(subclass, name)):
            raise ConfigError(
                f"{subclass.__name__}.{name} is not a hook, and would never be called. Did you "
                f"mean {difflib.get_close_matches(name, hooks, 1, 0)[0]}? The hooks are: "
                f"{', '.join(hooks)}. Other methods must not begin with on_."
            )
    for name, member in vars(base).items():
        if isinstance(member, property) and inspect.getattr_static(subclass, name) is not member:
            raise ConfigError(
                f"{subclass.__name__}.{name} hides the trainer's own read-only self.{name}. "
                "Give it another name."
            )


def check_complete(subclass: type, base: type) -> None:
    """Runs only at instantiation, since a user's base class may leave methods to its subclasses."""
    name = subclass.__name__
    inherited = {m for m in vars(base) if getattr(subclass, m) is getattr(base, m)}
    if missing := [method for method in _REQUIRED if method in inherited]:
        raise ConfigError(f"{name} lacks {' and '.join(missing)}. Define each in the class.")
    if "on_save_state" not in inherited and "on_load_state" in inherited:
        raise ConfigError(
            f"{name} has on_save_state but no on_load_state, so a resume would lose that state. "
            "Define on_load_state(self, state)."
        )
    _check_options(name, subclass.Options)  # type: ignore[attr-defined]
    for method in sorted(set(dir(subclass)) - set(dir(base))):
        close = difflib.get_close_matches(method, _OPTIONAL, 1, 0.88)
        meant = _OTHER_FRAMEWORKS.get(method, close[0] if close else None)
        if meant in inherited and not method.startswith("_"):
            message = f"The trainer never calls {name}.{method}. Did you mean {meant}?"
            warnings.warn(message, stacklevel=3)


def _check_options(name: str, options: Any) -> None:
    annotated = inspect.get_annotations(options)
    is_decorated = "__dataclass_fields__" in vars(options)
    if not dataclasses.is_dataclass(options) or (annotated and not is_decorated):
        raise ConfigError(f"{name}.Options is not a dataclass. Put @dataclass above it.")
    if "__slots__" in vars(options):
        return
    for field in dataclasses.fields(options):
        if field.name in vars(options) and field.name not in annotated:
            raise ConfigError(
                f"{name}.Options.{field.name} has no type, so its new default would be ignored. "
                f"Write `{field.name}: TYPE = VALUE`, and put @dataclass above the class."
            )
