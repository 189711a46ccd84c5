"""Find the objects inside a user's object, however deep: wrappers, transforms, generators."""

import contextlib
import functools
import logging
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

SCALARS = (type(None), bool, int, float, complex, str, bytes, range, PurePath, np.generic)
ARRAYS = (torch.Tensor, np.ndarray)
_OPAQUE = (type, types.ModuleType, logging.Logger)
_LONG = 256  # a longer container holds the samples, unless it holds datasets or modules


def reachable(
    root: Any,
    name: str,
    is_skipped: Callable[[Any], bool] = lambda value: False,
    is_entered: Callable[[Any], bool] = lambda value: True,
) -> Iterator[tuple[str, Any]]:
    """Each object once, under its shortest path, such as `dataset.transform.transforms[2]`.

    The order depends only on how the objects were built, so it is the same in every process.
    """
    seen, queue = {id(root): root}, deque([(name, root)])
    while queue:
        path, value = queue.popleft()
        yield path, value
        for label, child in children(value) if is_entered(value) else ():
            is_leaf = isinstance(child, SCALARS + ARRAYS + _OPAQUE)
            if not is_leaf and id(child) not in seen and not is_skipped(child):
                seen[id(child)] = child
                queue.append((path + label, child))


def children(value: Any) -> Iterator[tuple[str, Any]]:
    """What `value` holds directly, without running any of its code."""
    if isinstance(value, dict):
        if _is_worth_searching(dict.values(value)):
            for position, (key, item) in enumerate(list(dict.items(value))):
                yield f"[{key!r}]" if isinstance(key, SCALARS) else f"[#{position}]", item
    elif isinstance(value, list | tuple | deque):
        if _is_worth_searching(value):
            yield from ((f"[{position}]", item) for position, item in enumerate(value))
    elif isinstance(value, functools.partial):
        yield from ((f".{name}", getattr(value, name)) for name in ("func", "args", "keywords"))
    elif isinstance(value, types.MethodType | types.BuiltinMethodType):
        yield ".__self__", value.__self__
    elif isinstance(value, types.FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # a cell that is still empty
                yield f".<{name}>", cell.cell_contents
        yield ".__defaults__", value.__defaults__
    for name, item in list(attributes(value).items()):
        if name == "_modules" and isinstance(value, torch.nn.Module):
            yield from ((f".{child}", module) for child, module in item.items())
        else:
            yield f".{name}", item
    for kind in type(value).__mro__ if hasattr(type(value), "__slots__") else ():
        for name, slot in vars(kind).items():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    yield f".{name}", slot.__get__(value)


def attributes(value: Any) -> Mapping[str, Any]:
    """The object's own `__dict__`. A wrapper's `__getattr__` is not asked."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found if isinstance(found, dict) else {}


def _is_worth_searching(items: Any) -> bool:
    return len(items) <= _LONG or isinstance(next(iter(items)), Dataset | torch.nn.Module)
