"""Name each callback as the checkpoint did, though others were added, removed or reordered."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from robusttrain.data.objects import SCALARS, attributes

PREFIX = "callbacks["
_MOST_ITEMS = 32
_FLOAT = re.compile(r"\d+\.\d+")

Settings = dict[str, str]  # a callback's attributes as it was built, as text
# Checkpoints store this: by path, the class's name and the settings. None for one that is gone.
StoredRoster = dict[str, tuple[str, Settings] | None]


@dataclass
class Roster:
    stored: StoredRoster  # the present callbacks come first, in their order
    notice: str  # of what has changed since the checkpoint

    def is_gone(self, path: Any) -> bool:
        """Whether this path lies inside a callback that has been removed."""
        gone = tuple(name for name, entry in self.stored.items() if entry is None)
        return isinstance(path, str) and path.lstrip("+").startswith(gone)


def name_callbacks(
    callbacks: Sequence[Any], parts: Iterable[tuple[str, Any]], before: StoredRoster | None
) -> Roster:
    """`before` is the checkpoint's roster, or None at a run's first start.

    `parts` are those of the model and the optimizer, with their names. A callback may hold them.
    """
    known = {id(part): name for name, part in parts} if callbacks else {}
    now = [
        (type(one).__name__, {k: _text(v, known) for k, v in attributes(one).items()})
        for one in callbacks
    ]
    earlier = {path: entry for path, entry in (before or {}).items() if entry}
    paths: dict[int, str] = {}
    for kind in dict.fromkeys(kind for kind, _ in now):
        old = {path: entry[1] for path, entry in earlier.items() if entry[0] == kind}
        new = {place: entry[1] for place, entry in enumerate(now) if entry[0] == kind}
        paths |= _match(old, new)
    altered = [path for place, path in paths.items() if _differ(now[place][1], earlier[path][1])]
    stored: StoredRoster = {}
    for place, entry in enumerate(now):
        taken = {*(before or ()), *stored}  # a path is never given to another callback
        free = (f"{PREFIX}{entry[0]}{f' {n}' * (n > 1)}]" for n in itertools.count(1))
        stored[paths.get(place) or next(path for path in free if path not in taken)] = entry
    changes = {
        "New, and so with no stored state": [path for path in stored if path not in earlier],
        "Removed, with their state": [path for path in earlier if path not in stored],
        "Taken as the same, though built with other settings": altered,
    }
    said = [f"{what}: {', '.join(which)}." for what, which in changes.items() if which]
    notice = " ".join(["The callbacks are not those of the checkpoint.", *said])
    stored |= {path: None for path in before or () if path not in stored}
    return Roster(stored, notice if said and before is not None else "")


def _match(old: Mapping[str, Settings], new: Mapping[int, Settings]) -> dict[int, str]:
    """Within one class: pairs with equal settings, then those more alike than any other pair."""
    likeness = {
        (place, path): len(new[place].items() & old[path].items()) for place in new for path in old
    }

    def stands_out(pair: tuple[int, str]) -> bool:
        rivals = (other for other in likeness if (other[0] == pair[0]) != (other[1] == pair[1]))
        return all(likeness[other] < likeness[pair] for other in rivals)

    equal = [(place, path) for place, path in likeness if new[place] == old[path]]
    paths: dict[int, str] = {}
    for place, path in [*equal, *filter(stands_out, likeness)]:
        if place not in paths and path not in paths.values():
            paths[place] = path
    if not paths and len(old) == len(new):  # only a setting such as the time tells them apart
        return dict(zip(new, old, strict=True))
    return paths


def _differ(one: Settings, other: Settings) -> bool:
    """A float may be the time of the start."""
    return any(not _FLOAT.fullmatch(text) for _, text in one.items() ^ other.items())


def _text(value: Any, known: Mapping[int, str], depth: int = 3) -> str:
    if isinstance(value, SCALARS):
        return repr(value)[:200]
    if id(value) in known:
        return known[id(value)]
    if depth and isinstance(value, list | tuple | dict):
        items = itertools.islice(value.items() if isinstance(value, dict) else value, _MOST_ITEMS)
        return f"[{', '.join(_text(item, known, depth - 1) for item in items)}]"
    return str(getattr(value, "__qualname__", type(value).__name__))
