"""One way to step torch's schedulers, timm's, and those that wait for a plateau."""

from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from robusttrain.errors import ConfigError


class Schedule:
    """Wraps what `build_scheduler` returned. None keeps the learning rate constant."""

    def __init__(self, scheduler: Any, steps_per_epoch: int | None) -> None:
        if scheduler is not None and not hasattr(scheduler, "step"):
            raise ConfigError(
                f"build_scheduler returned {type(scheduler).__name__}. Return one scheduler, or "
                "None. Of the pair that timm's create_scheduler gives, return the first."
            )
        self.scheduler = scheduler
        self.steps_per_epoch = steps_per_epoch
        # timm's are told the step or the epoch, and ignore the one that they are not written in.
        self.is_timm = hasattr(scheduler, "step_update")
        inner = getattr(scheduler, "lr_scheduler", None) if self.is_timm else scheduler
        self.plateau: Any = inner if isinstance(inner, ReduceLROnPlateau) else None

    @property
    def parts(self) -> list["Schedule"]:
        """One for each scheduler."""
        return [self]

    def start_epoch(self, epoch: int) -> None:
        """Repeating it changes nothing."""
        if self.is_timm and epoch:
            self.scheduler.step(epoch)

    def after_step(self, finished_steps: int) -> None:
        if self.is_timm:
            self.scheduler.step_update(finished_steps)
        elif self.scheduler is not None and not self.plateau:
            self.scheduler.step()

    def after_evaluation(self, score: float, finished_steps: int, epoch: int) -> None:
        if self.plateau and self.is_timm:
            finished = finished_steps // self.steps_per_epoch if self.steps_per_epoch else epoch
            self.scheduler.step(finished, score)
        elif self.plateau:
            self.scheduler.step(score)

    def state_dict(self) -> dict[str, Any]:
        state = {} if self.scheduler is None else self.scheduler.state_dict()
        if self.plateau and self.is_timm:  # timm leaves out the count of bad evaluations
            rates = getattr(self.scheduler, "restore_lr", None)
            state = {**state, "plateau": self.plateau.state_dict(), "restore_lr": rates}
        return _without_code(state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.scheduler is not None:
            self.scheduler.load_state_dict(state)
        if self.plateau and self.is_timm:
            self.plateau.load_state_dict(state["plateau"])
            self.scheduler.restore_lr = state["restore_lr"]


class Schedules(Schedule):
    """The schedules of several optimizers."""

    def __init__(self, parts: list[Schedule], steps_per_epoch: int | None) -> None:
        super().__init__(None, steps_per_epoch)
        self._parts = parts
        self.scheduler = tuple(part.scheduler for part in parts)
        self.plateau = next((part.plateau for part in parts if part.plateau), None)

    @property
    def parts(self) -> list[Schedule]:
        return self._parts

    def start_epoch(self, epoch: int) -> None:
        for part in self.parts:
            part.start_epoch(epoch)

    def after_step(self, finished_steps: int) -> None:
        for part in self.parts:
            part.after_step(finished_steps)

    def after_evaluation(self, score: float, finished_steps: int, epoch: int) -> None:
        for part in self.parts:
            part.after_evaluation(score, finished_steps, epoch)

    def state_dict(self) -> dict[str, Any]:
        return {"parts": [part.state_dict() for part in self.parts]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state.get("parts", ())) != len(self.parts):
            raise ConfigError(
                "build_scheduler returns another number of schedulers than the checkpoint holds. "
                "Put the code back, or set run.dir to a new folder."
            )
        for part, own in zip(self.parts, state["parts"], strict=True):
            part.load_state_dict(own)


def _without_code(value: Any) -> Any:
    """A scheduler's state may hold functions, which `build_scheduler` creates again."""
    if type(value) is dict:
        return {key: _without_code(item) for key, item in value.items() if not callable(item)}
    return [_without_code(item) for item in value] if type(value) is list else value
