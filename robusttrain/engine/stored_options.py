"""Score weights with the preprocessing that they were trained with.

A weights file may come from anyone. So only numbers, switches and an option's own fixed choices
are taken from it, never text, and only for options that the trainer's code shows to be
preprocessing: by their names, or because `describe` reads them.
"""

import contextlib
import copy
import dataclasses
import enum
import functools
import inspect
import json
import re
import typing
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from robusttrain.checkpoint.weights import Weights
from robusttrain.config.binding import bind, stable_repr
from robusttrain.config.loading import plain, storable
from robusttrain.config.parsing import COMMAND_LINE
from robusttrain.config.schema import Source
from robusttrain.engine.base_trainer import BaseTrainer, attach, overrides
from robusttrain.engine.runtime import Runtime
from robusttrain.errors import ConfigError, DataError
from robusttrain.wording import listed, says

_SIZE = r"(image|img|im|input|crop|tile|patch|window)_?(size|sz|side|shape|width|height|hw|w|h)"
_PREPROCESSING = (
    rf"{_SIZE}|sizing|resize|rescale|resolution|scale|crop|side|stride|pad|padding|letterbox"
    r"|keep_ratio|mean|std|norm|normali[sz]\w+|standardi[sz]\w+|interpolation|antialias|bgr|rgb"
    r"|gr[ae]y(scale)?|preprocess\w*|bands"
)
_DATA = (
    r"data\w*|root|dir|path|files?|folder|split|folds?|fraction|seed|samples|subset|class(es)?"
    r"|labels?|unlabelled|images|masks|format|ignore|mask_frame|exif|declared|noise|match_by"
)
_SIZE_OF_A_SET = r"(val|test)_size"  # or of its images
_LOADS_SOMETHING = r"pretrained|download|remote|trust|hub|weights|checkpoint|import|plugin"
_TRAINING_ONLY = r"aug\w*|jitter|random|flip|scale_range|train|loss|focal|lr|dropout|grad|clip_norm"


@contextlib.contextmanager
def applied(trainer: BaseTrainer, runtime: Runtime, weights: Weights) -> Iterator[None]:
    """Inside, the trainer has the preprocessing of `weights`, except what overrides have set."""
    changes, path = _differences(trainer, weights), weights.path
    given = {key: pair for key, pair in changes.items() if _is_override(trainer, key)}
    taken = {
        k: pair for k, pair in changes.items() if k not in given and _may_take(trainer, k, pair)
    }
    if overridden := {key: pair for key, pair in given.items() if _is_preprocessing(trainer, key)}:
        trainer.notify(
            f"{path} was trained with {_settings(overridden)}, but your override "
            f"{_settings(overridden, 0)} is used. Leave it out to use the weights as trained.",
            "warning",
        )
    if left := {key: pair for key, pair in changes.items() if key not in given | taken}:
        trainer.notify(
            f"{path} was trained with {_settings(left)}, but the config's {_settings(left, 0)} is "
            "used. If that changes the network or its input, give the first as an override.",
            "warning",
        )
    if not taken:
        yield
        return
    trainer.notify(
        f"Took {_settings(taken)} from {path}, in place of the config's {_settings(taken, 0)}. "
        "To use another value, give it as an override."
    )
    with _having(trainer, runtime, _options_with(trainer, taken, weights)):
        yield


def trained_with(trainer: BaseTrainer, weights: Weights) -> str:
    """The overrides that would give the options of the weights."""
    # A published detector has another network than one on a backbone alone.
    published = {k: pair for k, pair in _changes(trainer, weights).items() if k == "pretrained"}
    return _settings(_differences(trainer, weights) | published)


def other_preprocessing(trainer: BaseTrainer, weights: Weights, own: Mapping[str, Any]) -> str:
    """How two descriptions differ in their preprocessing, where no override accounts for it."""
    changed = _differences(trainer, weights)
    if any(_is_override(trainer, key) and _is_preprocessing(trainer, key) for key in changed):
        return ""
    own, stored = json.loads(json.dumps(dict(own), default=str)), weights.description
    keys = [key for key in own if key in stored and says(key, f"{_PREPROCESSING}|size")]
    return "; ".join(f"{k} was {stored[k]}, is now {own[k]}" for k in keys if own[k] != stored[k])


def _differences(trainer: BaseTrainer, weights: Weights) -> dict[str, tuple[Any, Any]]:
    """The changes that could change a prediction."""

    def counts(key: str) -> bool:
        name = key.rpartition(".")[2]
        if says(key, _LOADS_SOMETHING) or _field(trainer, key)[1].get("folder"):
            return False
        if re.fullmatch(f"{_SIZE}|mean|std", name):  # also in a section such as `augment`
            return True
        may_be_input = says(name, f"{_PREPROCESSING}|{_SIZE_OF_A_SET}") or name == "size"
        return not says(key, _TRAINING_ONLY) and (may_be_input or not says(key, _DATA))

    return {key: pair for key, pair in _changes(trainer, weights).items() if counts(key)}


def _changes(trainer: BaseTrainer, weights: Weights) -> dict[str, tuple[Any, Any]]:
    """The config's value and the file's, for each option in which they differ."""
    own, stored = _flat(storable(trainer.config)["options"]), _flat(weights.options)
    # The recipes choose an automatic size by the data, which may now be other data.
    sizing = weights.description.get("sizing")
    if stored.get("image_size", 0) in (None, "auto") and isinstance(sizing, dict):
        size = sizing.get("image_size", sizing.get("longer_side"))
        if size and not sizing.get("shorter_side"):
            stored["image_size"] = size
    return {
        key: (value, stored[key])
        for key, value in own.items()
        if key in stored and json.dumps(value) != json.dumps(stored[key])
    }


def _flat(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        name = f"{prefix}{key}"
        flat |= _flat(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return flat


def _is_override(trainer: BaseTrainer, key: str) -> bool:
    origin = trainer.config.source.origins.get(f"options.{key}")
    return bool(origin and origin.place == COMMAND_LINE)


def _is_preprocessing(trainer: BaseTrainer, key: str) -> bool:
    name = key.rpartition(".")[2]
    is_image_side = name in ("height", "width") and hasattr(trainer.options, "height")
    methods = (vars(kind).get("describe") for kind in type(trainer).__mro__)
    codes = [inspect.unwrap(method).__code__ for method in methods if inspect.isfunction(method)]
    is_described = any(name in code.co_names for code in codes) and name != "model"
    return says(key, _PREPROCESSING) or is_image_side or is_described


def _may_take(trainer: BaseTrainer, key: str, pair: tuple[Any, Any]) -> bool:
    choices = _choices(_field(trainer, key)[0])

    def is_inert(value: Any) -> bool:
        if isinstance(value, list):
            return all(map(is_inert, value))
        return isinstance(value, int | float | None) or value in choices

    may_be_data = says(key.rpartition(".")[2], f"{_DATA}|{_SIZE_OF_A_SET}")
    return _is_preprocessing(trainer, key) and not may_be_data and is_inert(pair[1])


def _field(trainer: BaseTrainer, key: str) -> tuple[Any, Mapping[str, Any]]:
    """The type and the metadata of an option."""
    kind: Any = type(trainer.options)
    try:
        for name in key.split("."):
            metadata = {field.name: field.metadata for field in dataclasses.fields(kind)}[name]
            kind = typing.get_type_hints(kind)[name]
    except (KeyError, TypeError, NameError):  # inside a dict, or a type that cannot be resolved
        return Any, {}
    return kind, metadata


def _choices(kind: Any) -> list[Any]:
    if isinstance(kind, enum.EnumMeta):
        return list(kind.__members__)
    parts = typing.get_args(kind)
    if typing.get_origin(kind) is Literal:
        return list(parts)
    return [choice for part in parts for choice in _choices(part)]


def _settings(changes: Mapping[str, tuple[Any, Any]], side: int = 1) -> str:
    def written(value: Any) -> str:
        return (value if isinstance(value, str) else json.dumps(value, separators=(",", ":")))[:80]

    settings = [f"options.{key}={written(pair[side])}" for key, pair in changes.items()]
    return listed(settings, 12, separator=" ")


def _options_with(
    trainer: BaseTrainer, taken: Mapping[str, tuple[Any, Any]], weights: Weights
) -> Any:
    tree = plain(trainer.options)
    for key, (_, value) in taken.items():
        *sections, name = key.split(".")
        functools.reduce(dict.__getitem__, sections, tree)[name] = value
    try:
        return bind(type(trainer.options), tree, "options", Source(str(weights.path)))
    except ConfigError as error:
        raise DataError(f"{error}\nTo use another value, give it as an override.") from None


@contextlib.contextmanager
def _having(trainer: BaseTrainer, runtime: Runtime, options: Any) -> Iterator[None]:
    """Make again what the trainer had derived from its options, and later put it all back."""
    kind, config, before = type(trainer), trainer.config, dict(vars(trainer))
    own, config.options = config.options, options
    cached = [
        name
        for name in dir(kind)
        if isinstance(inspect.getattr_static(kind, name, None), functools.cached_property)
    ]
    derived = set(cached)
    try:
        for name in cached:
            vars(trainer).pop(name, None)
        if overrides(trainer, "__init__"):
            _initialise_again(trainer, runtime)
            derived |= {k for k, v in before.items() if not _is_same(v, vars(trainer).get(k))}
        yield
    finally:
        config.options = own
        for name in derived:
            vars(trainer).pop(name, None)
        vars(trainer).update({name: before[name] for name in derived if name in before})


def _initialise_again(trainer: BaseTrainer, runtime: Runtime) -> None:
    kind = type(trainer)
    if len(inspect.signature(kind).parameters) == 1:
        kind.__init__(trainer, copy.copy(trainer.config))
        attach(trainer, runtime)
    else:
        trainer.notify(
            f"{kind.__name__}.__init__ does not take just the config, so what it made has the "
            "config's values. If it uses those options, give the file's values as overrides.",
            "warning",
        )


def _is_same(old: Any, new: Any) -> bool:
    """Such an attribute is not put back, so that it keeps what the evaluation stores in it."""
    is_plain = isinstance(old, int | float | str | list | dict | set | None)
    return old is new or (is_plain and repr(old) == stable_repr(new))
