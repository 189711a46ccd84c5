"""The places where users keep state: attributes of their objects, classes and modules."""

import dataclasses
import functools
import multiprocessing.process
import operator
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import Dataset, Sampler

from robusttrain.data.objects import attributes, reachable
from robusttrain.data.references import names_in
from robusttrain.state.values import CONTAINERS, GENERATORS, is_users_module

MISSING: Any = object()
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
_FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial)
_RUNNING = (threading.Thread, multiprocessing.process.BaseProcess)
_METHODS = (types.FunctionType, staticmethod, classmethod)
_TRAINER_INTERNALS = ("_runtime", "_config")


@dataclasses.dataclass(eq=False)
class Holder:
    """Named values that can be read in one call and written by name."""

    path: str
    owner: Any
    values: Mapping[str, Any]
    is_tracked: Callable[[str], bool] = lambda name: True
    setter: Callable[[str, Any], None] | None = None

    def put(self, name: str, value: Any) -> None:
        """Without `__setattr__`, which a frozen dataclass or a module may refuse."""
        if self.setter:
            self.setter(name, value)
        elif value is MISSING:
            self.values.pop(name, None)  # type: ignore[attr-defined]
        else:
            self.values[name] = value  # type: ignore[index]

    def is_cache(self, name: str) -> bool:
        return isinstance(getattr(type(self.owner), name, None), functools.cached_property)


class _View(Mapping[str, Any]):
    """Values that are in no `__dict__`."""

    def __init__(self, names: Iterable[str], read: Callable[[], Iterable[Any]]) -> None:
        self._names, self._read = list(names), read

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, name: str) -> Any:
        return dict(self.items())[name]

    def values(self) -> Any:
        return self._read()

    def items(self) -> Any:
        return zip(self._names, self._read(), strict=True)


class Finder:
    """Finds each holder once, under a path that is the same at every start."""

    def __init__(
        self, trainer: Any, model: nn.Module, ignored: Iterable[Any], callbacks: Iterable[Any]
    ) -> None:
        self._trainer, self._model = trainer, model
        self._callbacks = {id(one): one for one in callbacks}
        self._package = type(trainer).__module__.partition(".")[0]
        self._seen: dict[Any, Any] = {id(value): value for value in (trainer, model, *ignored)}
        self._seen |= {id(v): v for v in map(vars(trainer).get, _TRAINER_INTERNALS)}
        self._seen |= self._callbacks  # each is found under its own path, whoever else holds it
        self._own_modules: set[nn.Module] = set()
        self.objects: dict[str, Any] = {}  # all that was found, opaque objects too

    def find(self, root: Any, path: str, only_new: bool = False) -> list[Holder]:
        if only_new and self.is_known(root):
            return []
        self._own_modules = set(self._model.modules())
        found: list[tuple[str, Any]] = []

        def is_entered(value: Any) -> bool:
            return isinstance(value, CONTAINERS + _FUNCTIONS) or self.holds_state(value)

        for place, value in reachable(root, path, self.is_known, is_entered):
            if not isinstance(value, CONTAINERS + GENERATORS):
                self._seen[id(value)] = self.objects[place] = value
                found += [(place, value)] * self.holds_state(value)
        holders = [holder for place, value in found for holder in self._holders_of(place, value)]
        holders += _trainable_flags(path, found)
        kinds = dict.fromkeys(kind for _, value in found for kind in type(value).__mro__)
        for kind in kinds:
            if self._is_users(kind.__module__) and id(kind) not in self._seen:
                self._seen[id(kind)] = kind
                holders += self._shared_by_instances(kind)
        return holders

    def is_known(self, value: Any) -> bool:
        return id(value) in self._seen

    def ids_under(self, prefix: str) -> set[int]:
        return {id(value) for path, value in self.objects.items() if is_under(path, prefix)}

    def forget(self, prefix: str) -> None:
        """Let go of the objects under this path, which have been replaced."""
        for path in [path for path in self.objects if is_under(path, prefix)]:
            self._seen.pop(id(self.objects.pop(path)), None)

    def holds_state(self, value: Any) -> bool:
        """A library's writers, pools and files are left alone: their insides cannot be put back."""
        known = nn.Module, Dataset, Sampler, types.SimpleNamespace
        if value is self._trainer or isinstance(value, known):
            return True
        if id(value) in self._callbacks:  # it may come from a library
            return True
        if isinstance(value, (*_FUNCTIONS, *_RUNNING, Optimizer)):
            return False
        home = type(value).__module__
        is_library = home.partition(".")[0] not in sys.stdlib_module_names
        own = attributes(value).values()
        is_meter = bool(own) and all(isinstance(item, int | float | str) for item in own)
        is_config = home.startswith(("argparse", "robusttrain.vision", "robusttrain.config"))
        return is_config or (is_library and (callable(value) or is_meter)) or self._is_users(home)

    def names_in_steps(self) -> set[str]:
        """The attributes that the code of a step mentions, through the user's own methods."""
        kinds = [kind for kind in self._seen.values() if isinstance(kind, type)]
        names = ["compute_losses", "count_items", "on_before_optimizer_step", "on_step_end"]
        for name in names:
            for method in (vars(kind).get(name) for kind in kinds):
                if isinstance(method, types.FunctionType):
                    names += sorted(names_in(method.__code__) - {*names})
        return set(names)

    def _is_users(self, name: str) -> bool:
        package = name.partition(".")[0]
        return is_users_module(name) or package == self._package != "robusttrain"

    def _holders_of(self, path: str, value: Any) -> Iterator[Holder]:
        own = attributes(value)
        if isinstance(value, torch.jit.ScriptModule):  # its mode is kept outside Python
            view = _View(["training"], lambda: [value.training])
            yield Holder(path, value, view, setter=value.__setattr__)
            tensors = {
                **dict(value.named_parameters("", False)),
                **dict(value.named_buffers("", False)),
            }
            yield Holder(
                f"{path}._parameters", value, {} if value in self._own_modules else tensors
            )
        elif isinstance(value, nn.Module) and type(own.get("_buffers")) is dict:
            yield from self._holders_of_module(path, value)
        elif value is self._trainer:
            yield Holder(path, value, own, lambda name: name not in _TRAINER_INTERNALS)
        else:
            yield Holder(path, value, own)
        slots = {
            name: slot
            for kind in type(value).__mro__
            for name, slot in vars(kind).items()
            if isinstance(slot, types.MemberDescriptorType) and "__slots__" in vars(kind)
        }
        if slots:
            view = _View(slots, lambda: [getattr(value, name, MISSING) for name in slots])
            yield Holder(f"{path}.", value, view, setter=lambda n, v: slots[n].__set__(value, v))

    def _holders_of_module(self, path: str, module: nn.Module) -> Iterator[Holder]:
        def is_attribute(name: str) -> bool:
            # Pruning and the old weight_norm compute `weight` again in each forward pass.
            is_derived = {f"{name}_orig", f"{name}_v"} & module._parameters.keys()
            is_sync_bn = name == "forward" and isinstance(module, nn.modules.batchnorm._BatchNorm)
            return name not in _MODULE_INTERNALS and not (is_derived or is_sync_bn)

        def set_unsaved_buffer(name: str, tensor: Any) -> None:
            if tensor is MISSING:
                module._buffers.pop(name, None)
            else:
                module._buffers[name] = tensor
                module._non_persistent_buffers_set.add(name)

        yield Holder(path, module, vars(module), is_attribute)
        if module in self._own_modules:  # its parameters and saved buffers are in the checkpoint
            unsaved = module._non_persistent_buffers_set.__contains__
            yield Holder(f"{path}._buffers", module, module._buffers, unsaved, set_unsaved_buffer)
        else:
            yield Holder(f"{path}._buffers", module, module._buffers)
            yield Holder(f"{path}._parameters", module, module._parameters)

    def _shared_by_instances(self, kind: type) -> list[Holder]:
        """The class's attributes, and the globals that its methods use."""

        def is_plain(name: str) -> bool:
            return not name.startswith(("__", "_abc_"))

        def set_on_class(name: str, value: Any) -> None:
            delattr(kind, name) if value is MISSING else setattr(kind, name, value)

        holders = [Holder(kind.__qualname__, kind, vars(kind), is_plain, set_on_class)]
        for name, value in list(vars(kind).items()):
            if is_plain(name) and self._is_root(value):
                holders += self.find(value, f"{kind.__qualname__}.{name}")
        for namespace, names in self._globals_used_by(vars(kind).values()):
            for name in sorted(names):
                if (id(namespace), name) not in self._seen:
                    self._seen[id(namespace), name] = namespace
                    holders.append(_global(namespace, name))
                    if self._is_root(value := namespace.get(name)):
                        holders += self.find(value, name)
        return holders

    def _is_root(self, value: Any) -> bool:
        is_code = isinstance(value, (type, types.ModuleType, *_FUNCTIONS))
        holds = isinstance(value, CONTAINERS) or self.holds_state(value)
        return holds and not is_code and not self.is_known(value)

    def _globals_used_by(self, members: Iterable[Any]) -> list[tuple[dict[str, Any], set[str]]]:
        """Only those that the code names: a notebook's other variables are not the run's state."""
        used: dict[int, tuple[dict[str, Any], set[str]]] = {}
        queue = [getattr(m, "__func__", m) for m in members if type(m) in _METHODS]
        for function in queue:
            names = names_in(function.__code__) if hasattr(function, "__code__") else frozenset()
            spaces = [function.__globals__] if names else []
            for space in spaces:
                for name in sorted(names & space.keys()):
                    value = space[name]
                    if isinstance(value, types.ModuleType):
                        is_new = not any(vars(value) is other for other in spaces)
                        spaces += [vars(value)] * (is_new and self._is_users(value.__name__))
                    elif isinstance(value, types.FunctionType):
                        is_users = self._is_users(value.__module__ or "")
                        queue += [value] * (is_users and value not in queue)
                    elif not isinstance(value, type) and not name.startswith("__"):
                        used.setdefault(id(space), (space, set()))[1].add(name)
        return list(used.values())


def is_under(path: str, prefix: str) -> bool:
    return path.startswith(prefix) and path[len(prefix) : len(prefix) + 1] in ("", ".", "[")


def _global(namespace: dict[str, Any], name: str) -> Holder:
    """The path has no module in it: a script's is `__main__` only when it is run."""
    view = _View([name], lambda: [namespace.get(name, MISSING)])
    setter = Holder("", namespace, namespace).put
    return Holder(f"global {name}", namespace, view, name.__eq__, setter)


def _trainable_flags(root: str, found: list[tuple[str, Any]]) -> list[Holder]:
    parameters = {
        f"{path}.{name}": parameter
        for path, module in found
        if isinstance(module, nn.Module)
        for name, parameter in module.named_parameters(recurse=False)
    }
    read, tensors = operator.attrgetter("requires_grad"), list(parameters.values())
    view = _View(parameters, lambda: map(read, tensors))

    def set_flag(name: str, flag: bool) -> None:
        parameters[name].requires_grad_(flag)

    return [Holder(f"{root}.requires_grad", None, view, setter=set_flag)] if parameters else []
