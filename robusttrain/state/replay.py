"""Calls of hooks that a resume repeats, to build again what no checkpoint can hold."""

import dataclasses
import functools
import types
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from robusttrain.data.identity import digest
from robusttrain.data.objects import children, reachable
from robusttrain.state.attributes import Unsaved
from robusttrain.state.probes import is_dense
from robusttrain.state.records import SET, Entry, StateRecord, Updates
from robusttrain.state.tracker import Key

CALLS = "on_epoch_start"  # the path under which checkpoints hold them
BEFORE_EPOCHS = -1  # in place of an epoch, for the call of `on_train_start`
_NUMBERS = (int, float, np.ndarray, Tensor)
_BYTES_IF_UNCHANGED, _BYTES_IF_CHANGED = 2**12, 2**23


@dataclasses.dataclass
class HookCall:
    """Checkpoints store these names."""

    step: int
    before: dict[Key, list[tuple[str, Any]]]  # the state that it saw; a large value is left empty
    makes: list[Key]  # the attributes that it gave a new object
    changes_structure: bool
    captured: dict[Key, int]  # digests of the numbers inside the functions that it made

    @property
    def is_needed(self) -> bool:
        return bool(self.makes) or self.changes_structure


def calls_in(entries: Mapping[Key, Entry]) -> dict[int, HookCall]:
    return {key[1]: HookCall(**entry[0].value) for key, entry in entries.items() if key[0] == CALLS}


def record_call(
    entries: Mapping[Key, Entry],
    updates: Updates,
    unsaved: list[Unsaved],
    position: tuple[int, int],
    changes_structure: bool,
) -> Updates:
    """Keep the latest call, `on_train_start`'s, and each that made something still in use."""
    epoch, step = position
    calls = calls_in(entries)
    before = {
        key: [(record.action, record.value) for record in entry]
        if _is_kept(entry, is_changed=key in updates)
        else []
        for key, entry in entries.items()
        if key[0] != CALLS and not key[0].startswith("+")
    }
    made = [one.key for one in unsaved]
    replaced = {key for key, record in updates.items() if record}
    replaced |= {one.key for one in unsaved if one.replaces}
    captured = {one.key: _digest_of_captured(one.value) for one in unsaved}
    latest = HookCall(step, before, made, changes_structure, captured)
    changed: Updates = {(CALLS, epoch): _record(latest)}
    for earlier, call in calls.items():
        makes = [key for key in call.makes if key not in replaced]
        if earlier not in (epoch, BEFORE_EPOCHS) and not (makes or call.changes_structure):
            changed[CALLS, earlier] = None
        elif earlier != epoch and makes != call.makes:
            changed[CALLS, earlier] = _record(dataclasses.replace(call, makes=makes))
    return changed


def _is_kept(entry: Entry, is_changed: bool) -> bool:
    """A hook often reduces the last epoch's list and then clears it."""
    limit = _BYTES_IF_CHANGED if is_changed else _BYTES_IF_UNCHANGED
    return not entry[0].is_alias and sum(record.size for record in entry) <= limit


def _digest_of_captured(value: Any) -> int:
    """No record can put these back, if the repeated call computes them from later weights."""

    def is_entered(part: Any) -> bool:
        return isinstance(part, list | tuple | dict | functools.partial | types.FunctionType)

    parts = (part for _, part in reachable(value, "", is_entered=is_entered) if is_entered(part))
    numbers = (n for part in parts for _, n in children(part) if isinstance(n, _NUMBERS))
    dense = (n for n in numbers if not isinstance(n, Tensor) or is_dense(n))
    return zlib.crc32(digest([n for n in dense if not isinstance(n, nn.Parameter)]).encode())


def _record(call: HookCall) -> StateRecord:
    return StateRecord(SET, vars(call))
