"""Calls of `on_epoch_start` that a resume repeats, to build again what no checkpoint can hold."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from robusttrain.state.attributes import Unsaved
from robusttrain.state.records import SET, Entry, StateRecord, Updates
from robusttrain.state.tracker import Key

CALLS = "on_epoch_start"  # the path under which checkpoints hold them
_LARGEST_KEPT = 2**12


@dataclasses.dataclass
class HookCall:
    """Checkpoints store these names."""

    step: int
    before: dict[Key, list[tuple[str, Any]]]  # the state that it saw; a large value is left empty
    makes: list[Key]  # the attributes that it gave a new object
    changes_structure: bool


def calls_in(entries: Mapping[Key, Entry]) -> dict[int, HookCall]:
    return {key[1]: HookCall(**entry[0].value) for key, entry in entries.items() if key[0] == CALLS}


def record_call(
    entries: Mapping[Key, Entry],
    updates: Updates,
    unsaved: list[Unsaved],
    position: tuple[int, int],
    changes_structure: bool,
) -> Updates:
    """Keep the latest call, and each earlier one that made something which is still in use."""
    epoch, step = position
    calls = calls_in(entries)
    before = {
        key: [(record.action, record.value) for record in entry]
        if sum(record.size for record in entry) <= _LARGEST_KEPT
        else []
        for key, entry in entries.items()
        if key[0] != CALLS and not key[0].startswith("+")
    }
    made = [one.key for one in unsaved]
    replaced = {key for key, record in updates.items() if record}
    replaced |= {one.key for one in unsaved if one.replaces}
    changed: Updates = {(CALLS, epoch): _record(HookCall(step, before, made, changes_structure))}
    for earlier, call in calls.items():
        makes = [key for key in call.makes if key not in replaced]
        if earlier != epoch and not (makes or call.changes_structure):
            changed[CALLS, earlier] = None
        elif earlier != epoch and makes != call.makes:
            changed[CALLS, earlier] = _record(dataclasses.replace(call, makes=makes))
    return changed


def _record(call: HookCall) -> StateRecord:
    return StateRecord(SET, vars(call))
