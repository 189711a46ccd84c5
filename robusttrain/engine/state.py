"""Everything that a checkpoint holds, and the saving and restoring of it."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from filelock import FileLock
from torch import nn
from torch.optim import Optimizer

from robusttrain.checkpoint.snapshot import not_finite, revive
from robusttrain.checkpoint.store import CheckpointStore
from robusttrain.distributed.buffers import Buffers
from robusttrain.distributed.communicator import Communicator
from robusttrain.distributed.consistency import weight_differences
from robusttrain.engine.runtime import Progress
from robusttrain.errors import ConfigError, TrainingFailed
from robusttrain.optim.defaults import align_state
from robusttrain.optim.ema import EMA
from robusttrain.watch import heartbeat
from robusttrain.watch.heartbeat import Phase

if TYPE_CHECKING:
    from robusttrain.engine.trainer import Trainer


@dataclasses.dataclass
class TrainingState:
    trainer: "Trainer"
    comm: Communicator
    store: CheckpointStore
    model: nn.Module
    buffers: Buffers
    optimizer: Optimizer
    scheduler: Any
    scaler: Any
    average: EMA | None
    is_whole: bool = False  # whether this is a step's end, or can be rolled back to one
    is_mid_step: bool = False

    def __post_init__(self) -> None:
        self._has_extra = self.trainer._overrides("on_save_state")
        self._extra_before_step: Any = None
        self._parameters = list(self.model.parameters())
        names = [name for name, _ in self.model.named_parameters()]
        self.store.must_be_finite = lambda state: {
            "model": {name: state["model"].get(name) for name in names},
            "optimizer": state["optimizer"]["state"],
            "average": state["average"],
        }

    @property
    def progress(self) -> Progress:
        return self.trainer._runtime.progress

    def copy_of_extra(self) -> dict[str, Any]:
        """The subclass's own state, as it is now."""
        return copy.deepcopy(dict(self.trainer.on_save_state())) if self._has_extra else {}

    def begin_step(self) -> None:
        """Remember what a forward pass can change. The weights change only at the commit."""
        self.buffers.remember()
        self._extra_before_step = self.copy_of_extra()
        self.is_mid_step = True

    def undo_step(self) -> None:
        self.buffers.roll_back()
        if self._has_extra:
            self.trainer.on_load_state(self._extra_before_step)
        self.is_mid_step = False

    @contextlib.contextmanager
    def in_hook(self) -> Iterator[None]:
        """A hook that is cut short runs again after the restart, so no half of it may be saved."""
        extra = self.copy_of_extra()
        versions = [parameter._version for parameter in self._parameters]
        try:
            yield
        except BaseException:
            was_whole, self.is_whole = self.is_whole, False
            if extra:
                self.trainer.on_load_state(extra)
            self.is_whole = was_whole and versions == [p._version for p in self._parameters]
            raise

    @contextlib.contextmanager
    def evaluated_weights(self) -> Iterator[None]:
        with self.average.applied() if self.average else contextlib.nullcontext():
            yield

    def as_dict(self) -> dict[str, Any]:
        return {
            "progress": dataclasses.asdict(self.progress),
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self.scheduler and _without_code(self.scheduler.state_dict()),
            "scaler": self.scaler and self.scaler.state_dict(),
            "average": self.average and self.average.state_dict(),
            "extra": self.trainer.on_save_state(),
        }

    def restore(self, stored: dict[str, Any]) -> None:
        try:
            self.model.load_state_dict(stored["model"])
            self.optimizer.load_state_dict(stored["optimizer"])
        except (RuntimeError, ValueError) as error:
            raise ConfigError(
                f"The checkpoint in {self.store.folder.name} does not fit the model that the code "
                f"builds now: {str(error)[:600]}\nPut the code back, or set run.dir to a new "
                "folder."
            ) from None
        align_state(self.optimizer)
        for name in ("scheduler", "scaler", "average"):
            if (part := getattr(self, name)) and stored[name]:
                part.load_state_dict(revive(stored[name], self.comm.device))
        self.trainer._runtime.progress = Progress(**stored["progress"])
        if stored["extra"]:
            self.trainer.on_load_state(revive(stored["extra"], self.comm.device))

    def save(self, in_background: bool) -> None:
        """On all ranks, at a step's end."""
        heartbeat.current().enter(Phase.SAVING)
        if differences := weight_differences(self.comm, self.model.state_dict()):
            self.is_whole = False
            raise TrainingFailed(
                f"By step {self.progress.step}, the ranks' weights have drifted apart:{differences}"
                "\nThey were not saved. Look for code that changes the model on some ranks only, "
                "or from a rank's own batch; if there is none, run `robusttrain doctor`."
            )
        if self.comm.rank == 0:
            save = self.store.save_in_background if in_background else self.store.save
            save(self.progress.step, self.as_dict())

    def rescue(self) -> None:
        """Save the last whole step alone, with no collective."""
        step = self.progress.step
        if self.is_whole and step:
            self.comm.free_device()
            heartbeat.current().enter(Phase.SAVING)
            if self.is_mid_step:
                self.undo_step()
            self.store.finish()
            with FileLock(self.comm.control.path / "rescue.lock"):  # one survivor's copy is enough
                if max(self.store.folder.saved_steps(), default=0) < step:
                    self.store.save(step, self.as_dict(), verify=False)

    def require_finite_weights(self) -> None:
        if bad := next(not_finite(dict(self.model.named_parameters())), None):
            raise TrainingFailed(
                f"By step {self.progress.step}, {bad} holds NaN or infinity, though its gradients "
                "were finite. These weights were not saved. Lower optim.lr."
            )


def _without_code(value: Any) -> Any:
    """A scheduler's state may hold its functions, which `build_scheduler` makes again."""
    if type(value) is dict:
        return {key: _without_code(item) for key, item in value.items() if not callable(item)}
    return [_without_code(item) for item in value] if type(value) is list else value
