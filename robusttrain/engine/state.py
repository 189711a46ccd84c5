"""Everything that a checkpoint holds. This file alone ensures that half a step is never saved."""

import contextlib
import copy
import dataclasses
import enum
from collections.abc import Callable, Iterator
from typing import Any

from filelock import FileLock
from torch import nn
from torch.optim import Optimizer

from robusttrain.checkpoint.snapshot import Snapshotter, not_finite, revive
from robusttrain.checkpoint.store import CheckpointStore
from robusttrain.distributed.buffers import Buffers
from robusttrain.distributed.communicator import Communicator
from robusttrain.distributed.consistency import weight_differences
from robusttrain.engine.base_trainer import BaseTrainer, overrides
from robusttrain.engine.runtime import Progress
from robusttrain.errors import ConfigError, TrainingFailed
from robusttrain.optim.defaults import align_state
from robusttrain.optim.ema import EMA
from robusttrain.watch import heartbeat
from robusttrain.watch.heartbeat import Phase


@dataclasses.dataclass(frozen=True)
class Components:
    """The objects that a training step changes."""

    model: nn.Module
    buffers: Buffers
    optimizer: Optimizer
    scheduler: Any
    scaler: Any
    ema: EMA | None


class _Stage(enum.Enum):
    BETWEEN_STEPS = enum.auto()  # can be saved
    COMPUTING = enum.auto()  # can be saved after a rollback
    INCONSISTENT = enum.auto()  # is being restored or updated, or the ranks differ


@dataclasses.dataclass
class TrainingState:
    _trainer: BaseTrainer
    _comm: Communicator
    _components: Components
    _progress: Progress
    _store: CheckpointStore

    def __post_init__(self) -> None:
        self._parameters = dict(self._components.model.named_parameters())
        self._has_extra = overrides(self._trainer, "on_save_state")
        self._extra_before_step: dict[str, Any] = {}
        self._stage = _Stage.INCONSISTENT

    @property
    def can_be_saved(self) -> bool:
        return self._stage is not _Stage.INCONSISTENT

    def resume(self, begin_epoch: Callable[[], None]) -> None:
        """Call it once, before the first step. In mid-epoch, it repeats the epoch's start."""
        if self._progress.epoch_has_begun:
            extra = self._copy_extra()
            begin_epoch()
            if extra:  # on_epoch_start has now run twice for this epoch
                self._trainer.on_load_state(extra)
        self._stage = _Stage.BETWEEN_STEPS

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """One step, which is rolled back unless it commits.

        After an exception the rollback is left to `rescue`, since the device may be blocked.
        """
        self._components.buffers.snapshot()
        self._extra_before_step = self._copy_extra()
        self._stage = _Stage.COMPUTING
        yield
        self._roll_back()

    @contextlib.contextmanager
    def commit(
        self, pending: list[str], row: dict[str, Any] | None, bad_samples: int
    ) -> Iterator[None]:
        """The only place to change the weights in a step. It ends by counting the step."""
        assert self._stage is _Stage.COMPUTING
        heartbeat.current().enter(Phase.COMMITTING)
        self._stage, progress = _Stage.INCONSISTENT, self._progress
        yield
        progress.step += 1
        progress.batch += 1
        progress.bad_samples += bad_samples
        progress.owed, progress.row = pending, row or progress.row
        self._stage = _Stage.BETWEEN_STEPS

    @contextlib.contextmanager
    def in_hook(self) -> Iterator[None]:
        """An interrupted hook runs again after the restart, so its effects must not be saved."""
        extra, versions = self._copy_extra(), self._weight_versions()
        try:
            yield
        except BaseException:
            before, self._stage = self._stage, _Stage.INCONSISTENT
            if extra:
                self._trainer.on_load_state(extra)
            if versions == self._weight_versions():
                self._stage = before
            raise

    @contextlib.contextmanager
    def evaluated_weights(self) -> Iterator[nn.Module]:
        """The model, with the EMA's weights in it if there is an EMA."""
        parts = self._components
        with parts.ema.applied() if parts.ema else contextlib.nullcontext():
            yield parts.model

    def save(self, in_background: bool) -> None:
        """On all ranks, between steps."""
        assert self._stage is _Stage.BETWEEN_STEPS
        heartbeat.current().enter(Phase.SAVING)
        step = self._progress.step
        if differences := weight_differences(self._comm, self._components.model.state_dict()):
            self._stage = _Stage.INCONSISTENT
            raise TrainingFailed(
                f"By step {step}, the ranks' weights have drifted apart:{differences}"
                "\nThey were not saved. Look for code that changes the model on some ranks only, "
                "or from a rank's own batch; if there is none, run `robusttrain doctor`."
            )
        if self._comm.rank == 0:
            save = self._store.save_in_background if in_background else self._store.save
            save(step, self._state_dict(), self._parameters)

    def rescue(self) -> None:
        """After a fault: save the last finished step on this rank alone, with no collective."""
        step = self._progress.step
        if self.can_be_saved and step:
            self._comm.free_device()
            heartbeat.current().enter(Phase.SAVING)
            self._roll_back()
            self._store.finish()
            with FileLock(self._comm.control.path / "rescue.lock"):  # one rank's copy is enough
                if max(self._store.folder.saved_steps(), default=0) < step:
                    self._store.save(step, self._state_dict(), self._parameters, verify=False)

    def restore(self, stored: dict[str, Any]) -> None:
        parts, device = self._components, self._comm.device
        try:
            parts.model.load_state_dict(stored["model"])
            parts.optimizer.load_state_dict(stored["optimizer"])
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
        self._progress.load(stored["progress"])
        if stored["extra"]:
            self._trainer.on_load_state(revive(stored["extra"], device))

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

    def _roll_back(self) -> None:
        """Undo what a forward pass can change. The weights change only in `commit`."""
        if self._stage is _Stage.COMPUTING:
            self._components.buffers.roll_back()
            if self._has_extra:
                self._trainer.on_load_state(self._extra_before_step)
            self._stage = _Stage.BETWEEN_STEPS

    def _state_dict(self) -> dict[str, Any]:
        parts = self._components
        return {
            "progress": dataclasses.asdict(self._progress),
            "model": parts.model.state_dict(),
            "optimizer": parts.optimizer.state_dict(),
            "scheduler": parts.scheduler and _without_code(parts.scheduler.state_dict()),
            "scaler": parts.scaler and parts.scaler.state_dict(),
            "average": parts.ema and parts.ema.state_dict(),
            "extra": self._trainer.on_save_state(),
        }

    def _copy_extra(self) -> dict[str, Any]:
        """The subclass's own state."""
        return copy.deepcopy(dict(self._trainer.on_save_state())) if self._has_extra else {}

    def _weight_versions(self) -> list[int]:
        return [parameter._version for parameter in self._parameters.values()]


def _without_code(value: Any) -> Any:
    """A scheduler's state may hold functions, which `build_scheduler` creates again."""
    if type(value) is dict:
        return {key: _without_code(item) for key, item in value.items() if not callable(item)}
    return [_without_code(item) for item in value] if type(value) is list else value
