"""Call the subclass's hooks: seeded, and undone if they are interrupted."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from robusttrain.data.seeding import Purpose, mix, seed_generators
from robusttrain.engine.base_trainer import BaseTrainer
from robusttrain.engine.post_step import HOOK
from robusttrain.engine.runtime import Progress
from robusttrain.engine.state import TrainingState
from robusttrain.optim.freezing import Freezer
from robusttrain.watch import heartbeat
from robusttrain.watch.heartbeat import Phase


@dataclasses.dataclass(frozen=True)
class Hooks:
    trainer: BaseTrainer
    progress: Progress
    state: TrainingState
    freezer: Freezer

    def epoch_start(self) -> None:
        self.state.run_hook("on_epoch_start", self._begin_epoch)

    @contextlib.contextmanager
    def replaying_epoch_start(self, epoch: int, step: int) -> Iterator[None]:
        """The hook, and the block after it, see the position that the first call saw."""
        now = dataclasses.asdict(self.progress)
        self.progress.epoch, self.progress.step = epoch, step
        try:
            self._begin_epoch()
            yield
        finally:
            self.progress.load(now)

    def step_end(self) -> None:
        hook = partial(self._call, Purpose.STEP_HOOK, self.progress.step, self.trainer.on_step_end)
        self.state.run_hook("on_step_end", hook, mark_done=lambda: self.progress.owed.remove(HOOK))

    def eval_end(self, metrics: dict[str, float]) -> None:
        hook = partial(self.trainer.on_eval_end, dict(metrics))
        seeded = partial(self._call, Purpose.EVALUATION, self.progress.step, hook)
        self.state.run_hook("on_eval_end", seeded)

    def _begin_epoch(self) -> None:
        epoch = self.progress.epoch
        self.freezer.apply(epoch)
        self._call(Purpose.EPOCH_HOOK, epoch, partial(self.trainer.on_epoch_start, epoch))

    def _call(self, purpose: Purpose, position: int, hook: Callable[[], Any]) -> None:
        heartbeat.current().enter(Phase.REPORTING)
        # One seed on all ranks, so that a hook that draws random numbers keeps the replicas equal.
        seed_generators(mix(self.trainer.config.run.seed, purpose, position), self.trainer.device)
        hook()
