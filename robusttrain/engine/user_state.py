"""The state of the user's code on every rank: `on_save_state`, and the attributes that it changes.

It is recorded after each piece of the user's code, so a checkpoint never holds half of one.
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from robusttrain.distributed.buffers import Buffers
from robusttrain.distributed.communicator import Communicator
from robusttrain.engine.base_trainer import BaseTrainer, callbacks_of, overrides
from robusttrain.errors import ConfigError, TrainingFailed
from robusttrain.optim.several import containers_of, members
from robusttrain.rundir.events import EventLog
from robusttrain.state import findings, replay, values
from robusttrain.state.attributes import Attributes, Unsaved, address, callback_of_extra
from robusttrain.state.records import (
    SET,
    Entry,
    RankRecords,
    StateRecord,
    Updates,
)
from robusttrain.state.roster import StoredRoster, name_callbacks
from robusttrain.state.tracker import Key

TRAIN_START, EPOCH_START, STEP = "on_train_start", "on_epoch_start", "a training step"
EXTRA, _BUFFERS = "on_save_state", "buffers"  # paths in checkpoints
_BYTES_EACH_STEP, BYTES_EACH_EPOCH = 2**18, 2**25
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


@dataclasses.dataclass
class Recorded:
    """This rank's changes, before the exchange."""

    updates: Updates
    findings: findings.Findings
    is_frequent: bool


@dataclasses.dataclass
class UserState:
    _trainer: BaseTrainer
    _comm: Communicator
    _events: EventLog
    _model: nn.Module
    _optimizer: Optimizer
    _buffers: Buffers
    _datasets: Mapping[str, Any]
    _saved_elsewhere: list[Any]
    _sampler: Any

    def __post_init__(self) -> None:
        self.records = RankRecords(self._comm)
        self._has_extra = overrides(self._trainer, "on_save_state")
        self._told = {event.get("name") for event in self._events.read("state")}
        self.roster = name_callbacks([], (), None)
        self._is_active = False  # whether the last step changed anything
        self._changed_in_evaluation: set[Key] = set()
        self._has_just_evaluated = False
        self._equal_step_hooks = 0.0  # calls that changed the state, all of them alike on all ranks

    def watch(self, stored: StoredRoster | None) -> None:
        """Call it once all is built, and before anything is restored."""
        trainer, callbacks = self._trainer, callbacks_of(self._trainer)
        model, groups = self._model, containers_of(self._optimizer)
        parts = model.named_modules(prefix="model"), model.named_parameters("model"), groups.items()
        self.roster = name_callbacks(callbacks, itertools.chain(*parts), stored)
        if callbacks:  # their settings may differ by rank
            self.roster = self._comm.broadcast_object(self.roster, "the naming of the callbacks")
        if self.roster.notice:
            trainer.notify(self.roster.notice, "changed")
        self._callbacks = dict(zip(self.roster.stored, callbacks, strict=False))
        ignored = [self._optimizer, *members(self._optimizer), *self._saved_elsewhere]
        self.attributes = Attributes(
            trainer, model, self._datasets, ignored, self._callbacks, self._sampler, groups
        )
        self._structure = self._read_structure()

    def is_of_removed_callback(self, key: Key) -> bool:
        return self.roster.is_gone(callback_of_extra(key) or key[0])

    def ignore_reading(self, deep: bool) -> None:
        self.attributes.ignore_reading(deep)
        if self._has_just_evaluated:  # torchmetrics' objects are put back after on_eval_end
            self._has_just_evaluated = False
            self.note_evaluation()

    def has_changed(self) -> bool:
        """Quick. What changed in the last step may do so again in the backward pass, unseen."""
        is_live = self._has_extra or self._is_active or bool(self._buffers.local)
        return self.attributes.scan(deep=False) or is_live

    def note_evaluation(self, deep: bool = False) -> None:
        """Its evaluators and meters are made anew each time, and no step reads them."""
        self.attributes.scan(deep)
        self._changed_in_evaluation.update(self.attributes.changes)

    def take_dataset_change(self) -> bool:
        changed, self.attributes.dataset_has_changed = self.attributes.dataset_has_changed, False
        return changed

    def record(self, where: str, deep: bool, is_frequent: bool) -> Recorded:
        attributes, own = self.attributes, self.records.own
        has_new_structure = deep and self._structure != (structure := self._read_structure())
        if has_new_structure:
            self._structure = structure
            attributes.follow_structure(containers_of(self._optimizer))
        attributes.scan(deep)
        attributes.dataset_has_changed |= deep and not is_frequent  # then compare all of it
        found = self._kept_on_the_side() | self._observe_large(where) if deep else {}
        extra, is_replayed = self._extra(), where in (TRAIN_START, EPOCH_START)
        covered = {address(array) or -1 for array in values.arrays_in(extra)}
        updates, unsaved = attributes.record(covered, is_frequent, is_replayed)
        self._has_just_evaluated = where == "on_eval_end"
        if where == STEP:
            self._is_active = bool(updates)
        if is_replayed:
            epoch = self._trainer.epoch if where == EPOCH_START else replay.BEFORE_EPOCHS
            position = epoch, self._trainer.step
            evaluated = self._changed_in_evaluation
            made = [one for one in unsaved if one.value is not None or one.key not in evaluated]
            updates |= replay.record_call(own, updates, made, position, has_new_structure)
        elif unsaved or has_new_structure:
            updates |= dict.fromkeys(self._guards(where, updates, unsaved))
            found |= self._not_saved(where, unsaved, has_new_structure)
        if deep or not is_frequent:
            updates |= attributes.record_large()
        updates |= self._copies(EXTRA, extra) | self._local_buffers()
        return Recorded(updates, found, is_frequent)

    def exchange(self, own: Recorded, buffers_differ: bool) -> tuple[list[Updates], bool]:
        """On all ranks. Returns each rank's updates, and whether the buffers were agreed anew."""
        budget = _BYTES_EACH_STEP if own.is_frequent else BYTES_EACH_EPOCH
        updates, notes = self.records.exchange(own.updates, budget, (own.findings, buffers_differ))
        for found, _ in notes:
            self._tell(found)
        if must_agree := any(differ for _, differ in notes):
            self._buffers.agree()
            local, _ = self.records.exchange(self._local_buffers(), budget, None)
            updates = [before | after for before, after in zip(updates, local, strict=True)]
        return updates, must_agree

    def accept(self, updates: list[Updates], is_step_hook: bool = False) -> None:
        self.records.accept(updates)
        differ = any(one != updates[0] for one in updates)
        if is_step_hook:
            self._equal_step_hooks += -math.inf if differ else bool(updates[0])
        if self._comm.rank == 0 and differ:
            self._tell(findings.trained_apart(self.records.differing(), self.attributes.value))
            if "large" not in self._told and (large := self.records.incomplete()):
                self._tell(findings.too_large(large))

    def accept_for_all(self, own: Recorded) -> bool:
        """When a rank is lost after a step's hook: if the hook has been alike on all so far."""
        if is_alike := self._equal_step_hooks >= 2 * bool(own.updates):
            is_alike = not own.updates.keys() & self.records.differing()
        if is_alike:
            self.records.accept([own.updates] * self._comm.world_size)
        return is_alike

    def is_poisoned(self) -> bool:
        """Whether the step that is being skipped has left NaN behind."""
        self.attributes.scan(deep=False)
        changed = list(map(self.attributes.value, self.attributes.pending()))
        return not values.is_finite([changed, self._extra()])

    def roll_back(self, first_changes_too: bool) -> None:
        self.attributes.scan(deep=False)
        self.attributes.roll_back(attributes_in(self.records.own), first_changes_too)
        self.load_extra(self.records.own)
        self.attributes.forget_changes(self.records.own)

    def settle(self) -> None:
        """A step or a hook is complete."""
        self.attributes.large.settle()

    def record_unseen(self) -> None:
        """On all ranks. It records nothing of an evaluation or a step that was given up."""
        updates = self.attributes.record_hidden() | self.attributes.record_large()
        self.accept(self.exchange(Recorded(updates, {}, False), buffers_differ=False)[0])

    def prepare_save(self) -> None:
        """On all ranks."""
        self.record_unseen()
        self.records.gather()

    def prepare_rescue(self, interrupted: str | None) -> None:
        """Before one rank saves alone. `interrupted` names the code that did not finish."""
        attributes = self.attributes
        if keys := self.records.incomplete():
            problem = f"another rank has the only copy of its {findings.names(keys)}"
        elif keys := attributes.hidden_changes():
            problem = f"it is not known when {findings.names(keys)} changed"
        elif not attributes.large.is_intact(interrupted):
            problem = f"{findings.names(attributes.large.settled)} may be half-written"
        else:
            return self.records.refresh(attributes.record_large())
        raise TrainingFailed(f"{problem}. The run goes back to its last checkpoint.")

    def begin(self) -> None:
        """On all ranks, before the first step."""
        own = self.record("the start", deep=False, is_frequent=False)
        own.findings |= self._kept_on_the_side()
        self.accept(self.exchange(own, buffers_differ=True)[0])

    def _observe_large(self, where: str) -> findings.Findings:
        large = self.attributes.large
        written = [key for key in self.attributes.changes if key in large.settled]
        large.observe(where, bool(written))
        is_at_risk = where == STEP and written and not large.is_intact(STEP)
        return findings.written_in_steps(written) if is_at_risk else {}

    def _guards(self, where: str, updates: Updates, unsaved: list[Unsaved]) -> list[Key]:
        """Flags that say "it has been made", of something that a restart must make again."""
        holders = {one.key[0] for one in unsaved if one.is_first or where == STEP}
        guards = []
        for key in updates:
            is_first, value = key not in self.records.own, self.attributes.value(key)
            if where == STEP or key in self._changed_in_evaluation:
                is_flag = isinstance(value, bool | str | torch.device | torch.dtype | torch.Size)
                is_size = type(value) is tuple and all(type(item) is int for item in value)
                guards += [key] * ((is_flag or is_size) and (is_first or key[0] in holders))
            else:
                guards += [key] * (isinstance(value, bool) and is_first and key[0] in holders)
        return [key for key in guards if key[1] != "training" and "requires_grad" not in key[0]]

    def _not_saved(
        self, where: str, unsaved: list[Unsaved], has_new_structure: bool
    ) -> findings.Findings:
        found = findings.structure_changed(where) if has_new_structure and where != STEP else {}
        for one in unsaved:
            # A step that makes an object on first use makes it again after a restart.
            is_made_again = one.is_first and where == STEP and not _has_weights(one.part)
            if not is_made_again and one.key not in self._changed_in_evaluation:
                found |= findings.not_saved(one, where)
        return found

    def _copies(self, path: str, now: Mapping[Any, Any]) -> Updates:
        if not now and not (self._has_extra or path == _BUFFERS):
            return {}
        updates: Updates = {key: None for key in self.records.own if key[0] == path}
        for name, value in now.items():
            try:
                updates[path, name] = StateRecord(SET, values.encode(value, lambda _: None, True))
            except values.Unsavable as error:
                raise ConfigError(
                    f"on_save_state gave a {type(error.args[0]).__name__} in {name!r}, which a "
                    "checkpoint cannot hold without pickled code. Use tensors, arrays, numbers, "
                    "text, lists and dicts."
                ) from None
        return updates

    def _local_buffers(self) -> Updates:
        tensors = self._buffers.tensors() if self._buffers.local else {}
        return self._copies(_BUFFERS, {name: tensors.get(name) for name in self._buffers.local})

    def _decoded(self, entries: Mapping[Key, Entry], path: str) -> dict[Any, Any]:
        own = {key[1]: entry[0].value for key, entry in entries.items() if key[0] == path}
        return {name: values.decode(value, {}, self._comm.device) for name, value in own.items()}

    def _extra(self) -> dict[Any, Any]:
        """What `on_save_state` gives: the trainer's, and each callback's."""
        if not self._has_extra:
            return {}
        extra = _saved_by(self._trainer)
        for path, callback in self._callbacks.items():
            extra |= {(path, k): v for k, v in _saved_by(callback, self._trainer).items()}
        return extra

    def load_extra(self, entries: Mapping[Key, Entry]) -> None:
        by_owner: dict[str | None, dict[Any, Any]] = {}
        for name, value in self._decoded(entries, EXTRA).items():
            owner = callback_of_extra((EXTRA, name))
            by_owner.setdefault(owner, {})[name[1] if owner else name] = value
        if None in by_owner:
            self._trainer.on_load_state(by_owner[None])
        for path, callback in self._callbacks.items():
            if path in by_owner:
                callback.on_load_state(self._trainer, by_owner[path])

    def load_local_buffers(self, entries: Mapping[Key, Entry]) -> None:
        for name, tensor in self._decoded(entries, _BUFFERS).items():
            prefix, _, key = name.rpartition(".")
            self._model.get_submodule(prefix).register_buffer(key, tensor)

    def _read_structure(self) -> list[Any]:
        modules = list(self._model.modules())
        hooks = [len(vars(module).get(name, ())) for module in modules for name in _HOOKS]
        hooks += [len(parameter._backward_hooks or ()) for parameter in self._model.parameters()]
        groups = [len(group["params"]) for group in self._optimizer.param_groups]
        return [*map(id, itertools.chain(modules, self._model.parameters())), hooks, groups]

    def _kept_on_the_side(self) -> findings.Findings:
        kinds = (k for one in (self._trainer, *self._callbacks.values()) for k in type(one).__mro__)
        methods: Any = (vars(kind).get("on_save_state") for kind in kinds)
        named = {name for m in methods if hasattr(m, "__code__") for name in m.__code__.co_names}
        finder = self.attributes.finder
        return findings.kept_on_the_side(finder.objects, finder.holds_state, named)

    def _tell(self, found: findings.Findings) -> None:
        for name, message in found.items():
            if self._comm.rank == 0 and name not in self._told:
                self._told.add(name)
                self._events.announce("state", self._trainer.step, message, name=name)


def _saved_by(owner: Any, *arguments: Any) -> dict[Any, Any]:
    state = owner.on_save_state(*arguments)
    try:
        return dict(state)
    except (TypeError, ValueError):
        raise ConfigError(
            f"{type(owner).__name__}.on_save_state returned {type(state).__name__}. Return a "
            'dict, such as {"count": self.count}, or {} if there is nothing to save yet.'
        ) from None


def _has_weights(value: Any) -> bool:
    return isinstance(value, nn.Module) and next(value.parameters(), None) is not None


def attributes_in(entries: Mapping[Key, Entry]) -> dict[Key, Entry]:
    return {k: entry for k, entry in entries.items() if k[0] not in (EXTRA, _BUFFERS, replay.CALLS)}
