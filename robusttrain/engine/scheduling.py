"""Build the trainer's learning-rate schedule, and question one in the wrong unit."""

from torch.optim import Optimizer

from robusttrain.engine.base_trainer import BaseTrainer, overrides
from robusttrain.optim.schedule import Schedule
from robusttrain.optim.schedule_check import unit_mistake


def build_schedule(
    trainer: BaseTrainer, optimizer: Optimizer, steps_per_epoch: int | None
) -> Schedule:
    schedule = Schedule(trainer.build_scheduler(optimizer, trainer.total_steps), steps_per_epoch)
    is_checked = trainer.rank == 0 and overrides(trainer, "build_scheduler")
    if is_checked and (mistake := unit_mistake(schedule, trainer, trainer.total_steps)):
        trainer.notify(mistake, "doubt")
    return schedule
