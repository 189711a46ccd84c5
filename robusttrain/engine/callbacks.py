"""Call `build_callbacks`, and check what it returns."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from robusttrain.data.seeding import Purpose, mix, seed_generators
from robusttrain.distributed.communicator import Communicator
from robusttrain.distributed.consistency import differences
from robusttrain.engine import subclass_checks
from robusttrain.engine.base_trainer import BaseTrainer, overrides
from robusttrain.engine.callback import Callback, defines
from robusttrain.errors import ConfigError

_HOOKS = subclass_checks.hooks_of(Callback)
_EXAMPLE = "Return a list of robusttrain.Callback objects, such as [MyCallback()]."
_UNUSED = "The trainer does not call build_callbacks"


def build_callbacks(trainer: BaseTrainer, comm: Communicator) -> list[Callback]:
    if not overrides(trainer, "build_callbacks"):
        return []
    # An older subclass may have, and call, a method of this name for callbacks of its own kind.
    may_be_its_own = subclass_checks.uses_itself(type(trainer), "build_callbacks")
    if not subclass_checks.accepts(trainer.build_callbacks, 0):
        if not may_be_its_own:
            fix = "To have it used, write build_callbacks(self)."
            trainer.notify(f"{_UNUSED}: it has other arguments. {fix}", "warning")
        return []
    if may_be_its_own and not Callback.__subclasses__():  # a second call might double its effects
        fix = "To have it used, remove that call."
        trainer.notify(f"{_UNUSED}: another of your methods calls it. {fix}", "warning")
        return []
    seed_generators(mix(trainer.config.run.seed, Purpose.BUILD, 0, 1), trainer.device)
    built: Any = trainer.build_callbacks()
    is_list = isinstance(built, Iterable) and not isinstance(built, Mapping | str)
    callbacks = list(built) if is_list else [built]
    kinds = [one if inspect.isclass(one) else type(one) for one in callbacks]
    if may_be_its_own and not any(issubclass(kind, Callback) for kind in kinds):
        return []
    if not is_list:
        raise ConfigError(f"build_callbacks returned {type(built).__name__}. {_EXAMPLE}")
    for callback in callbacks:
        _check(callback)
        if sum(other is callback for other in callbacks) > 1:
            raise ConfigError(
                f"build_callbacks lists one {type(callback).__name__} object twice, so its hooks "
                "would run twice. List it once, or make two."
            )
    facts = {"the callbacks": ", ".join(type(one).__name__ for one in callbacks) or "none"}
    if found := differences(comm, facts, "the comparison of the callbacks"):
        raise ConfigError(
            f"The ranks do not have the same callbacks:{found}\nReturn the same ones on every "
            "rank, and test trainer.rank inside a hook that only one rank should run."
        )
    return callbacks


def _check(callback: Any) -> None:
    if inspect.isclass(callback):
        name = callback.__name__
        raise ConfigError(f"build_callbacks gave the class {name}. Give an object: {name}().")
    kind = type(callback)
    if not isinstance(callback, Callback):
        raise ConfigError(
            f"build_callbacks gave a {kind.__module__}.{kind.__name__}, which is no "
            f"robusttrain.Callback. Subclass that, and write some of: {', '.join(_HOOKS)}."
        )
    if not (own := [hook for hook in _HOOKS if defines(callback, hook)]):
        raise ConfigError(
            f"The callback {kind.__name__} has no hook, so it would do nothing. Write some of: "
            f"{', '.join(_HOOKS)}."
        )
    subclass_checks.check_hooks(callback, Callback, own)
    subclass_checks.warn_of_foreign_hooks(kind)
