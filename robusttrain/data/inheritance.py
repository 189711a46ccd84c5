"""Settings that a forked DataLoader worker would inherit, and that pickling a dataset leaves out.

These are the small, plain attributes of the user's classes and modules, and Pillow's options.
"""

import contextlib
import functools
import importlib
import sys
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from robusttrain.data.references import is_library

_MOST_ITEMS = 10_000
_PILLOW = {"PIL.ImageFile": "LOAD_TRUNCATED_IMAGES", "PIL.Image": "MAX_IMAGE_PIXELS"}

# A module's name, the path to a class in it (empty for the module itself), and the attributes.
Setting = tuple[str, list[str], dict[str, Any]]


def settings_of(classes: Iterable[type], receiver_knows_main: bool) -> list[Setting]:
    own = {
        base
        for kind in classes
        for base in kind.__mro__
        if _is_users(base.__module__) and "<" not in base.__qualname__
        if receiver_knows_main or base.__module__ != "__main__"  # else it is pickled by value
    }
    settings: list[Setting] = [
        (module, [], {name: getattr(sys.modules[module], name)})
        for module, name in _PILLOW.items()
        if module in sys.modules
    ]
    settings += [(name, [], _plain(sys.modules[name])) for name in {k.__module__ for k in own}]
    return settings + [(k.__module__, k.__qualname__.split("."), _plain(k)) for k in own]


def inherit(settings: list[Setting]) -> None:
    for module, path, attributes in settings:
        for name, value in attributes.items():
            with contextlib.suppress(AttributeError, TypeError, ImportError):  # as on an Enum
                holder = functools.reduce(getattr, path, importlib.import_module(module))
                setattr(holder, name, value)


def _is_users(module: str) -> bool:
    return bool(getattr(sys.modules.get(module), "__file__", None)) and not is_library(module)


def _plain(holder: Any) -> dict[str, Any]:
    attributes = vars(holder).items()
    return {name: value for name, value in attributes if name[:2] != "__" and _is_plain(value, 3)}


def _is_plain(value: Any, depth: int) -> bool:
    if type(value) is torch.Tensor:
        return value.is_cpu and value.numel() <= _MOST_ITEMS
    if type(value) is np.ndarray:
        return value.dtype.kind in "biuf" and value.size <= _MOST_ITEMS
    if type(value) in (list, tuple, set, dict):
        items = [*value, *value.values()] if type(value) is dict else value
        fits = depth > 0 and len(value) <= _MOST_ITEMS
        return fits and all(_is_plain(item, depth - 1) for item in items)
    return type(value) in (bool, int, float, str, type(None)) or isinstance(value, PurePath)
