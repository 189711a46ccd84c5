"""Tell which attributes have changed since the last look."""

import dataclasses
import operator
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from robusttrain.data.objects import ARRAYS, SCALARS
from robusttrain.state.holders import MISSING, Holder, is_under
from robusttrain.state.probes import ChangeProbe, content_digest
from robusttrain.state.values import CONTAINERS, GENERATORS, is_plain_object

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
        self.muted: set[str] = set()  # only deep scans look at them


class Tracker:
    def __init__(self, ignored: set[int], is_data: bool, thorough: Collection[str] = ()) -> None:
        """`ignored` are the ids of objects that are watched or saved elsewhere."""
        self._ignored, self._is_data, self._thorough = ignored, is_data, thorough
        self._watched: dict[str, _Watched] = {}
        self._restless: list[_Watched] = []  # those that have changed lately are read one by one
        self._still: ChangeProbe | None = None  # all the others, in one quick look

    def add(self, holders: Iterable[Holder]) -> list[Key]:
        keys = []
        for holder in holders:
            while holder.path in self._watched:
                holder.path += "'"
            self._watched[holder.path] = watched = _Watched(holder)
            keys += [(holder.path, name) for name, _ in self._update(watched)]
            list(self._compare_contents(watched))
        self._still = None
        return keys

    def remove(self, prefix: str) -> None:
        for path in [path for path in self._watched if is_under(path, prefix)]:
            del self._watched[path]
            self._still, self._restless = None, []

    def read_content(self, key: Key) -> None:
        """So that the next deep scan has something to compare with."""
        watched = self._watched[key[0]]
        if key[1] in watched.probes:
            watched.contents[key[1]] = content_digest(watched.values[key[1]], self._ignored)

    def refresh(self, key: Key, mute: bool = False) -> None:
        """Take the attribute as it is now."""
        watched, name = self._watched[key[0]], key[1]
        watched.muted.update([name] * mute)
        watched.contents.pop(name, None)
        self._probe(watched, name)
        self._still = None

    def holder(self, key: Key) -> Holder | None:
        return watched.holder if (watched := self._watched.get(key[0])) else None

    def mutable_values(self) -> Iterator[tuple[Key, Any]]:
        for path, watched in self._watched.items():
            yield from (((path, name), watched.values[name]) for name in watched.probes)

    def scan(self, deep: bool) -> dict[Key, Change]:
        changes: dict[Key, Change] = {}
        looks_at_all = deep or self._still is None or self._still.has_changed()
        restless = []
        for watched in list(self._watched.values()) if looks_at_all else self._restless:
            before = watched.values
            for name, old in self._update(watched):
                changes[watched.holder.path, name] = Change(old)
            restless += [watched] * (watched.values is not before)
        if looks_at_all:
            self._restless = list(dict.fromkeys([*restless, *self._restless * (not deep)]))
            self._still = self._probe_all_but(set(self._restless))
        for path, watched in self._watched.items() if deep else ():
            for name in self._compare_contents(watched):
                changes[path, name] = Change(watched.values[name], is_hidden=True)
        return changes

    def _probe_all_but(self, restless: set[_Watched]) -> ChangeProbe:
        every = [watched for watched in self._watched.values() if watched not in restless]
        every = every[:_MOST_DATASETS] if self._is_data else every
        probes = [probe for watched in every for probe in watched.probes.values()]
        return ChangeProbe.joined((watched.holder.values for watched in every), probes)

    def _update(self, watched: _Watched) -> list[tuple[str, Any]]:
        """The names that have changed, each with its old value."""
        old, new = watched.values, dict(watched.holder.values.items())
        written = [name for name, probe in watched.probes.items() if probe.has_changed()]
        is_same = old.keys() == new.keys() and all(map(operator.is_, old.values(), new.values()))
        if is_same and not written:
            return []
        watched.values, changed = new, []
        for name in {**old, **new}:
            before, value = old.get(name, MISSING), new.get(name, MISSING)
            is_touched = before is not value or name in written
            if is_touched and isinstance(name, str) and watched.holder.is_tracked(name):
                if name not in watched.muted and (name in written or not _is_equal(before, value)):
                    changed.append((name, before))
                    watched.contents.pop(name, None)
                self._probe(watched, name)
        return changed

    def _probe(self, watched: _Watched, name: str) -> None:
        watched.probes.pop(name, None)
        if _can_change(value := watched.values.get(name)) and id(value) not in self._ignored:
            probe = ChangeProbe()
            if name not in watched.muted:
                probe.add(value, self._ignored, not self._is_data, name in self._thorough)
            watched.probes[name] = probe.remember()

    def _compare_contents(self, watched: _Watched) -> Iterator[str]:
        for name in watched.probes:
            before = watched.contents.get(name)
            watched.contents[name] = now = content_digest(watched.values[name], self._ignored)
            if before not in (None, now):
                yield name


def _can_change(value: Any) -> bool:
    if isinstance(value, tuple):
        return not all(isinstance(item, SCALARS) for item in value)
    return isinstance(value, CONTAINERS + ARRAYS + GENERATORS) or is_plain_object(value)


def _is_equal(old: Any, new: Any) -> bool:
    """Models often build the same list again in each forward pass."""
    if type(old) is not type(new):
        return False
    if type(new) in (list, tuple):
        return 0 < len(old) == len(new) and all(map(operator.is_, old, new))
    return isinstance(new, SCALARS) and bool(old == new)
