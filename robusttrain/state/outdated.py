"""Leave out of a checkpoint's records those that describe other data or other settings."""

from collections.abc import Collection
from typing import Any

from robusttrain.state import replay
from robusttrain.state.attributes import ALIASES
from robusttrain.state.holders import is_under
from robusttrain.state.tracker import Key

_LONGEST_SETTING = 4  # a tuple such as an image's size
_SINGLE_VALUES = ("built", "generator", "scalar", "enum", "path", "device", "size")  # their tags


def drop(stored: list[dict[Key, Any]], roots: Collection[str], keys: Collection[Key]) -> list[Key]:
    """Drop `keys`, and the lists and arrays under `roots`, in place. Returns what was dropped."""

    def is_outdated(key: Key, pairs: Any) -> bool:
        is_inside = any(is_under(key[0].lstrip("+"), root) for root in roots)
        return key in keys or (is_inside and any(_is_table(value) for _, value in pairs or ()))

    found = {key: None for own in stored for key, pairs in own.items() if is_outdated(key, pairs)}
    for own in stored:
        for key in own.keys() & found:
            del own[key]
        for key, pairs in own.items():
            if pairs and key == ALIASES:
                pairs[0][1][:] = [pair for pair in pairs[0][1] if not found.keys() & pair]
            elif pairs and key[0] == replay.CALLS:
                seen = pairs[0][1]["before"]
                pairs[0][1]["before"] = {k: v for k, v in seen.items() if k not in found}
    return list(found)


def _is_table(value: Any) -> bool:
    if type(value) is tuple and len(value) <= _LONGEST_SETTING:
        return any(map(_is_table, value))
    if isinstance(value, dict):
        return value.get("__kind__") not in _SINGLE_VALUES
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
