"""Describe the values that a trainer holds, however deep: they explain a difference."""

import inspect
import itertools
import sys
import types
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from robusttrain.data.objects import ARRAYS, SCALARS, children, reachable
from robusttrain.data.references import is_library
from robusttrain.engine.base_trainer import callbacks_of
from robusttrain.verify.fingerprints import fingerprints_in

_MOST_OBJECTS = 20_000
_LARGEST_ARRAY = 2**20
_MODULE_INTERNALS = frozenset(f".{name}" for name in vars(nn.Module())) - {".training"}


def held_objects(trainer: Any) -> Iterator[tuple[str, Any]]:
    """Those inside the trainer, its model, its own classes and the globals of their files."""
    roots = {"model": trainer.model, "self": trainer, "callbacks": callbacks_of(trainer)}
    for kind in type(trainer).__mro__:
        module = sys.modules.get(kind.__module__)
        if module and _is_users(module):
            roots |= {name: value for name, value in vars(module).items() if name[:2] != "__"}
    for name, value in list(roots.items()):
        if isinstance(value, type) and _is_users(sys.modules.get(value.__module__)):
            roots |= {f"{name}.{k}": v for k, v in vars(value).items() if k[:2] != "__"}
    kept = {k: v for k, v in roots.items() if not isinstance(v, type | types.ModuleType)}
    found = reachable(types.SimpleNamespace(**kept), "", _is_machinery)
    return itertools.islice(found, _MOST_OBJECTS)


def outside_modules(trainer: Any) -> dict[nn.Module, str]:
    """The modules that are no part of the model, such as a teacher or a criterion."""
    inside = set(trainer.model.modules())
    found = ((path, one) for path, one in held_objects(trainer) if isinstance(one, nn.Module))
    return {module: path[1:] for path, module in found if module not in inside}


def describe_attributes(trainer: Any) -> dict[str, str]:
    stored = {id(value) for value in trainer.model.state_dict(keep_vars=True).values()}
    found = {}
    for path, holder in held_objects(trainer):
        inside = dict(children(holder))
        if isinstance(holder, nn.Module):
            inside = {k: v for k, v in inside.items() if k not in _MODULE_INTERNALS}
            for name, tensor in (holder._parameters | holder._buffers).items():
                inside[f".{name}"] = tensor
                if isinstance(tensor, nn.Parameter):
                    inside[f".{name}.requires_grad"] = tensor.requires_grad
        elif inspect.isgenerator(holder) and holder.gi_frame:
            inside = {f".<{k}>": v for k, v in holder.gi_frame.f_locals.items()}
        for label, value in inside.items():
            if id(value) not in stored and (text := _describe(value)):
                found[(path + label)[1:]] = text
    return found


def _describe(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.5g}"  # rounding is no news
    if isinstance(value, (*SCALARS, itertools.count)) or _is_size(value):
        return repr(value)[:60]
    if isinstance(value, list | set | dict):
        return f"a {type(value).__name__} of {len(value)}"
    if isinstance(value, ARRAYS) and np.prod(value.shape) <= _LARGEST_ARRAY:
        if isinstance(value, torch.Tensor) and (value.is_meta or nn.parameter.is_lazy(value)):
            return ""
        values = fingerprints_in(value)[""].values
        if values.size == 1:
            return f"{values.item():.5g}"
        return f"an array with a norm near {np.linalg.norm(values):.5g}"
    return ""


def _is_size(value: Any) -> bool:
    """Such as a kernel's. Equal ones may be one object at one start, and several at the next."""
    return type(value) is tuple and all(type(item) is int for item in value)


def _is_users(module: Any) -> bool:
    return bool(getattr(module, "__file__", None)) and not is_library(module.__name__)


def _is_machinery(value: Any) -> bool:
    if type(value) in (dict, OrderedDict, set) and not value:  # each module has a dozen
        return True
    if _is_size(value):
        return True
    module = value.__module__ if inspect.isfunction(value) else type(value).__module__
    ours = ("robusttrain.engine", "robusttrain.config", "robusttrain.verify", "robusttrain.dist")
    return str(module).startswith((*ours, "torch.optim", "threading", "multiprocessing"))
