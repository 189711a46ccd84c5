"""Give each rank the state of its own code back, and say what could not be put back."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from robusttrain.distributed.communicator import Communicator
from robusttrain.engine.base_trainer import BaseTrainer
from robusttrain.engine.user_state import (
    BYTES_EACH_EPOCH,
    EPOCH_START,
    EXTRA,
    TRAIN_START,
    UserState,
    attributes_in,
)
from robusttrain.errors import RobustTrainError
from robusttrain.rundir.events import EventLog
from robusttrain.state import findings, replay, values
from robusttrain.state.attributes import ALIASES
from robusttrain.state.records import (
    LEAVE_OUT,
    SET,
    Entry,
    Updates,
    stored_for,
)
from robusttrain.state.tracker import Key

_ALIKE = (bool, str, type(None))

# Calls on_epoch_start for an epoch and a step, or on_train_start for `replay.BEFORE_EPOCHS`, and
# stays at that position during the block.
Replay = Callable[[int, int], contextlib.AbstractContextManager[None]]


@dataclasses.dataclass
class Resumer:
    _trainer: BaseTrainer
    _comm: Communicator
    _events: EventLog
    _user: UserState

    def restore(
        self, stored: list[dict[Key, Any]], call_again: Replay, current: dict[int, int]
    ) -> Callable[[], None]:
        """Repeat calls of hooks. Returns what then overwrites their effects.

        `current` maps the epochs whose calls are always repeated to their first steps.
        """
        attributes, steps = self._user.attributes, dict(current)
        self._announce_world_size(stored)
        for rank in range(len(stored)):  # the same calls on all ranks: a hook may have a barrier
            for epoch, call in replay.calls_in(stored_for(stored, rank)).items():
                steps |= {epoch: call.step} if call.is_needed else {}
        own = stored_for(stored, self._comm.rank % len(stored))
        entries = {k: entry for k, entry in own.items() if not self._user.is_of_removed_callback(k)}
        final, calls = attributes_in(entries), replay.calls_in(entries)
        built = attributes.as_built(final if steps else ())
        again: dict[Key, Entry] = {}
        for epoch in sorted(steps):
            seen = calls[epoch].before if epoch in calls else {key: [] for key in final}
            before = {key: built[key] for key in built.keys() - seen} | stored_for([seen], 0)
            # What an earlier call has just made again must be there for this one to use or remove.
            made = {key for call in replay.calls_in(again).values() for key in call.makes}
            kept = made - seen.keys()
            attributes.write(
                {k: v for k, v in (final | attributes_in(before)).items() if k not in kept}
            )
            if epoch != replay.BEFORE_EPOCHS:  # on_load_state may need what on_train_start makes
                self._user.load_extra(entries | before)
            attributes.forget_changes({*final, *before})
            may_fail = epoch in calls and not calls[epoch].is_needed
            may_fail &= not self._user.roster.notice  # a new callback's effects are not stored
            again |= self._repeat(call_again, epoch, steps[epoch], may_fail)

        def finish() -> None:
            lost = attributes.write(final)
            self._user.load_local_buffers(entries)
            self._user.load_extra(entries)
            attributes.forget_changes(final)
            self._announce_inexact(final, lost, calls, replay.calls_in(again))
            joined = attributes.as_built(key for key in final if len(final[key]) > 1)
            merged = again | entries | joined  # an older checkpoint has none of `again`
            own: Updates = {key: entry[0] for key, entry in merged.items() if key not in lost}
            self._user.records.accept(self._user.records.exchange(own, BYTES_EACH_EPOCH, None)[0])

        return finish

    def _repeat(
        self, call_again: Replay, epoch: int, step: int, may_fail: bool
    ) -> dict[Key, Entry]:
        hook = TRAIN_START if epoch == replay.BEFORE_EPOCHS else EPOCH_START
        try:
            with call_again(epoch, step):
                updates = self._user.record(hook, deep=True, is_frequent=False).updates
        except Exception as error:
            if not may_fail or isinstance(error, RobustTrainError):
                raise
            call = hook + f"({epoch})" * (hook == EPOCH_START)
            message = f"Called again for the resume, {call} raised {error!r:.200}."
            self._trainer.notify(f"{message} The checkpoint has its effects.", every_rank=True)
            return {}
        return {key: (record,) for key, record in updates.items() if record and key[0] != EXTRA}

    def _announce_inexact(
        self,
        final: Mapping[Key, Entry],
        lost: list[Key],
        calls: dict[int, replay.HookCall],
        repeated: dict[int, replay.HookCall],
    ) -> None:
        first = {key: call.captured[key] for call in calls.values() for key in call.makes}
        second = {key: one for call in repeated.values() for key, one in call.captured.items()}
        causes = {
            findings.not_restored: [*lost, *first.keys() - second],
            findings.made_differently: [k for k in first if second.get(k, first[k]) != first[k]],
            findings.left_out: [key for key in final if final[key][0].action == LEAVE_OUT],
        }
        for words, keys in causes.items():
            if keys := [key for key in keys if not self._user.is_of_removed_callback(key)]:
                self._trainer.notify(words(keys), "warning")

    def _announce_world_size(self, stored: list[dict[Key, Any]]) -> None:
        before, now = len(stored), self._comm.world_size
        if before == 1:  # a switch or a name is the same on any rank; numbers may not be
            keys = [k for k, pairs in stored[0].items() if not isinstance(pairs[0][1], _ALIKE)]
        else:
            keys = [key for own in stored[1:] for key in own]
        keys = [key for key in keys if key[0] != replay.CALLS and key != ALIASES]
        if keys and before != now and self._comm.rank == 0:
            message = findings.other_world_size(keys, before, now)
            self._events.announce("fallback", self._trainer.step, message)


def from_extra(extra: Mapping[Any, Any]) -> list[dict[Key, Any]]:
    """What a checkpoint without "ranks" means: one `on_save_state` for any number of ranks."""
    pairs = {(EXTRA, k): [(SET, values.encode(v, lambda _: None, True))] for k, v in extra.items()}
    return [pairs, {}]


def changes_structure(stored: list[dict[Key, Any]]) -> bool:
    return any(call.changes_structure for call in replay.calls_in(stored_for(stored, 0)).values())
