"""Turn a value into a record and back. Of a long list or dict, only what is new is copied."""

import dataclasses
import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from robusttrain.data.objects import SCALARS
from robusttrain.state.holders import MISSING
from robusttrain.state.records import DELETE, EXTEND, FILL, PATCH, SET, Entry, StateRecord
from robusttrain.state.tracker import Key

_LONG = 64
_MOST_PATCHES = 5000


@dataclasses.dataclass
class _Shadow:
    """A shallow copy of a list or a dict, as it was last recorded."""

    of: Any
    items: Any
    lists: dict[Any, "_Shadow"]  # the long ones among a dict's values
    patches: int = 0


class Copier:
    def __init__(self, encode: Callable[..., Any]) -> None:
        self._encode = encode
        self._shadows: dict[Key, _Shadow] = {}

    def whole(self, value: Any, is_rebound: bool, copy: bool = True) -> StateRecord:
        if value is MISSING:
            return StateRecord(DELETE, None)
        if type(value) is defaultdict and not is_rebound:  # it keeps its factory, whatever that is
            value = dict(value)
        return StateRecord(
            SET if is_rebound else FILL, self._encode(value, copy), is_alias=not copy
        )

    def since_last(self, key: Key, value: Any, is_rebound: bool) -> StateRecord:
        """A history of losses would otherwise cost more with every step."""
        shadow, record = self._shadows.pop(key, None), None
        if shadow and shadow.of is value:
            record = self._patch(shadow) if isinstance(value, dict) else self._extend(shadow)
        if not record:
            record, shadow = self.whole(value, is_rebound), _shadow_of(value)
        if shadow:
            self._shadows[key] = shadow
        return record

    def forget(self, key: Key | None = None) -> None:
        """The next record of this attribute, or of all, is a whole one."""
        self._shadows = {k: s for k, s in self._shadows.items() if key is not None and k != key}

    def _extend(self, shadow: _Shadow) -> StateRecord | None:
        new = _appended(shadow)
        return StateRecord(EXTEND, self._encode(new)) if new else None

    def _patch(self, shadow: _Shadow) -> StateRecord | None:
        now, before, writes = shadow.of, shadow.items, []
        is_in_order = len(now) >= len(before) and all(map(operator.is_, now, before))
        if not is_in_order or shadow.patches > _MOST_PATCHES:
            return None
        for name, item in list(now.items()):
            is_same = item is before.get(name, MISSING)
            if is_same and isinstance(item, SCALARS):
                continue
            new = _appended(shadow.lists[name]) if is_same and name in shadow.lists else None
            if new is None:
                shadow.patches += 1
                before[name], inner = item, type(item) is list and _shadow_of(item)
                shadow.lists |= {name: inner} if inner else {}
            writes.append((name, SET, item) if new is None else (name, EXTEND, new))
        is_visible = any(action == SET or items for _, action, items in writes)
        return StateRecord(PATCH, self._encode(writes)) if is_visible else None


def build(entry: Entry, decode: Callable[[Any], Any]) -> Any:
    value = decode(entry[0].value)
    for record in entry[1:]:
        if record.action == EXTEND:
            value += decode(record.value)
        for name, action, items in decode(record.value) if record.action == PATCH else ():
            value[name] = items if action == SET else value[name].__iadd__(items)
    return value


def is_long(value: Any) -> bool:
    if isinstance(value, dict):
        lists = (item for item in value.values() if type(item) is list)
        return len(value) >= _LONG or any(map(is_long, lists))
    return type(value) is list and len(value) >= _LONG


def _shadow_of(value: Any) -> _Shadow | None:
    if not is_long(value):
        return None
    if type(value) is list:
        return _Shadow(value, list(value), {})
    lists = {name: _shadow_of(item) for name, item in value.items() if type(item) is list}
    return _Shadow(value, dict(value), {name: one for name, one in lists.items() if one})


def _appended(shadow: _Shadow) -> list[Any] | None:
    """None if the list has changed in another way."""
    now, before = shadow.of, shadow.items
    if len(now) < len(before) or not all(map(operator.is_, now, before)):
        return None
    before += (new := now[len(before) :])
    return list(new)
