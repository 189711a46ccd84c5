"""Copy a value into a form that a checkpoint holds without pickled code, and build it again."""

import builtins
import contextlib
import enum
import functools
import itertools
import operator
import random
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robusttrain.data.references import is_library

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
CONTAINERS = (list, tuple, dict, set, frozenset, deque)
_PLAIN = frozenset({type(None), bool, int, float, str, bytes, torch.dtype})
_FACTORIES = (None, int, float, list, dict, set)
_KIND = "__kind__"


class Unsavable(Exception):
    """Its argument is the part of the value that is code, or a handle to something outside."""


def encode(
    value: Any, path_of: Callable[[Any], str | None], lenient: bool = False, clone: bool = True
) -> Any:
    """A deep copy made of tensors, arrays, numbers, text, lists and dicts.

    `path_of` names the objects that every start builds again, which are stored by that name.
    With `lenient`, a subclass of a container is stored as the plain container. Without `clone`,
    tensors and arrays share their memory with `value`.
    """

    def copy(value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if path := path_of(value):
            return _tagged("built", path)
        if isinstance(value, Tensor) and not (value.is_quantized or value.is_meta):
            tensor = value.detach().clone() if clone else value.detach()
            tensor = tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)
            if value.requires_grad and value.is_leaf:
                return _tagged("trainable", tensor, isinstance(value, nn.Parameter))
            return _tagged("frozen", tensor) if isinstance(value, nn.Parameter) else tensor
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            array = np.array(value) if clone else np.asarray(value)
            return array if isinstance(value, np.ndarray) else _tagged("scalar", array)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "UO":
            items = copy(np.asarray(value).ravel().tolist())
            return _tagged("array", items, value.dtype.str, value.shape, value.ndim > 0)
        if kind in (list, tuple):
            return kind(value) if _PLAIN.issuperset(map(type, value)) else kind(map(copy, value))
        if kind in (dict, OrderedDict, Counter) or (lenient and isinstance(value, Mapping)):
            name = kind.__name__ if kind in (OrderedDict, Counter) else "dict"
            versions = copy(getattr(value, "_metadata", None))  # read by load_state_dict
            return _tagged(name, copy(list(value)), copy(list(value.values())), versions)
        if kind is defaultdict and value.default_factory in _FACTORIES:
            factory = value.default_factory and value.default_factory.__name__
            return _tagged("defaultdict", copy(dict(value)), factory)
        if kind is deque:
            return _tagged("deque", copy(list(value)), value.maxlen)
        if kind in (set, frozenset):
            return _tagged(kind.__name__, copy(sorted(value, key=repr)))
        if kind is torch.Size:
            return _tagged("size", list(value))
        if kind is range:
            return _tagged("range", value.start, value.stop, value.step)
        if kind is torch.device or isinstance(value, PurePath):
            return _tagged("device" if kind is torch.device else "path", str(value))
        if kind in GENERATORS:
            return _tagged("generator", GENERATORS.index(kind), copy(generator_state(value)))
        if isinstance(value, enum.Enum) and "<" not in kind.__qualname__:
            return _tagged("enum", kind.__module__, kind.__qualname__, copy(value.value))
        if is_plain_object(value) and not lenient:
            return _tagged("object", kind.__module__, kind.__qualname__, copy(vars(value)))
        for base in (list, tuple, set) if lenient else ():
            if isinstance(value, base):
                return copy(base(value))
        raise Unsavable(value)

    return copy(value)


def decode(stored: Any, built: Mapping[str, Any], device: torch.device) -> Any:
    """A new value, which shares no memory with `stored`. KeyError if a built object is gone."""

    def build(stored: Any) -> Any:
        if isinstance(stored, Tensor):
            return stored.clone()
        if isinstance(stored, np.ndarray):
            return stored.copy()
        if type(stored) in (list, tuple):
            is_plain = _PLAIN.issuperset(map(type, stored))
            return type(stored)(stored if is_plain else map(build, stored))
        if type(stored) is not dict:
            return stored
        kind, parts = stored[_KIND], build(stored["parts"])
        if kind == "built":
            return built[parts[0]]
        if kind == "device":  # a rank may have another GPU now
            return device if parts[0].startswith("cuda") else torch.device(parts[0])
        return _BUILDERS[kind](*parts)

    return build(stored)


def fill(target: Any, value: Any) -> bool:
    """Give `target` the content of `value` in place, for others that hold it. False if it can't."""
    if isinstance(target, Tensor) and isinstance(value, Tensor):
        if (target.shape, target.dtype) == (value.shape, value.dtype):
            with torch.no_grad():
                target.copy_(value)
        else:
            target.data = value.detach()
    elif type(target) is not type(value) and (type(target), type(value)) != (defaultdict, dict):
        return False
    elif isinstance(target, np.ndarray) and target.shape == value.shape and target.flags.writeable:
        target[...] = value
    elif isinstance(target, dict | set | list | deque):
        target.clear()
        (target.update if isinstance(target, dict | set) else target.extend)(value)
    elif is_plain_object(target):
        return fill(vars(target), vars(value))
    elif isinstance(target, GENERATORS):
        _set_generator_state(target, generator_state(value))
    else:
        return False
    return True


def is_plain_object(value: Any) -> bool:
    """An instance that is nothing but its attributes, such as a meter or a record of the user's."""
    kind: Any = type(value)
    return _is_plain_class(kind)


def is_users_module(name: str) -> bool:
    has_file = bool(getattr(sys.modules.get(name), "__file__", None))
    return name == "__main__" or (has_file and not is_library(name))


@functools.lru_cache(maxsize=1024)
def _is_plain_class(kind: Any) -> bool:
    special = ("__new__", "__del__", "__slots__", "__getstate__", "__reduce__", "__getitem__")
    return kind is types.SimpleNamespace or (
        "<" not in kind.__qualname__
        and len(bases := kind.__mro__[:-1]) > 0
        and all(is_users_module(base.__module__) for base in bases)
        and not any(name in vars(base) for base in bases for name in special)
    )


def arrays_in(value: Any) -> Iterator[Any]:
    """The tensors and arrays inside plain containers."""
    if isinstance(value, Tensor | np.ndarray):
        yield value
    elif isinstance(value, CONTAINERS):
        items = list(value.values() if isinstance(value, dict) else value)
        if not _PLAIN.issuperset(map(type, items)):
            for item in items:
                yield from arrays_in(item)


def is_finite(stored: Any, depth: int = 8) -> bool:
    if isinstance(stored, Tensor):
        return stored.is_sparse or bool(stored.isfinite().all())
    if isinstance(stored, np.ndarray):
        return stored.dtype.kind != "f" or bool(np.isfinite(stored).all())
    if isinstance(stored, float):
        return stored == stored  # infinity is the usual start of a `best`
    stored = vars(stored) if is_plain_object(stored) else stored
    items = stored.values() if isinstance(stored, dict) else stored
    is_entered = depth and isinstance(stored, CONTAINERS)
    return not is_entered or all(is_finite(item, depth - 1) for item in items)


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, torch.Generator):
        return generator.device, generator.get_state()
    return generator.getstate()


def _set_generator_state(generator: Any, state: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state[1] if isinstance(generator, torch.Generator) else state)
    return generator


def _generator(index: int, state: Any) -> Any:
    kind: Any = GENERATORS[index]
    if kind is torch.Generator:
        return _set_generator_state(kind(state[0]), state)
    if kind is random.Random:
        return _set_generator_state(kind(), state)
    bits = {sub.__name__: sub for sub in np.random.BitGenerator.__subclasses__()}
    return _set_generator_state(kind(bits[state["bit_generator"]]()), state)


def _tagged(kind: str, *parts: Any) -> dict[str, Any]:
    return {_KIND: kind, "parts": parts}


def _mapping(kind: type) -> Callable[..., Any]:
    def build(keys: list[Any], values: list[Any], versions: Any) -> Any:
        mapping = kind(dict(zip(keys, values, strict=True)))
        if versions and kind is OrderedDict:
            mapping._metadata = versions
        return mapping

    return build


def _array(items: list[Any], dtype: str, shape: tuple[int, ...], is_array: bool) -> Any:
    array = np.fromiter(items, dtype, len(items)).reshape(shape)
    return array if is_array else array[()]


def _class_named(module: str, name: str, is_wanted: Callable[[type], bool]) -> Any:
    """Only from modules that are already imported: a checkpoint must not run code.

    A script is `__main__` when it is run, and has a name when it is imported.
    """
    for home in itertools.chain([module], filter(is_users_module, list(sys.modules))):
        with contextlib.suppress(AttributeError):
            kind = operator.attrgetter(name)(sys.modules.get(home))
            if isinstance(kind, type) and is_wanted(kind):
                return kind
    raise KeyError(name)


def _member(module: str, name: str, value: Any) -> Any:
    return _class_named(module, name, lambda kind: issubclass(kind, enum.Enum))(value)


def _object(module: str, name: str, attributes: dict[str, Any]) -> Any:
    kind = _class_named(module, name, _is_plain_class)
    vars(instance := kind.__new__(kind)).update(attributes)
    return instance


_BUILDERS: dict[str, Callable[..., Any]] = {
    "trainable": lambda tensor, is_parameter: (
        nn.Parameter(tensor) if is_parameter else tensor.requires_grad_()
    ),
    "frozen": lambda tensor: nn.Parameter(tensor, requires_grad=False),
    "scalar": lambda array: array[()],
    "array": _array,
    "dict": _mapping(dict),
    "OrderedDict": _mapping(OrderedDict),
    "Counter": _mapping(Counter),
    "defaultdict": lambda items, name: defaultdict(
        next(f for f in _FACTORIES if f is getattr(builtins, name or "None")), items
    ),
    "deque": deque,
    "set": set,
    "frozenset": frozenset,
    "size": torch.Size,
    "range": range,
    "path": Path,
    "generator": _generator,
    "enum": _member,
    "object": _object,
}
