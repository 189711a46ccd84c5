"""Seed the random generators that a dataset owns, as the global ones are seeded."""

import pickle
import random
import types
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from robusttrain.data.objects import attributes
from robusttrain.data.references import References
from robusttrain.data.seeding import global_generators, mix

_KINDS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_MOST_FALSE_ALARMS = 8
_MOST_REMEMBERED = 10_000

# The state that each generator was first found in, by its id. Datasets may share a generator.
_origins: dict[int, tuple[Any, int]] = {}

Probe = tuple[str, Callable[[], Any], Any]  # a path, a way to read it, and what it held


class OwnGenerators:
    """Each has its own stream, which its path decides: it is the same in every process."""

    def __init__(self, dataset: Any, collate: Any) -> None:
        self._roots = {"dataset": dataset, "collate": collate}
        self._found: dict[str, Any] = {}
        self._just_made: set[str] = set()
        self._made_for_each_read: set[str] = set()  # the dataset chooses their seeds itself
        self._false_alarms: Counter[str] = Counter()
        self._search()

    def seed(self, seed: int) -> None:
        for generator, stream in self._streams:
            _seed(generator, mix(seed, stream))

    def find_new(self) -> bool:
        """Whether a generator has appeared. It is cheap unless an attribute has been replaced."""
        changed = [path for path, read, value in self._probes if read() is not value]
        changed += [path for path, items, size in self._sizes if len(items) != size]
        earlier, just_made, self._just_made = self._found, self._just_made, set()
        if not changed:
            return False
        self._search()
        new = {path for path, one in self._found.items() if earlier.get(path) is not one}
        if new & just_made:
            self._made_for_each_read |= new & just_made
            self._search()
        self._just_made = new - just_made
        if not new:
            self._false_alarms.update(changed)
        return bool(self._just_made)

    def accept_new(self) -> None:
        """Take in the generators that were made between two reads."""
        self.find_new()
        self._just_made.clear()

    def _search(self) -> None:
        references = References(self._roots)
        objects, shared = references.objects, global_generators()
        self._found = {
            path: value
            for path, value in objects.items()
            if isinstance(value, _KINDS) and not isinstance(value, random.SystemRandom)
            if path not in self._made_for_each_read and not any(value is one for one in shared)
        }
        self._streams = list(_streams(self._found, objects))
        self._probes = [probe for probe in _probes(references) if self._is_watched(probe[0])]
        containers = {
            path: value if type(value) in (dict, list) else attributes(value)
            for path, value in objects.items()
            if self._is_watched(path) and (path[-1] != "]" or attributes(value))  # not each label
        }
        self._sizes = [(path, items, len(items)) for path, items in containers.items()]

    def _is_watched(self, path: str) -> bool:
        """A cache changes all the time, and would start a new search at every batch."""
        return self._false_alarms[path] < _MOST_FALSE_ALARMS


def _streams(found: dict[str, Any], objects: dict[str, Any]) -> Iterator[tuple[Any, int]]:
    """Generators that start alike stay alike, as for an image and its mask.

    albumentations gives its `seed` to every transform. So there, only the transforms that match
    in two pipelines stay alike.
    """
    first_paths: dict[Any, str] = {}
    counts: Counter[Any] = Counter()
    for path, generator in found.items():
        owner, role = type(objects.get(path.rpartition(".")[0])), None
        if hasattr(owner, "set_random_seed"):
            counts[place := (path.partition(".transforms[")[0], owner, type(generator))] += 1
            role = owner, counts[place]
        first = first_paths.setdefault((_origin(generator), role), path)
        yield generator, zlib.crc32(first.encode(errors="replace"))


def _origin(generator: Any) -> int:
    if id(generator) not in _origins:
        if len(_origins) == _MOST_REMEMBERED:
            del _origins[next(iter(_origins))]
        _origins[id(generator)] = generator, hash(pickle.dumps(_state(generator)))
    return _origins[id(generator)][1]


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    return random.Random.getstate(generator)


def _seed(generator: Any, seed: int) -> None:
    """In place, since transforms may hold it under several names."""
    if isinstance(generator, random.Random):
        random.Random.seed(generator, seed)
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.RandomState):
        try:
            generator.seed(seed >> 32)
        except TypeError:  # it was made from another bit generator than the Mersenne Twister
            generator.set_state(dict(type(generator._bit_generator)(seed).state))
    elif type(bits := generator.bit_generator) is np.random.PCG64:  # the default, made quick
        state: Any = {"state": seed * (2**64 + 1), "inc": seed << 1 | 1}
        bits.state = {"bit_generator": "PCG64", "state": state, "has_uint32": 0, "uinteger": 0}
    else:
        bits.state = type(bits)(seed).state


def _probes(references: References) -> Iterator[Probe]:
    """The places where a generator may appear: those that hold None, or an object."""
    known = {id(None), *map(id, references.objects.values())}
    places: list[tuple[str, Callable[[], Any]]] = [
        (path, partial(namespace.get, name)) for path, namespace, name in references.variables
    ]
    for path, value in references.objects.items():
        if isinstance(value, types.FunctionType):
            cells = enumerate(value.__closure__ or ())
            places += [(f"{path}.{n}", partial(_contents, cell)) for n, cell in cells]
        elif not isinstance(value, types.ModuleType | type):
            items: Any = value if type(value) is dict and path[-1] != "]" else attributes(value)
            places += [(f"{path}.{name}", partial(items.get, name)) for name in items]
            slots = getattr(type(value), "__slots__", ())
            places += [(f"{path}.{name}", partial(getattr, value, name, None)) for name in slots]
    for path, read in places:
        if id(value := read()) in known:
            yield path, read, value


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # it is still empty
        return None
