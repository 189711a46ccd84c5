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
            return {**state, "plateau": self.plateau.state_dict(), "restore_lr": rates}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.scheduler is not None:
            self.scheduler.load_state_dict(state)
        if self.plateau and self.is_timm:
            self.plateau.load_state_dict(state["plateau"])
            self.scheduler.restore_lr = state["restore_lr"]
