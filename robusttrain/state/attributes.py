"""Record the attributes that the user's code has changed, and write recorded ones back."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robusttrain.data.objects import SCALARS, reachable
from robusttrain.state import values
from robusttrain.state.copies import Copier, build
from robusttrain.state.holders import MISSING, Finder, is_under
from robusttrain.state.large import LargeValues, activations
from robusttrain.state.records import (
    DELETE,
    EXTEND,
    FILL,
    LEAVE_OUT,
    SET,
    Entry,
    StateRecord,
    Updates,
)
from robusttrain.state.roster import PREFIX
from robusttrain.state.tracker import Change, Key, Tracker

ALIASES: Key = ("", "aliases")
_ATTACHED = "+"  # begins the path of an object that was made during the run
_MODEST_BYTES, _MODEST_ITEMS = 2**24, 2**21
_RECENT = 4  # scans


@dataclasses.dataclass(frozen=True)
class Unsaved:
    """A change that no record can hold."""

    key: Key
    value: Any
    part: Any  # the object that is in the way
    is_first: bool  # nothing was there before
    replaces: bool  # the value before it no longer matters


class Attributes:
    def __init__(
        self,
        trainer: Any,
        model: nn.Module,
        datasets: Mapping[str, Any],
        ignored: Iterable[Any],
        callbacks: Mapping[str, Any],
        sampler: Any,
        in_optimizer: Mapping[str, Any],
    ) -> None:
        self._model, self._device = model, trainer.device
        self.finder = finder = Finder(trainer, model, ignored, callbacks.values())
        in_data = [h for path, one in datasets.items() for h in finder.find(one, path, True)]
        rest = finder.find(model, "model")
        rest += [] if sampler is None else finder.find(sampler, "sampler", only_new=True)
        rest += finder.find(trainer, "self")
        rest += finder.find(trainer.options, "self.options", only_new=True)
        rest += finder.find(trainer.config.optim, "self.config.optim")
        rest += [holder for path, one in callbacks.items() for holder in finder.find(one, path)]
        tensors = {f"model.{name}": value for name, value in model.named_parameters()}
        self.built = {**finder.objects, **tensors, **in_optimizer}
        self._paths = {id(value): path for path, value in self.built.items()}
        self._attached: set[int] = set()  # objects that only a repeated hook can make again
        self._ignored = {*self._paths, *map(id, model.state_dict(keep_vars=True).values())}
        # Reading a sample changes a dataset too, so datasets are watched only around other code.
        self._data = Tracker(self._ignored, is_data=True, thorough=finder.names_in_steps())
        self._rest = Tracker(self._ignored, is_data=False)
        self._data.add(in_data)
        self._rest.add(rest)
        inside = reachable(dict(datasets), "", is_entered=lambda value: value is not trainer)
        self._data_holds_trainer = any(value is trainer for _, value in inside)
        self.changes: dict[Key, Change] = {}  # not yet recorded
        self.dataset_has_changed = False
        self.large = LargeValues(self.value)
        self._copier = Copier(self._encode)
        self._scans = 0
        self._recorded_at: dict[Key, int] = {}
        self._rebound: set[Key] = set()
        self._volatile: set[Key] = set()  # written in a way that only a deep scan sees
        self._prefixes: set[str] = set()  # of attached objects
        self._not_rebuilt: set[str] = set()  # attached objects that a resume will not have
        self._aliases: list[tuple[Key, Key]] = []

    def ignore_reading(self, deep: bool) -> None:
        self._data.scan(deep)
        if deep and self.large.settled:  # so that the next scan shows what this code writes
            self.changes = self._without_large(self._rest.scan(deep)) | self.changes

    def scan(self, deep: bool) -> bool:
        """Whether there is anything to record."""
        self._scans += 1
        in_data, unseen = self._data.scan(deep), {*self._volatile, *self.large.settled}
        self.changes = in_data | self._rest.scan(deep) | self.changes
        self.dataset_has_changed |= bool(in_data) or any(map(self._data.holder, unseen))
        self.dataset_has_changed |= self._data_holds_trainer and bool(self.changes)
        return bool(self.changes or self._volatile)

    def hidden_changes(self) -> list[Key]:
        """Attributes that have changed unseen, at some time since the last deep scan."""
        found = self._without_large(self._rest.scan(deep=True))
        hidden = [k for k, change in found.items() if change.is_hidden and k not in self.pending()]
        self.changes = {k: c for k, c in found.items() if k not in hidden} | self.changes
        return hidden

    def record_hidden(self) -> Updates:
        self._volatile.update(hidden := self.hidden_changes())
        changes = {key: Change(self.value(key), is_hidden=True) for key in hidden}
        return self._record(changes, set(), is_replayed=False, may_defer=False)[0]

    def record_large(self) -> Updates:
        updates: Updates = {}
        for key, value in self.large.settled.items():
            with contextlib.suppress(values.Unsavable):
                updates[key] = self._copier.whole(value, key in self._rebound, copy=False)
        return updates

    def record(
        self, covered: set[int], is_frequent: bool, is_replayed: bool
    ) -> tuple[Updates, list[Unsaved]]:
        """`covered` holds the addresses of the arrays that `on_save_state` saves."""
        changes, self.changes = self._without_large(self.changes), {}
        if is_frequent:
            self._volatile.update(key for key, change in changes.items() if change.is_hidden)
        changes = {key: Change(self.value(key)) for key in self._volatile} | changes
        updates, unsaved = self._record(changes, covered, is_replayed, may_defer=is_frequent)
        if self._rebound and changes and (aliases := self._find_aliases()) != self._aliases:
            self._aliases, updates[ALIASES] = aliases, StateRecord(SET, aliases)
        return updates, unsaved

    def follow_structure(self, in_optimizer: Mapping[str, Any]) -> None:
        """After a hook has added modules or parameter groups."""
        for path in in_optimizer.keys() & self.built.keys():  # it may have been replaced
            self._paths.pop(id(self.built[path]), None)
            self._ignored.discard(id(self.built[path]))
        self.built |= in_optimizer
        self._paths |= {id(value): path for path, value in in_optimizer.items()}
        self._ignored.update(map(id, in_optimizer.values()))
        for name, module in self._model.named_modules():
            if not self.finder.is_known(module):
                self._rest.add(self.finder.find(module, f"{_ATTACHED}model.{name}"))
        self._ignored.update(map(id, self._model.state_dict(keep_vars=True).values()))

    def roll_back(self, recorded: Mapping[Key, Entry], first_changes_too: bool) -> None:
        keys = self.pending() - self.large.settled.keys()
        for key, value in self.large.settled.items():  # a write in place cannot be undone
            if self.value(key) is not value:
                self._holder(key).put(key[1], value)
        if first_changes_too:
            for key, change in self.changes.items():
                if key not in recorded and (holder := self._holder(key)):
                    holder.put(key[1], change.before)
        self.write({key: recorded[key] for key in keys & recorded.keys()})
        if first_changes_too:
            self.scan(deep=False)
            self.changes = {}

    def pending(self) -> set[Key]:
        return {*self.changes, *self._volatile}

    def forget_changes(self, keys: Iterable[Key]) -> None:
        """These attributes have just been given their recorded values."""
        self.scan(deep=True)
        self._copier.forget()
        for key in self.changes.keys() & keys:
            del self.changes[key]

    def write(self, entries: Mapping[Key, Entry]) -> list[Key]:
        """Returns the keys that could not be written, since their objects no longer exist."""
        failed = []
        for key, entry in entries.items():
            try:
                if key != ALIASES:
                    self._write(key, entry)
            except (KeyError, AttributeError, ValueError):
                failed.append(key)
        self._aliases = list(entries[ALIASES][0].value) if ALIASES in entries else self._aliases
        for key, source in self._aliases if ALIASES in entries else ():
            if (holder := self._holder(key)) and (value := self.value(source)) is not MISSING:
                holder.put(key[1], value)
        self._recorded_at |= dict.fromkeys(entries, self._scans)
        return failed

    def as_built(self, keys: Iterable[Key]) -> dict[Key, Entry]:
        """Entries that would put these attributes back as they are now."""
        entries: dict[Key, Entry] = {}
        for key in filter(self._holder, keys):
            with contextlib.suppress(values.Unsavable):
                entries[key] = (self._copier.whole(self.value(key), key in self._rebound),)
        return entries

    def value(self, key: Key) -> Any:
        return holder.values.get(key[1], MISSING) if (holder := self._holder(key)) else MISSING

    def is_in_dataset(self, key: Key) -> bool:
        return self._data.holder(key) is not None

    def _holder(self, key: Key) -> Any:
        return self._rest.holder(key) or self._data.holder(key)

    def _without_large(self, changes: dict[Key, Change]) -> dict[Key, Change]:
        return {key: change for key, change in changes.items() if key not in self.large.settled}

    def _record(
        self, changes: dict[Key, Change], covered: set[int], is_replayed: bool, may_defer: bool
    ) -> tuple[Updates, list[Unsaved]]:
        updates: Updates = {}
        unsaved, costs = [], {}
        left_out = activations({key: self.value(key) for key in changes})
        for key, change in changes.items():
            if not (holder := self._holder(key)):  # its object has just been replaced
                continue
            value, started = self.value(key), time.thread_time()
            if value is not change.before:
                self._rebound.add(key)
                updates |= self._detach(key)
            is_new_cache = change.before is MISSING and holder.is_cache(key[1])
            if any(is_under(key[0], prefix) for prefix in self._not_rebuilt):
                unsaved += [Unsaved(key, None, holder.owner, False, False)] * (not is_new_cache)
                continue
            if change.is_hidden or key in left_out:
                self._copier.forget(key)
            try:
                if address(value) in covered or key in left_out:
                    record = StateRecord(LEAVE_OUT, None) if key in left_out else None
                else:
                    record = self._copier.since_last(key, value, key in self._rebound)
            except values.Unsavable as error:
                updates |= {key: None} | self._attach(key, value, is_replayed)
                unsaved += [_unsaved(key, change.before, value, error.args[0])] * (not is_new_cache)
                continue
            if is_new_cache:
                self._copier.forget(key)
                continue
            updates[key] = record
            if record and key in self._recorded_at and record.action != EXTEND:
                costs[key] = record.size, time.thread_time() - started
            # What changes at every step is recorded anyway, and reading it would wait for the GPU.
            if self._scans - self._recorded_at.get(key, -_RECENT) >= _RECENT:
                self._tracker(key).read_content(key)
            self._recorded_at[key] = self._scans
        if may_defer and (costly := self.large.too_costly(costs)):
            self._defer(costly)
            updates |= {key: one for key, one in self.record_large().items() if key in costly}
        return updates, unsaved

    def _defer(self, keys: list[Key]) -> None:
        self.large.add(keys, has_unseen_writes=bool(self._volatile.intersection(keys)))
        self._volatile.difference_update(keys)
        for key in keys:
            self._copier.forget(key)
            self._tracker(key).refresh(key, mute=True)

    def _encode(self, value: Any, clone: bool = True) -> Any:
        def path_of(part: Any) -> str | None:
            if id(part) in self._attached:
                raise values.Unsavable(part)
            return self._paths.get(id(part))

        try:
            return values.encode(value, path_of, clone=clone)
        except RecursionError:  # it holds itself
            raise values.Unsavable(value) from None

    def _write(self, key: Key, entry: Entry) -> None:
        holder, action = self._holder(key), entry[0].action
        if action == LEAVE_OUT:
            return
        if not holder.is_tracked(key[1]) and not key[0].endswith("._buffers"):
            raise KeyError(key)
        value = build(entry, lambda stored: values.decode(stored, self.built, self._device))
        if action != FILL:
            self._rebound.add(key)
        current = self.value(key)
        if action != FILL or current is value or not values.fill(current, value):
            holder.put(key[1], MISSING if action == DELETE else value)

    def _tracker(self, key: Key) -> Tracker:
        return self._data if self.is_in_dataset(key) else self._rest

    def _attach(self, key: Key, value: Any, is_replayed: bool) -> Updates:
        """Watch the new objects in `value`. A hook's may come from weights that are now gone."""
        prefix, tracker = _prefix(key), self._tracker(key)
        self._prefixes.add(prefix)
        holders = self.finder.find(value, prefix, only_new=True)
        self._attached |= self.finder.ids_under(prefix)
        self._ignored |= self._attached
        keys = tracker.add(holders)
        tracker.refresh(key)
        if not is_replayed:
            self._not_rebuilt.add(prefix)
            return {}
        if tracker is self._data:  # its samples are built again, and may be huge
            keys = [inner for inner in keys if _is_modest(self.value(inner))]
        self._recorded_at |= dict.fromkeys(keys, self._scans)
        return {inner: entry[0] for inner, entry in self.as_built(keys).items()}

    def _detach(self, key: Key) -> Updates:
        prefix = _prefix(key)
        if prefix not in self._prefixes:
            return {}
        self._prefixes.remove(prefix)
        self._tracker(key).remove(prefix)
        self._ignored -= (ids := self.finder.ids_under(prefix))
        self._attached -= ids
        self.finder.forget(prefix)
        self._tracker(key).refresh(key)
        self._not_rebuilt.discard(prefix)
        gone = [inner for inner in self._recorded_at if is_under(inner[0], prefix)]
        for inner in gone:
            del self._recorded_at[inner]
            self._volatile.discard(inner)
            self.large.settled.pop(inner, None)
        return dict.fromkeys(gone)

    def _find_aliases(self) -> list[tuple[Key, Key]]:
        """Attributes that the run has pointed at another's list or tensor."""
        found = [*self._rest.mutable_values(), *self._data.mutable_values()]
        sources = {id(v): k for k, v in sorted(found, key=lambda one: one[0] not in self._rebound)}
        pairs = [(key, sources[id(value)]) for key, value in found if key in self._rebound]
        return [(key, source) for key, source in pairs if key != source]


def address(value: Any) -> int | None:
    if isinstance(value, np.ndarray):
        return value.ctypes.data
    is_plain = isinstance(value, Tensor) and value.layout == torch.strided
    return value.data_ptr() if is_plain else None


def callback_of_extra(key: Key) -> str | None:
    """What a callback's `on_save_state` gives is stored under the pair of its path and the name."""
    path, name = key
    is_pair = path == "on_save_state" and type(name) is tuple and len(name) == 2
    return name[0] if is_pair and str(name[0]).startswith(PREFIX) else None


def name_of(key: Key) -> str:
    """As the user would write it: `self.teacher.0.weight`."""
    path, name = key
    if path.startswith("global "):
        return path
    if owner := callback_of_extra(key):
        return f"{owner}.on_save_state()[{name[1]!r}]"
    if path == "on_save_state":
        return f"on_save_state()[{name!r}]"
    if path.endswith(".requires_grad"):
        return f"{name}.requires_grad".replace(_ATTACHED, "")
    path = path.replace(_ATTACHED, "").rstrip("'.")
    return f"{path.removesuffix('._buffers').removesuffix('._parameters')}.{name}"


def _is_modest(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return len(value) <= _MODEST_ITEMS and all(isinstance(item, SCALARS) for item in value)
    return isinstance(value, SCALARS) or getattr(value, "nbytes", math.inf) <= _MODEST_BYTES


def _prefix(key: Key) -> str:
    return f"{_ATTACHED}{key[0]}.{key[1]}"


def _unsaved(key: Key, before: Any, value: Any, part: Any) -> Unsaved:
    is_first = before is MISSING or before is None
    wraps = not is_first and any(inner is before for _, inner in reachable(value, ""))
    return Unsaved(key, value, part, is_first, replaces=not wraps)
