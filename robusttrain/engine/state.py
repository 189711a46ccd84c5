"""Everything that a checkpoint holds. This file alone ensures that half a step is never saved."""

import contextlib
import copy
import dataclasses
import enum
from collections.abc import Callable, Iterator
from typing import Any

from filelock import FileLock
from torch import Tensor, nn
from torch.optim import Optimizer

from robusttrain.checkpoint.snapshot import Snapshotter, not_finite, revive
from robusttrain.checkpoint.store import CheckpointStore
from robusttrain.distributed.buffers import Buffers, shape_buffers
from robusttrain.distributed.communicator import Communicator
from robusttrain.distributed.consistency import weight_differences
from robusttrain.engine.base_trainer import BaseTrainer, overrides
from robusttrain.engine.resuming import Replay, Resumer, changes_structure, from_extra
from robusttrain.engine.runtime import Progress
from robusttrain.engine.train_data import TrainData
from robusttrain.engine.undo import BeforeHook, Undo, full_backup
from robusttrain.engine.user_state import EPOCH_START, STEP, TRAIN_START, UserState
from robusttrain.errors import ConfigError, PeerLost, TrainingFailed
from robusttrain.optim.defaults import align_state
from robusttrain.optim.ema import EMA
from robusttrain.optim.schedule import Schedule
from robusttrain.optim.several import load_in_place
from robusttrain.state.records import Updates
from robusttrain.state.replay import BEFORE_EPOCHS
from robusttrain.state.values import arrays_in
from robusttrain.watch import heartbeat
from robusttrain.watch.heartbeat import Phase

# After these steps of a run the replicas are compared; a save compares them too.
_COMPARED_STEPS = (1, 3, 10, 30, 100)
# In these steps of each start, and in every multiple of the last, attributes are read by content.
_DEEP_STEPS = (1, 2, 3, 10, 30, 100, 300)


class Drifted(TrainingFailed):
    """The ranks' weights differ."""


@dataclasses.dataclass(frozen=True)
class Components:
    """The objects that a training step changes."""

    model: nn.Module
    parameters: list[Tensor]  # the model's; kept up to date when a hook adds some
    buffers: Buffers
    optimizer: Optimizer
    scheduler: Schedule
    scaler: Any
    ema: EMA | None


class _Stage(enum.Enum):
    BETWEEN_STEPS = enum.auto()  # can be saved
    COMPUTING = enum.auto()  # can be saved after a rollback, unless a hook has changed the weights
    IN_HOOK = enum.auto()  # the same
    INCONSISTENT = enum.auto()  # is being restored or updated, or the ranks differ


@dataclasses.dataclass
class TrainingState:
    _trainer: BaseTrainer
    _comm: Communicator
    _components: Components
    _user: UserState
    _data: TrainData
    _progress: Progress
    _store: CheckpointStore

    def __post_init__(self) -> None:
        self._stage = _Stage.INCONSISTENT
        self._stored: dict[str, Any] | None = None
        self._staged: list[Updates] | None = None
        self._undo_hook: Undo | None = None
        self._undo_eval_hooks: Undo | None = None  # from on_eval_start until on_eval_end returns
        self.running: str | None = None  # the user's code that has begun and not finished
        self._steps = 0  # begun in this process
        self._writing_hooks: set[str] = set()  # those of every step that write weights unseen

    def restore(self, stored: dict[str, Any]) -> None:
        """The position, and whatever fits the model as it is built. `resume` does the rest."""
        self._stored, device = stored, self._comm.device
        ranks = stored.get("ranks") or from_extra(revive(stored["extra"], device))
        stored["ranks"] = revive(ranks, device)
        self._progress.load(stored["progress"])
        self._data.load_state_dict(revive(stored.get("data") or {}, device))
        if changes_structure(stored["ranks"]):
            own = self._components.model.state_dict()
            fitting = {k: v for k, v in stored["model"].items() if _fits(own.get(k), v)}
            self._components.model.load_state_dict(fitting, strict=False)
        elif self._repeats_hooks:
            # The optimizer would keep these tensors, and the repeated hook might write to them.
            self._load(stored | {"optimizer": copy.deepcopy(stored["optimizer"])})
        else:
            self._load(stored)

    def resume(self, replay: Replay, train_start: Callable[[], None]) -> None:
        """Call it once, on all ranks, before the first step."""
        stored, self._stored, progress = self._stored, None, self._progress
        self._user.watch(stored and stored.get("callbacks", {}))
        has_start_hook = overrides(self._trainer, TRAIN_START)
        if stored:
            calls = {BEFORE_EPOCHS: 0} if has_start_hook else {}
            if progress.epoch_has_begun:
                calls[progress.epoch] = progress.step - progress.batch
            resumer = Resumer(self._trainer, self._comm, self._store.events, self._user)
            finish = resumer.restore(stored["ranks"], replay, calls)
            if self._repeats_hooks or changes_structure(stored["ranks"]):
                self._load(stored)
            finish()
        elif has_start_hook:  # before the first on_save_state, which may need what it makes
            self.run_hook(TRAIN_START, train_start)
            if self._components.ema:
                self._components.ema.restart()
        self._user.begin()
        self._follow_model()
        self._settle()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """One step, which is rolled back unless it commits.

        After an exception the rollback is left to `rescue`, since the device may be blocked.
        """
        if self._progress.step in _COMPARED_STEPS:
            self._require_equal_replicas()
        self._steps += 1
        self._components.buffers.snapshot()
        self._user.ignore_reading(self._is_deep)
        self._stage, self.running = _Stage.COMPUTING, STEP
        yield
        if self._stage is _Stage.COMPUTING:
            self._user.roll_back(self._components.buffers.layout_has_changed())
            self._components.buffers.roll_back()
            self._settle()

    def run_in_step(self, name: str, hook: Callable[[], None]) -> None:
        """A hook inside the transaction. Its changes count as the step's."""
        note_writes = self._guard_hook(name, self._is_deep, is_frequent=True)
        hook()
        note_writes()

    def has_changed(self) -> bool:
        """After the last forward pass: whether this rank has state that the others must learn."""
        has_new_layout = self._components.buffers.layout_has_changed()
        return self._user.has_changed() or has_new_layout or self._is_deep

    def prepare_update(self, any_rank_has_changed: bool) -> None:
        """On all ranks, before the commit, so that each can then save the step alone."""
        buffers, has_agreed = self._components.buffers, False
        if any_rank_has_changed:
            own = self._user.record(STEP, self._is_deep, is_frequent=True)
            self._staged, has_agreed = self._user.exchange(own, buffers.layout_has_changed())
        if has_agreed:
            self._follow_model()
        else:
            buffers.finish_broadcast()

    def prepare_skip(self, is_spike: bool) -> None:
        """The same for a skipped step. A counter goes on, unless the step has spoilt something."""
        buffers = self._components.buffers
        if is_spike or buffers.layout_has_changed() or self._user.is_poisoned():
            self._user.roll_back(first_changes_too=True)
        buffers.roll_back()
        own = self._user.record(STEP, self._is_deep, is_frequent=True)
        self._staged, _ = self._user.exchange(own, buffers_differ=False)

    @contextlib.contextmanager
    def commit(
        self, pending: list[str], row: dict[str, Any] | None, bad_samples: int
    ) -> Iterator[None]:
        """The only place to change the weights in a step. It ends by counting the step."""
        assert self._stage is _Stage.COMPUTING
        heartbeat.current().enter(Phase.COMMITTING)
        self._stage, progress = _Stage.INCONSISTENT, self._progress
        yield
        if self._staged:
            self._user.accept(self._staged)
        self._staged = None
        progress.step += 1
        progress.batch += 1
        progress.bad_samples += bad_samples
        progress.owed, progress.row = pending, row or progress.row
        self._settle()

    def run_hook(
        self, name: str, hook: Callable[[], None], mark_done: Callable[[], None] | None = None
    ) -> None:
        """On all ranks. An interrupted hook runs again, so none of its effects may be saved.

        `mark_done` is given for the hook of every step, which is looked at less closely.
        """
        user, buffers, is_frequent = self._user, self._components.buffers, mark_done is not None
        is_written = overrides(self._trainer, name) or self._undo_eval_hooks is not None
        deep = is_written and (self._is_deep or not is_frequent)
        buffers.snapshot()
        user.ignore_reading(deep)
        note_writes = self._guard_hook(name, deep, is_frequent)
        self._stage, self.running = _Stage.IN_HOOK, name if is_written else None
        hook()
        own = user.record(name, deep, is_frequent)
        note_writes()
        buffers_differ = not is_frequent or buffers.were_written()
        try:
            updates, has_agreed = user.exchange(own, buffers_differ)
        except PeerLost:
            if mark_done and not buffers_differ and user.accept_for_all(own):
                mark_done()
                self._settle()
            raise
        user.accept(updates, is_step_hook=is_frequent)
        if has_agreed or deep:
            self._follow_model()
        self._settle()

    def begin_evaluation(self, hook: Callable[[], None]) -> None:
        """`on_eval_start` is recorded together with `on_eval_end`, which often reverses it.

        If the evaluation between them is interrupted, both run again, from the state before.
        """
        self._user.record_unseen()  # so that every later change is known to be the evaluation's
        parts, large = self._components, list(self._user.attributes.large.settled.values())
        self._undo_eval_hooks = full_backup(parts.model, parts.optimizer, arrays_in(large))
        self._user.ignore_reading(deep=True)
        hook()
        self._user.note_evaluation(deep=True)

    def run_last_hook(self, hook: Callable[[], None]) -> None:
        """After the last checkpoint, which holds none of its effects: it may have to run again."""
        self._comm.barrier("the wait for the last checkpoint")
        self._stage = _Stage.INCONSISTENT
        hook()
        self._comm.barrier("the wait for on_train_end")
        if bad := next(not_finite(dict(self._components.model.named_parameters())), None):
            raise TrainingFailed(
                f"on_train_end has left NaN or infinity in {bad}, so the final weights were not "
                "written. Mend the hook, and run the same command again: no step is lost."
            )

    @contextlib.contextmanager
    def evaluated_weights(self) -> Iterator[nn.Module]:
        """The model, with the EMA's weights in it if there is an EMA."""
        parts = self._components
        with parts.ema.applied() if parts.ema else contextlib.nullcontext():
            yield parts.model

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Each rank scores other samples, so what they do to the buffers is undone."""
        with self._components.buffers.unchanged():
            yield
        self._user.note_evaluation()

    def save(self, in_background: bool) -> None:
        """On all ranks, between steps."""
        assert self._stage is _Stage.BETWEEN_STEPS
        heartbeat.current().enter(Phase.SAVING)
        if not self._undo_evaluation():
            raise TrainingFailed(
                "The evaluation was stopped after on_eval_start had changed the model's layers, "
                "so this step was not saved. The run goes on from its last checkpoint."
            )
        self._require_equal_replicas()
        self._user.prepare_save()
        self._data.prepare_save(is_alone=False)
        if self._comm.rank == 0:
            save = self._store.save_in_background if in_background else self._store.save
            save(self._progress.step, self._state_dict(), self._parameter_names())

    def rescue(self) -> None:
        """After a fault: save the last finished step on this rank alone, with no collective."""
        step = self._progress.step
        if self._stage is not _Stage.INCONSISTENT and step:
            self._comm.free_device()
            heartbeat.current().enter(Phase.SAVING)
            if self._undo_hook and not (self._undo_eval_hooks or self._undo_hook()):
                return
            if self._stage is not _Stage.BETWEEN_STEPS:
                self._components.buffers.roll_back()
            if not self._undo_evaluation():
                return
            self._store.finish()
            with FileLock(self._comm.control.path / "rescue.lock"):  # one rank's copy is enough
                if max(self._store.folder.saved_steps(), default=0) < step:
                    self._data.prepare_save(is_alone=True)
                    self._user.prepare_rescue(self.running)
                    names = self._parameter_names()
                    self._store.save(step, self._state_dict(), names, verify=False)

    def require_storable(self) -> None:
        """Refuse state that a checkpoint cannot hold now, rather than at the first save."""
        state = {**self._state_dict(), "model": None, "optimizer": None, "average": None}
        Snapshotter().take(state, copy=False)

    def require_finite_weights(self) -> None:
        if bad := next(not_finite(dict(self._components.model.named_parameters())), None):
            raise TrainingFailed(
                f"By step {self._progress.step}, {bad} holds NaN or infinity, though its gradients "
                "were finite. These weights were not saved. Lower optim.lr."
            )

    @property
    def _is_deep(self) -> bool:
        return self._steps in _DEEP_STEPS or self._steps % _DEEP_STEPS[-1] == 0

    @property
    def _repeats_hooks(self) -> bool:
        return overrides(self._trainer, TRAIN_START) or overrides(self._trainer, EPOCH_START)

    def _settle(self) -> None:
        self._user.settle()
        self._stage, self.running = _Stage.BETWEEN_STEPS, None
        self._undo_hook = self._undo_eval_hooks = None

    def _load(self, stored: dict[str, Any]) -> None:
        parts, device = self._components, self._comm.device
        try:
            shape_buffers(parts.model, stored["model"], device)
            parts.model.load_state_dict(stored["model"])
            load_in_place(parts.optimizer, stored["optimizer"])
        except (RuntimeError, ValueError) as error:
            raise ConfigError(
                f"The checkpoint in {self._store.folder.name} does not fit the model that the code "
                f"builds now: {str(error)[:600]}\nPut the code back, or set run.dir to a new "
                "folder."
            ) from None
        align_state(parts.optimizer)
        optional = {"scheduler": parts.scheduler, "scaler": parts.scaler, "average": parts.ema}
        for key, part in optional.items():
            if part and stored[key]:
                part.load_state_dict(revive(stored[key], device))

    def _follow_model(self) -> None:
        parts = self._components
        parts.parameters[:] = parts.model.parameters()
        if parts.ema:
            parts.ema.forget(parts.buffers.irregular)

    def _require_equal_replicas(self) -> None:
        parts = self._components
        shared = {k: v for k, v in parts.model.state_dict().items() if k not in parts.buffers.local}
        if differences := weight_differences(self._comm, shared):
            self._stage = _Stage.INCONSISTENT
            raise Drifted(
                f"By step {self._progress.step}, the ranks' weights have drifted apart:"
                f"{differences}\nLook for code that changes the model on some ranks only, or from "
                "a rank's own batch; if there is none, run `robusttrain doctor`."
            )

    def _guard_hook(self, name: str, deep: bool, is_frequent: bool) -> Callable[[], None]:
        """Be ready to undo the hook. Call the result once it has returned."""
        parts = self._components
        before = BeforeHook(parts.model, parts.parameters, parts.optimizer, deep)
        self._undo_hook = lambda: name not in self._writing_hooks and before.undo()

        def note_writes() -> None:
            if is_frequent and before.content_has_changed():
                self._writing_hooks.add(name)

        return note_writes

    def _undo_evaluation(self) -> bool:
        undo, self._undo_eval_hooks = self._undo_eval_hooks, None
        if undo:
            self._user.note_evaluation(deep=True)
        return undo is None or undo()

    def _parameter_names(self) -> list[str]:
        return [name for name, _ in self._components.model.named_parameters()]

    def _state_dict(self) -> dict[str, Any]:
        parts = self._components
        return {
            "progress": dataclasses.asdict(self._progress),
            "model": parts.model.state_dict(),
            "optimizer": parts.optimizer.state_dict(),
            "scheduler": parts.scheduler.state_dict(),
            "scaler": parts.scaler and parts.scaler.state_dict(),
            "average": parts.ema and parts.ema.state_dict(),
            "data": self._data.state_dict(),
            "extra": {},  # older checkpoints hold `on_save_state` here, for all ranks
            "ranks": self._user.records.stored(),
            "callbacks": self._user.roster.stored,
        }


def _fits(own: Any, stored: Any) -> bool:
    return isinstance(own, Tensor) and isinstance(stored, Tensor) and own.shape == stored.shape
