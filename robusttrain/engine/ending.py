"""End the run on all ranks at one step, when any rank calls `request_stop`."""

from collections.abc import Callable
from dataclasses import dataclass

from robusttrain.distributed.communicator import Communicator
from robusttrain.engine.runtime import Progress
from robusttrain.engine.user_state import EPOCH_START, STEP
from robusttrain.rundir.events import EventLog
from robusttrain.rundir.remedies import PlannedEnd, Remedies


@dataclass
class EarlyEnd:
    """A request is stored as it is made, so it outlives the rank that made it."""

    _comm: Communicator
    _progress: Progress
    _remedies: Remedies
    _events: EventLog
    _running: Callable[[], str | None]  # the step or the hook that is under way

    def __post_init__(self) -> None:
        self._planned = min(self._remedies.all(PlannedEnd), key=lambda end: end.step, default=None)

    def request(self, reason: str) -> None:
        progress, running = self._progress, self._running()
        last_step = progress.step + (running == STEP)
        if self._planned and self._planned.step <= last_step:
            return
        is_before_first_step = progress.epoch_has_begun and not progress.batch and running != STEP
        begins_epoch = running == EPOCH_START or is_before_first_step
        self._planned = PlannedEnd(last_step, reason, begins_epoch)
        if problem := self._remedies.add(self._planned):
            message = f"Rank {self._comm.rank} has asked to stop. {problem}"
            self._events.announce("warning", progress.step, message)

    def is_due_here(self, before_epoch: bool = False) -> bool:
        end = self._planned
        if end is None or (before_epoch and end.begins_epoch):
            return False
        return self._progress.step >= end.step

    def is_agreed(self, before_epoch: bool = False) -> bool:
        """On all ranks: whether any of them wants to end now. If so, the reason is announced."""
        own = self._planned if self.is_due_here(before_epoch) else None
        ends = self._comm.all_gather_object(own, "the exchange of requests to stop")
        reasons = dict.fromkeys(end.reason.rstrip(".") for end in ends if end)
        if reasons and self._comm.rank == 0:
            step = self._progress.step
            message = f"Stopping at step {step}, on request: {'; '.join(reasons)}."
            self._events.announce("notice", step, message)
        return bool(reasons)
