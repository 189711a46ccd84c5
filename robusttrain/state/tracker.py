"""Tell which attributes have changed since the last look."""

import dataclasses
import operator
from collections.abc import Iterable, Iterator
from typing import Any

from robusttrain.data.objects import ARRAYS, SCALARS
from robusttrain.state.holders import MISSING, Holder, is_under
from robusttrain.state.probes import ChangeProbe, content_digest
from robusttrain.state.values import CONTAINERS, GENERATORS

Key = tuple[str, Any]  # a holder's path, and a name in it
_MOST_DATASETS = 256  # of the objects in a dataset, only the outermost are looked at in each step


@dataclasses.dataclass
class Change:
    before: Any  # the object that was there, which may since have changed in place
    is_hidden: bool = False  # only its content shows it, so the time of the change is unknown


class _Watched:
    def __init__(self, holder: Holder) -> None:
        self.holder = holder
        self.values: dict[str, Any] = {}
        self.probes: dict[str, ChangeProbe] = {}
        self.contents: dict[str, int] = {}


class Tracker:
    def __init__(self, ignored: set[int], is_data: bool) -> None:
        """`ignored` are the ids of tensors that are saved elsewhere."""
        self._ignored, self._is_data = ignored, is_data
        self._watched: dict[str, _Watched] = {}
        self._whole: ChangeProbe | None = None

    def add(self, holders: Iterable[Holder]) -> list[Key]:
        keys = []
        for holder in holders:
            while holder.path in self._watched:
                holder.path += "'"
            self._watched[holder.path] = watched = _Watched(holder)
            keys += [(holder.path, name) for name, _ in self._update(watched)]
            list(self._compare_contents(watched))
        self._whole = None
        return keys

    def remove(self, prefix: str) -> bool:
        gone = [path for path in self._watched if path.startswith(prefix)]
        gone = [path for path in gone if is_under(path, prefix)]
        for path in gone:
            del self._watched[path]
            self._whole = None
        return bool(gone)

    def read_content(self, key: Key) -> None:
        """So that the next deep scan has something to compare with."""
        watched = self._watched[key[0]]
        if key[1] in watched.probes:
            watched.contents[key[1]] = content_digest(watched.values[key[1]], self._ignored)

    def holder(self, key: Key) -> Holder | None:
        return watched.holder if (watched := self._watched.get(key[0])) else None

    def mutable_values(self) -> Iterator[tuple[Key, Any]]:
        for path, watched in self._watched.items():
            yield from (((path, name), watched.values[name]) for name in watched.probes)

    def scan(self, deep: bool) -> dict[Key, Change]:
        changes: dict[Key, Change] = {}
        if deep or self._whole is None or self._whole.has_changed():
            every = list(self._watched.values())
            for watched in every:
                for name, before in self._update(watched):
                    changes[watched.holder.path, name] = Change(before)
            every = every[:_MOST_DATASETS] if self._is_data else every
            probes = [probe for watched in every for probe in watched.probes.values()]
            self._whole = ChangeProbe.joined((watched.holder.values for watched in every), probes)
        for path, watched in self._watched.items() if deep else ():
            for name in self._compare_contents(watched):
                changes[path, name] = Change(watched.values[name], is_hidden=True)
        return changes

    def _update(self, watched: _Watched) -> list[tuple[str, Any]]:
        """The names that have changed, each with its old value."""
        old, new = watched.values, dict(watched.holder.values.items())
        names = [name for name, probe in watched.probes.items() if probe.has_changed()]
        if old.keys() != new.keys() or not all(map(operator.is_, old.values(), new.values())):
            names += [
                name
                for name in {**old, **new}
                if name not in names
                and not _is_same(old.get(name, MISSING), new.get(name, MISSING))
                and isinstance(name, str)
                and watched.holder.is_tracked(name)
            ]
        watched.values = new
        for name in names:
            watched.probes.pop(name, None)
            watched.contents.pop(name, None)
            if isinstance(value := new.get(name), CONTAINERS + ARRAYS + GENERATORS):
                probe = ChangeProbe().add(value, self._ignored, not self._is_data)
                if probe or not isinstance(value, tuple) or any(map(_is_array, value)):
                    watched.probes[name] = probe.remember()
        return [(name, old.get(name, MISSING)) for name in names]

    def _compare_contents(self, watched: _Watched) -> Iterator[str]:
        for name in watched.probes:
            before = watched.contents.get(name)
            watched.contents[name] = now = content_digest(watched.values[name], self._ignored)
            if before not in (None, now):
                yield name


def _is_array(value: Any) -> bool:
    return isinstance(value, ARRAYS)


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and isinstance(new, SCALARS) and old == new)
