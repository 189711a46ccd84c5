"""Build the trainer's learning-rate schedule, and question one in the wrong unit."""

from collections.abc import Mapping

from torch.optim import Optimizer

from robusttrain.engine.base_trainer import BaseTrainer, overrides
from robusttrain.optim.schedule import Schedule, Schedules
from robusttrain.optim.schedule_check import unit_mistake
from robusttrain.optim.several import Optimizers


def build_schedule(
    trainer: BaseTrainer, optimizer: Optimizer, steps_per_epoch: int | None
) -> Schedule:
    built = trainer.build_scheduler(optimizer, trainer.total_steps)
    schedule: Schedule
    if isinstance(optimizer, Optimizers) and isinstance(built, list | tuple | Mapping):
        each = built.values() if isinstance(built, Mapping) else built
        schedule = Schedules([Schedule(one, steps_per_epoch) for one in each], steps_per_epoch)
    else:
        schedule = Schedule(built, steps_per_epoch)
    is_checked = trainer.rank == 0 and overrides(trainer, "build_scheduler")
    for part in schedule.parts if is_checked else ():
        if mistake := unit_mistake(part, trainer, trainer.total_steps):
            trainer.notify(mistake, "doubt")
    return schedule
