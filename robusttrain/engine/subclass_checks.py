"""Catch the mistakes in a subclass of Trainer or Callback that would otherwise go unnoticed."""

import dataclasses
import difflib
import dis
import functools
import inspect
import itertools
import warnings
from collections.abc import Collection, Iterator
from types import CodeType
from typing import Any

from robusttrain.data.references import names_in
from robusttrain.errors import ConfigError

_REQUIRED = ("build_model", "build_dataset", "compute_losses")
_OPTIONAL = (
    "count_items",
    "eval_batch",
    "summarize",
    "collate",
    "build_sampler",
    "build_optimizer",
    "build_scheduler",
    "build_writers",
    "build_callbacks",
)
_OTHER_FRAMEWORKS = {
    "configure_optimizers": "build_optimizer",
    "validation_step": "eval_batch",
    "collate_fn": "collate",
    "configure_callbacks": "build_callbacks",
}
# For each hook, the names that Lightning, mmengine, Keras and Hugging Face have for it.
_OTHER_NAMES = {
    "on_train_start": "setup on_fit_start on_train_begin before_run before_train",
    "on_epoch_start": "on_train_epoch_start on_epoch_begin before_train_epoch "
    "on_train_epoch_end on_epoch_end after_train_epoch",
    "on_before_optimizer_step": "on_after_backward on_pre_optimizer_step",
    "on_step_end": "on_train_batch_end on_batch_end on_before_zero_grad after_train_iter "
    "on_train_batch_start on_step_begin before_train_iter",
    "on_eval_start": "on_validation_start on_validation_epoch_start before_val before_val_epoch",
    "on_eval_end": "on_validation_end on_validation_epoch_end on_evaluate after_val "
    "after_val_epoch",
    "on_train_end": "teardown on_fit_end after_run after_train",
    "on_save_state": "on_save_checkpoint before_save_checkpoint",
    "on_load_state": "on_load_checkpoint after_load_checkpoint",
}
_FOREIGN_HOOKS = {other: own for own, others in _OTHER_NAMES.items() for other in others.split()}
# A trainer with a wrong signature of an older hook may still run: that hook need not be called.
_CHECKED_HOOKS = ("on_train_start", "on_before_optimizer_step", "on_eval_start", "on_train_end")
# Trainer got these after subclasses had been written, which may use them for something else.
_NEWER = "optimizer eval_set carry carried request_stop build_sampler build_callbacks"


@dataclasses.dataclass(frozen=True)
class _Unassigned:
    name: str

    def __get__(self, trainer: object, owner: type) -> Any:
        if trainer is None:
            return self
        raise AttributeError(f"{owner.__name__} has not yet assigned its own self.{self.name}.")


def hooks_of(base: type) -> list[str]:
    return [name for name in vars(base) if name.startswith("on_")]


def check_names(subclass: type, base: type) -> None:
    """Runs when the class is defined."""
    hooks = hooks_of(base)
    for name in dir(subclass):
        if name.startswith("on_") and name not in hooks and callable(getattr(subclass, name)):
            meant = _FOREIGN_HOOKS.get(name) or difflib.get_close_matches(name, hooks, 1, 0)[0]
            raise ConfigError(
                f"{subclass.__name__}.{name} is not a hook, and would never be called. Did you "
                f"mean {meant}? The hooks are: {', '.join(hooks)}. Other methods must not begin "
                "with on_."
            )
    for name, member in vars(base).items():
        if isinstance(member, property) and inspect.getattr_static(subclass, name) is not member:
            raise ConfigError(
                f"{subclass.__name__}.{name} hides the trainer's own read-only self.{name}. "
                "Give it another name."
            )


def yield_newer_names(subclass: type, base: type) -> None:
    """Let a subclass see its own thing: a mixin's, or none until it has assigned one."""
    assigned = {name for code in code_of(subclass, base) for name in _assigned_in(code)}
    for name in _NEWER.split():
        if inspect.getattr_static(subclass, name) is vars(base)[name]:
            if mixin := _hidden_owner(subclass, base, name):
                setattr(subclass, name, vars(mixin)[name])
            elif name in assigned and name not in _OPTIONAL:
                setattr(subclass, name, _Unassigned(name))  # it may test for it, to make it once


def check_complete(trainer: object, base: type) -> None:
    """Runs only at instantiation, since a user's base class may leave methods to its subclasses."""
    subclass, name = type(trainer), type(trainer).__name__
    inherited = {m for m in vars(base) if getattr(subclass, m) is getattr(base, m)}
    if missing := [method for method in _REQUIRED if method in inherited]:
        raise ConfigError(f"{name} lacks {' and '.join(missing)}. Define each in the class.")
    own = [hook for hook in hooks_of(base) if hook not in inherited]
    check_hooks(trainer, base, own, _CHECKED_HOOKS)
    _check_options(name, subclass.Options)  # type: ignore[attr-defined]
    for method in sorted(set(dir(subclass)) - set(dir(base))):
        close = difflib.get_close_matches(method, _OPTIONAL, 1, 0.88)
        meant = _OTHER_FRAMEWORKS.get(method, close[0] if close else None)
        if meant in inherited and not method.startswith("_"):
            message = f"The trainer never calls {name}.{method}. Did you mean {meant}?"
            warnings.warn(message, stacklevel=3)


def check_hooks(
    owner: object, base: type, own: list[str], only: Collection[str] | None = None
) -> None:
    """`own` are the hooks that the trainer or callback `owner` defines."""

    def parameters(hook: str) -> list[str]:
        return list(inspect.signature(getattr(base, hook)).parameters)

    name = type(owner).__name__
    for hook in hooks_of(base):
        if hook not in own and (mixin := _hidden_owner(type(owner), base, hook)):
            message = f"The trainer never calls {mixin.__name__}.{hook}. Put {mixin.__name__} first"
            warnings.warn(f"{message} among the base classes of {name}.", stacklevel=2)
    if "on_save_state" in own and "on_load_state" not in own:
        raise ConfigError(
            f"{name} has on_save_state but no on_load_state, so a resume would lose that state. "
            f"Define on_load_state({', '.join(parameters('on_load_state'))})."
        )
    for hook in (hook for hook in own if only is None or hook in only):
        if not accepts(getattr(owner, hook), len(wanted := parameters(hook)) - 1):
            raise ConfigError(
                f"{name}.{hook} does not take the arguments that it is called with. Write "
                f"`def {hook}({', '.join(wanted)})`. The trainer has .model, .optimizer and .step."
            )


def warn_of_foreign_hooks(subclass: type) -> None:
    for method, meant in _FOREIGN_HOOKS.items():
        if hasattr(subclass, method) and not uses_itself(subclass, method):
            message = f"The trainer never calls {subclass.__name__}.{method}. Did you mean {meant}?"
            warnings.warn(message, stacklevel=2)


def accepts(function: Any, arguments: int) -> bool:
    try:
        inspect.signature(function, follow_wrapped=False).bind(*[None] * arguments)
    except TypeError:
        return False
    return True


def uses_itself(subclass: type, method: str) -> bool:
    """Whether another method of the class mentions this one."""
    return any(method in names_in(code) for code in code_of(subclass) if code.co_name != method)


def code_of(subclass: type, without: type = object) -> Iterator[CodeType]:
    for kind in subclass.__mro__:
        for member in vars(kind).values() if kind is not without else ():
            if isinstance(member, property | functools.cached_property):
                member = member.fget if isinstance(member, property) else member.func
            # Not of any other object: a config's __getattr__ may raise anything.
            function = inspect.unwrap(member) if inspect.isroutine(member) else None
            if code := getattr(function, "__code__", None):
                yield code


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from instructions(inner)


def _assigned_in(code: CodeType) -> Iterator[str]:
    """Each NAME of a `self.NAME = ...`."""
    steps = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for load, store in itertools.pairwise(steps):
        # Python 3.13 loads two names with one instruction.
        loaded = load.argval[-1:] if isinstance(load.argval, tuple) else [load.argval]
        if store.opname == "STORE_ATTR" and "self" in loaded:
            yield store.argval
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and "self" in inner.co_freevars:  # not a local class's self
            yield from _assigned_in(inner)


def _hidden_owner(subclass: type, base: type, name: str) -> type | None:
    """A mixin that defines `name`, but is listed after `base`, which therefore hides it."""
    later = subclass.__mro__[subclass.__mro__.index(base) + 1 :]
    return next((kind for kind in later if name in vars(kind)), None)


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
