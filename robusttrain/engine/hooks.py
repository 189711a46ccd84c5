"""Call the subclass's hooks: seeded, and undone if they are interrupted."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from robusttrain.data.seeding import Purpose, mix, seed_generators
from robusttrain.engine.base_trainer import BaseTrainer
from robusttrain.engine.state import TrainingState
from robusttrain.watch import heartbeat
from robusttrain.watch.heartbeat import Phase


@dataclass(frozen=True)
class Hooks:
    trainer: BaseTrainer
    state: TrainingState

    def epoch_start(self) -> None:
        epoch = self.trainer.epoch
        self._call(Purpose.EPOCH_HOOK, epoch, self.trainer.on_epoch_start, epoch)

    def step_end(self) -> None:
        self._call(Purpose.STEP_HOOK, self.trainer.step, self.trainer.on_step_end)

    def eval_end(self, metrics: dict[str, float]) -> None:
        self._call(Purpose.EVALUATION, self.trainer.step, self.trainer.on_eval_end, dict(metrics))

    def _call(self, purpose: Purpose, position: int, hook: Callable[..., None], *args: Any) -> None:
        heartbeat.current().enter(Phase.REPORTING)
        # One seed on all ranks, so that a hook that draws random numbers keeps the replicas equal.
        seed_generators(mix(self.trainer.config.run.seed, purpose, position), self.trainer.device)
        with self.state.in_hook():
            hook(*args)
