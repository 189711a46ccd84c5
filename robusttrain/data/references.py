"""What a dataset can reach: its attributes, and the globals and class attributes of its code."""

import functools
import logging
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from robusttrain.data.objects import ARRAYS, SCALARS, children

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_LEAVES = SCALARS + ARRAYS


class References:
    """Like `objects.reachable`, but it also follows the user's code.

    Of a module or a trainer, it follows only the names that this code mentions. The rest is not
    the dataset's: a generator that the losses draw from, for example.
    """

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.objects: dict[str, Any] = {}
        self.variables: list[tuple[str, Mapping[str, Any], str]] = []  # path, namespace and name
        self._queue = deque(roots.items())
        self._seen: set[int] = set()
        self._mentioned: set[str] = set()
        self._namespaces: list[tuple[str, Mapping[str, Any], set[str]]] = []
        while self._queue:
            while self._queue:
                self._visit(*self._queue.popleft())
            for path, namespace, followed in self._namespaces:
                names = (self._mentioned - followed).intersection(namespace)
                followed |= names
                self._follow(path, namespace, names)

    def _visit(self, path: str, value: Any) -> None:
        if issubclass(type(value), _LEAVES) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        self.objects[path] = value
        if isinstance(value, types.ModuleType):
            if not is_library(value.__name__):
                self._namespaces.append((path, vars(value), set()))
        elif is_trainer(value):
            self._namespaces.append((path, vars(value), set()))
            self._namespaces += [(path, vars(base), set()) for base in _own_bases(type(value))]
        elif isinstance(value, type):
            for base in _own_bases(value):
                self._follow(f"{path}.{base.__name__}", vars(base), set(vars(base)) - {"__init__"})
        elif not isinstance(value, logging.Logger):  # it leads to all other loggers
            self._queue.extend((path + label, child) for label, child in children(value))
            self._queue.extend((path + label, code) for label, code in _code_of(value))
            if isinstance(value, types.FunctionType) and not is_library(value.__module__):
                names = names_in(value.__code__)
                self._mentioned |= names
                self._follow(path, value.__globals__, names.intersection(value.__globals__))

    def _follow(self, path: str, namespace: Mapping[str, Any], names: Any) -> None:
        for name in sorted(names):  # the order of a class's names changes when it is pickled
            self.variables.append((f"{path}.{name}", namespace, name))
            self._queue.append((f"{path}.{name}", namespace[name]))


def is_trainer(value: Any) -> bool:
    """By name, since this layer cannot import the class."""
    return any(base.__name__ == "BaseTrainer" for base in type(value).__mro__)


def is_library(module: str | None) -> bool:
    if module == "__main__" or (module and module not in sys.modules):
        return False
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    is_installed = "-packages" in file or file.startswith(_LIBRARIES)
    return not file or is_installed or str(module).startswith("robusttrain.")


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> frozenset[str]:
    """The globals and attributes that this code, or a function inside it, mentions."""
    inner = (names_in(one) for one in code.co_consts if isinstance(one, types.CodeType))
    return frozenset(code.co_names).union(*inner)


def _own_bases(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if not is_library(base.__module__)]


def _code_of(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, types.MethodType | staticmethod | classmethod):
        yield ".__func__", value.__func__
    elif isinstance(value, property):
        yield ".fget", value.fget
    elif isinstance(value, types.FunctionType):
        yield ".__kwdefaults__", value.__kwdefaults__
    else:
        yield ".__class__", type(value)
