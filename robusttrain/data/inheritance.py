"""Settings that a forked DataLoader worker would inherit, and that pickling a dataset leaves out.

These are the small, plain attributes of the user's classes and modules, Pillow's options and
plugins, the environment, the import path and the working folder.
"""

import contextlib
import functools
import importlib
import os
import pickle
import sys
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

import cloudpickle
import numpy as np
import torch

from robusttrain.data.references import is_library

_MOST_ITEMS = 10_000
_PILLOW = {"PIL.ImageFile": "LOAD_TRUNCATED_IMAGES", "PIL.Image": "MAX_IMAGE_PIXELS"}

# A module's name, the path to a class in it (empty for the module itself), and the attributes.
Setting = tuple[str, list[str], dict[str, Any]]


def pack_settings(classes: Iterable[type], receiver_knows_main: bool) -> bytes:
    """A pickled pair: the argument of `inherit_process`, and that of `inherit`."""
    folder = None
    with contextlib.suppress(OSError):  # it has been deleted
        folder = os.getcwd()
    settings = _settings_of(classes, receiver_knows_main), _pillow_plugins()
    return pickle.dumps(((dict(os.environ), sys.path, folder), settings))


def inherit_process(process: tuple[dict[str, str], list[str], str | None]) -> None:
    environment, sys.path[:], folder = process
    os.environ.update(environment)
    with contextlib.suppress(OSError):
        os.chdir(folder or ".")


def inherit(inherited: tuple[list[Setting], list[bytes]]) -> None:
    settings, plugins = inherited
    for module, path, attributes in settings:
        for name, value in attributes.items():
            with contextlib.suppress(AttributeError, TypeError, ImportError):  # as on an Enum
                holder = functools.reduce(getattr, path, importlib.import_module(module))
                setattr(holder, name, value)
    for plugin in plugins:
        with contextlib.suppress(Exception):  # the rank then reads those images itself
            register, arguments = pickle.loads(plugin)
            register(*arguments)


def _pillow_plugins() -> list[bytes]:
    """The calls that registered formats and decoders other than Pillow's own."""
    pillow: Any = sys.modules.get("PIL.Image")
    if not pillow:
        return []
    calls = [(pillow.register_open, (name, *entry)) for name, entry in pillow.OPEN.items()]
    calls += [(pillow.register_decoder, entry) for entry in pillow.DECODERS.items()]
    plugins = []
    for call in calls:
        if not str(getattr(call[1][1], "__module__", "")).startswith("PIL."):
            with contextlib.suppress(Exception):
                plugins.append(cloudpickle.dumps(call))
    return plugins


def _settings_of(classes: Iterable[type], receiver_knows_main: bool) -> list[Setting]:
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
