"""What follows a step: a list of tasks, each with a rule for when it is due.

A checkpoint stores the names of the pending tasks, which then run after the resume.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

from robusttrain.config.schema import CheckpointConfig, LogConfig
from robusttrain.engine.runtime import Progress
from robusttrain.engine.state import TrainingState
from robusttrain.watch import heartbeat
from robusttrain.watch.heartbeat import Phase

HOOK, EVALUATE, LOG, SAVE = "hook", "evaluate", "log", "save"


@dataclass(frozen=True)
class FinishedStep:
    """The facts that decide which tasks are due. They are the same on every rank."""

    number: int  # 1 for the first step
    epoch: int
    ends_epoch: bool
    is_last: bool
    checkpoint_timer_expired: bool


@dataclass(frozen=True)
class Task:
    name: str  # stored in checkpoints, so it must never change
    is_due: Callable[[FinishedStep], bool]
    run: Callable[[], None]
    repeats_if_interrupted: bool = True


@dataclass(frozen=True)
class PostStepTasks:
    tasks: list[Task]
    progress: Progress
    show_progress: Callable[[], None]

    def due_after(self, step: FinishedStep) -> list[str]:
        return [task.name for task in self.tasks if task.is_due(step)]

    def run_pending(self) -> None:
        pending = self.progress.owed
        for task in (task for task in self.tasks if task.name in pending):
            heartbeat.current().enter(Phase.REPORTING)
            if task.repeats_if_interrupted:
                task.run()
                pending.remove(task.name)
            else:
                pending.remove(task.name)
                task.run()
        self.show_progress()


def log_task(
    config: LogConfig, is_evaluated: Callable[[FinishedStep], bool], write_row: Callable[[], None]
) -> Task:
    def is_due(step: FinishedStep) -> bool:
        # An evaluation's metrics go into its step's row.
        return step.is_last or is_multiple(step.number, config.every_steps) or is_evaluated(step)

    return Task(LOG, is_due, write_row)


class PeriodicCheckpoint:
    def __init__(self, config: CheckpointConfig, state: TrainingState) -> None:
        self._config = config
        self._state = state
        self._saved_at = time.monotonic()
        self.task = Task(SAVE, self._is_due, self._save, repeats_if_interrupted=False)

    def timer_has_expired(self) -> bool:
        """By this rank's clock, so the ranks must still agree on it."""
        return time.monotonic() - self._saved_at >= self._config.every_seconds

    def _is_due(self, step: FinishedStep) -> bool:
        by_steps = is_multiple(step.number, self._config.every_steps)
        return not step.is_last and (step.checkpoint_timer_expired or by_steps)

    def _save(self) -> None:
        self._state.save(in_background=True)
        self._saved_at = time.monotonic()


def is_multiple(number: int, interval: int | None) -> bool:
    return bool(interval and number % interval == 0)
