"""Call the hooks of the trainer and its callbacks: seeded, and undone if they are interrupted."""

import contextlib
import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from robusttrain.data.seeding import Purpose, mix, seed_generators
from robusttrain.engine.base_trainer import BaseTrainer, call_hook, in_use, overrides
from robusttrain.engine.post_step import HOOK
from robusttrain.engine.runtime import Progress
from robusttrain.engine.state import TrainingState
from robusttrain.engine.user_state import EPOCH_START, TRAIN_START
from robusttrain.optim.freezing import Freezer
from robusttrain.state.replay import BEFORE_EPOCHS
from robusttrain.watch import heartbeat
from robusttrain.watch.heartbeat import Phase

BEFORE_OPTIMIZER_STEP = "on_before_optimizer_step"
_SEEDS: dict[str, tuple[int, ...]] = {  # stored runs depend on these numbers
    TRAIN_START: (Purpose.EPOCH_HOOK, 1),
    EPOCH_START: (Purpose.EPOCH_HOOK,),
    BEFORE_OPTIMIZER_STEP: (Purpose.STEP_HOOK, 1),
    "on_step_end": (Purpose.STEP_HOOK,),
    "on_eval_start": (Purpose.EVALUATION, 1),
    "on_eval_end": (Purpose.EVALUATION,),
    "on_train_end": (Purpose.EPOCH_HOOK, 2),
}


@dataclasses.dataclass
class Hooks:
    trainer: BaseTrainer
    progress: Progress
    state: TrainingState
    freezer: Freezer

    def __post_init__(self) -> None:
        self.has_gradient_hook = overrides(self.trainer, BEFORE_OPTIMIZER_STEP)
        self._said: set[str] = set()

    def resume(self) -> None:
        """Restore the checkpoint, if there is one, and run `on_train_start`."""
        self.state.resume(self._replaying, self._begin_training)

    def epoch_start(self) -> None:
        self.state.run_hook(EPOCH_START, self._begin_epoch)

    def before_optimizer_step(self) -> None:
        name = BEFORE_OPTIMIZER_STEP
        self.state.run_in_step(name, partial(self._call, name, self.progress.step))

    def step_end(self) -> None:
        hook = partial(self._call, "on_step_end", self.progress.step)
        self.state.run_hook("on_step_end", hook, mark_done=lambda: self.progress.owed.remove(HOOK))

    def eval_start(self) -> None:
        if overrides(self.trainer, "on_eval_start"):
            self.state.begin_evaluation(partial(self._call, "on_eval_start", self.progress.step))

    def eval_end(self, metrics: dict[str, float]) -> None:
        hook = partial(self._call, "on_eval_end", self.progress.step, metrics)
        self.state.run_hook("on_eval_end", hook)

    def train_end(self) -> None:
        if overrides(self.trainer, "on_train_end"):
            self.state.run_last_hook(partial(self._call, "on_train_end", self.progress.step))

    @contextlib.contextmanager
    def _replaying(self, epoch: int, step: int) -> Iterator[None]:
        """The hook, and the block after it, see the position that the first call saw."""
        now = dataclasses.asdict(self.progress)
        self.progress.epoch, self.progress.step = max(epoch, 0), step
        try:
            self._begin_training() if epoch == BEFORE_EPOCHS else self._begin_epoch()
            yield
        finally:
            self.progress.load(now)

    def _begin_training(self) -> None:
        self._call(TRAIN_START, 0)

    def _begin_epoch(self) -> None:
        epoch = self.progress.epoch
        self.freezer.apply(epoch)
        self._call(EPOCH_START, epoch, epoch)

    def _call(self, name: str, position: int, *arguments: Any) -> None:
        heartbeat.current().enter(Phase.REPORTING)
        # One seed on all ranks, so that a hook that draws random numbers keeps the replicas equal.
        seed = mix(self.trainer.config.run.seed, *_SEEDS[name], position)
        seed_generators(seed, self.trainer.device)
        before = in_use(self.trainer)
        call_hook(self.trainer, name, *arguments)
        for part in before - in_use(self.trainer) - self._said:
            if isinstance(vars(self.trainer)[part], Module | Optimizer):
                self._said.add(part)
                self.trainer.notify(
                    f"{name} has assigned a new .{part}, but the run goes on with the one from "
                    f"build_{part}. Change that one in place, or give the new one another name.",
                    "warning",
                )
