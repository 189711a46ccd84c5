"""Record the attributes that the user's code has changed, and write recorded ones back."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robusttrain.data.objects import SCALARS, reachable
from robusttrain.state import values
from robusttrain.state.holders import MISSING, Finder, is_under
from robusttrain.state.records import DELETE, EXTEND, FILL, SET, Entry, StateRecord, Updates
from robusttrain.state.tracker import Change, Key, Tracker

ALIASES: Key = ("", "aliases")
_ATTACHED = "+"  # begins the path of an object that was made during the run
_LONG_LIST = 64
_RECENT = 4  # scans


@dataclasses.dataclass(frozen=True)
class Unsaved:
    """A change that no record can hold."""

    key: Key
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
    ) -> None:
        self._model, self._device = model, trainer.device
        tensors = {f"model.{name}": value for name, value in model.named_parameters()}
        self._saved_elsewhere = set(map(id, model.state_dict(keep_vars=True).values()))
        self.finder = finder = Finder(trainer, model, ignored)
        # Reading a sample changes a dataset too, so datasets are watched only around other code.
        self._data = Tracker(self._saved_elsewhere, is_data=True)
        self._rest = Tracker(self._saved_elsewhere, is_data=False)
        for path, dataset in datasets.items():
            self._data.add(finder.find(dataset, path, only_new=True))
        inside = reachable(dict(datasets), "", is_entered=lambda value: value is not trainer)
        self._data_holds_trainer = any(value is trainer for _, value in inside)
        self._rest.add(finder.find(model, "model") + finder.find(trainer, "self"))
        self._rest.add(finder.find(trainer.options, "self.options", only_new=True))
        self._rest.add(finder.find(trainer.config.optim, "self.config.optim"))
        self.built = {**finder.objects, **tensors}
        self._paths = {id(value): path for path, value in self.built.items()}
        self.changes: dict[Key, Change] = {}  # not yet recorded
        self.dataset_has_changed = False
        self._scans = 0
        self._recorded_at: dict[Key, int] = {}
        self._rebound: set[Key] = set()
        self._volatile: set[Key] = set()  # written in a way that only a deep scan sees
        self._tails: dict[Key, tuple[list[Any], list[Any]]] = {}
        self._not_rebuilt: set[str] = set()  # attached objects that a resume will not have
        self._aliases: list[tuple[Key, Key]] = []

    def ignore_reading(self, deep: bool) -> None:
        self._data.scan(deep)

    def scan(self, deep: bool) -> bool:
        """Whether there is anything to record."""
        self._scans += 1
        in_data = self._data.scan(deep)
        self.dataset_has_changed |= bool(in_data) or any(map(self._data.holder, self._volatile))
        self.changes = in_data | self._rest.scan(deep) | self.changes
        self.dataset_has_changed |= self._data_holds_trainer and bool(self.changes)
        return bool(self.changes or self._volatile)

    def hidden_changes(self) -> list[Key]:
        """Attributes that have changed unseen, at some time since the last deep scan."""
        found = self._rest.scan(deep=True)
        hidden = [
            key
            for key, change in found.items()
            if change.is_hidden and key not in self.changes and key not in self._volatile
        ]
        self.changes = {k: c for k, c in found.items() if k not in hidden} | self.changes
        return hidden

    def record_hidden(self) -> Updates:
        self._volatile.update(hidden := self.hidden_changes())
        changes = {key: Change(self.value(key), is_hidden=True) for key in hidden}
        return self._record(changes, set(), is_replayed=False)[0]

    def record(
        self, covered: set[int], is_frequent: bool, is_replayed: bool
    ) -> tuple[Updates, list[Unsaved]]:
        """`covered` holds the addresses of the arrays that `on_save_state` saves."""
        if is_frequent:
            self._volatile.update(key for key, change in self.changes.items() if change.is_hidden)
        changes = {key: Change(self.value(key), True) for key in self._volatile} | self.changes
        self.changes = {}
        updates, unsaved = self._record(changes, covered, is_replayed)
        if self._rebound and changes and (aliases := self._find_aliases()) != self._aliases:
            self._aliases, updates[ALIASES] = aliases, StateRecord(SET, aliases)
        return updates, unsaved

    def attach_new_modules(self) -> None:
        for name, module in self._model.named_modules():
            if not self.finder.is_known(module):
                self._rest.add(self.finder.find(module, f"{_ATTACHED}model.{name}"))
        self._saved_elsewhere.update(map(id, self._model.state_dict(keep_vars=True).values()))

    def roll_back(self, recorded: Mapping[Key, Entry], first_changes_too: bool) -> None:
        keys = self.pending()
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
        self._tails.clear()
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
                entries[key] = (self._copy(key, self.value(key)),)
        return entries

    def value(self, key: Key) -> Any:
        return holder.values.get(key[1], MISSING) if (holder := self._holder(key)) else MISSING

    def is_in_dataset(self, key: Key) -> bool:
        return self._data.holder(key) is not None

    def _holder(self, key: Key) -> Any:
        return self._rest.holder(key) or self._data.holder(key)

    def _record(
        self, changes: dict[Key, Change], covered: set[int], is_replayed: bool
    ) -> tuple[Updates, list[Unsaved]]:
        updates: Updates = {}
        unsaved = []
        for key, change in changes.items():
            if not (holder := self._holder(key)):  # its object has just been replaced
                continue
            value = holder.values.get(key[1], MISSING)
            if value is not change.before:
                self._rebound.add(key)
                updates |= self._detach(key)
            is_new_cache = change.before is MISSING and holder.is_cache(key[1])
            if any(is_under(key[0], prefix) for prefix in self._not_rebuilt):
                if not is_new_cache:
                    unsaved.append(Unsaved(key, holder.owner, False, False))
                continue
            try:
                if change.is_hidden:
                    self._tails.pop(key, None)
                record = None if address(value) in covered else self._copy_or_extend(key, value)
            except values.Unsavable as error:
                updates |= {key: None} | self._attach(key, value, is_replayed)
                if not is_new_cache:
                    unsaved.append(_unsaved(key, change.before, value, error.args[0]))
                continue
            if is_new_cache:
                self._tails.pop(key, None)
            else:
                updates[key] = record
            # What changes at every step is recorded anyway, and reading it would wait for the GPU.
            if self._scans - self._recorded_at.get(key, -_RECENT) >= _RECENT:
                self._tracker(key).read_content(key)
            self._recorded_at[key] = self._scans
        return updates, unsaved

    def _copy(self, key: Key, value: Any) -> StateRecord:
        if value is MISSING:
            return StateRecord(DELETE, None)
        return StateRecord(SET if key in self._rebound else FILL, self._encode(value))

    def _copy_or_extend(self, key: Key, value: Any) -> StateRecord:
        """A list that grows at every step, such as a history of losses, is not copied whole."""
        same, items = self._tails.pop(key, (None, []))
        if type(value) is not list or len(value) < _LONG_LIST:
            return self._copy(key, value)
        count = len(items)
        ends = [0, count // 2, count - 1] if count > _LONG_LIST * 8 else range(count)
        if same is value and len(value) > count and all(value[i] is items[i] for i in ends):
            record = StateRecord(EXTEND, self._encode(value[count:]))
            items += value[count:]
        else:
            record, items = self._copy(key, value), list(value)
        self._tails[key] = value, items
        return record

    def _encode(self, value: Any) -> Any:
        try:
            return values.encode(value, lambda part: self._paths.get(id(part)))
        except RecursionError:  # it holds itself
            raise values.Unsavable(value) from None

    def _write(self, key: Key, entry: Entry) -> None:
        first, *appended = entry
        holder = self._holder(key)
        if not holder.is_tracked(key[1]) and not key[0].endswith("._buffers"):
            raise KeyError(key)
        self._tails.pop(key, None)
        value = values.decode(first.value, self.built, self._device)
        for record in appended:
            value += values.decode(record.value, self.built, self._device)
        if first.action != FILL:
            self._rebound.add(key)
        current = self.value(key)
        if first.action != FILL or current is value or not values.fill(current, value):
            holder.put(key[1], MISSING if first.action == DELETE else value)

    def _tracker(self, key: Key) -> Tracker:
        return self._data if self.is_in_dataset(key) else self._rest

    def _attach(self, key: Key, value: Any, is_replayed: bool) -> Updates:
        """Watch the new objects in `value`. A hook's may come from weights that are now gone."""
        prefix, tracker = _prefix(key), self._tracker(key)
        keys = tracker.add(self.finder.find(value, prefix, only_new=True))
        if not is_replayed:
            self._not_rebuilt.add(prefix)
            return {}
        if tracker is self._data:  # its samples are built again, and may be huge
            keys = [inner for inner in keys if isinstance(self.value(inner), SCALARS)]
        self._recorded_at |= dict.fromkeys(keys, self._scans)
        return {inner: entry[0] for inner, entry in self.as_built(keys).items()}

    def _detach(self, key: Key) -> Updates:
        prefix = _prefix(key)
        if not self._tracker(key).remove(prefix):
            return {}
        self.finder.forget(prefix)
        self._not_rebuilt.discard(prefix)
        gone = [inner for inner in self._recorded_at if is_under(inner[0], prefix)]
        for inner in gone:
            del self._recorded_at[inner]
            self._volatile.discard(inner)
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


def name_of(key: Key) -> str:
    """As the user would write it: `self.teacher.0.weight`."""
    path, name = key
    if path.startswith("global "):
        return path
    if path == "on_save_state":
        return f"on_save_state()[{name!r}]"
    if path.endswith(".requires_grad"):
        return f"{name}.requires_grad".replace(_ATTACHED, "")
    path = path.replace(_ATTACHED, "").rstrip("'.")
    return f"{path.removesuffix('._buffers').removesuffix('._parameters')}.{name}"


def _prefix(key: Key) -> str:
    return f"{_ATTACHED}{key[0]}.{key[1]}"


def _unsaved(key: Key, before: Any, value: Any, part: Any) -> Unsaved:
    is_first = before is MISSING or before is None
    wraps = not is_first and any(inner is before for _, inner in reachable(value, ""))
    return Unsaved(key, part, is_first, replaces=not wraps)
