"""The training loop: fetch, agree, compute, commit or skip, then report, evaluate and save."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from robusttrain.data.reading import StepBatches
from robusttrain.distributed.agreement import Agreement
from robusttrain.engine.ending import EarlyEnd
from robusttrain.engine.health import Health
from robusttrain.engine.hooks import Hooks
from robusttrain.engine.post_step import EVALUATE, LOG, FinishedStep, PostStepTasks
from robusttrain.engine.pre_step import PreStep
from robusttrain.engine.recovery import Recovery
from robusttrain.engine.runtime import Progress
from robusttrain.engine.state import TrainingState
from robusttrain.engine.step import StepResult, TrainStep
from robusttrain.engine.train_data import TrainData
from robusttrain.engine.user_state import UserState
from robusttrain.engine.validation import Validation
from robusttrain.optim.freezing import Freezer
from robusttrain.optim.schedule import Schedule
from robusttrain.watch import heartbeat


@dataclass(frozen=True)
class Loop:
    progress: Progress
    state: TrainingState
    user_state: UserState
    data: TrainData
    freezer: Freezer
    hooks: Hooks
    pre_step: PreStep
    train_step: TrainStep
    recovery: Recovery
    validation: Validation
    tasks: PostStepTasks
    schedule: Schedule
    health: Health
    early_end: EarlyEnd

    def run(self, after_resume: Callable[[], None]) -> None:
        """Returns after the last step. On a stop signal, all ranks raise `StopRequested`."""
        self.hooks.resume()
        after_resume()
        if self.progress.epoch_has_begun:
            self.data.start_epoch(self.state.run_hook)
        self.tasks.run_pending()
        while not (self.progress.stopped_early or self.data.is_finished()):
            ends_epoch = self.progress.batch == self.data.steps_in_epoch
            if ends_epoch or not self.progress.epoch_has_begun:
                if self._end_if_requested(before_epoch=True):
                    break
                self._begin_epoch(ends_epoch)
            self._update_workers()
            started = time.perf_counter()
            fetched = self.data.fetch()
            agreement = self.pre_step.agree(fetched, self.early_end.is_due_here)
            if agreement.ends and self._end_if_requested():
                break
            self.data.enforce_budget(agreement.bad_samples)
            if agreement.exhausted:
                self._end_stream_epoch(fetched)
            elif self._step(fetched, agreement):
                heartbeat.current().record_step_time(time.perf_counter() - started)
            else:
                self.recovery.prepare_retry()
            self.tasks.run_pending()
        # Frozen parameters would explain a run with no update, and so would a request to stop.
        if not self.freezer.parameters and (self.progress.step or not self.progress.stopped_early):
            self.recovery.require_an_update()

    def _end_if_requested(self, before_epoch: bool = False) -> bool:
        """If any rank has asked for it, log and evaluate the latest step as the last."""
        if not self.early_end.is_agreed(before_epoch):
            return False
        progress = self.progress
        if progress.row.get("step") != progress.step and (row := self.train_step.logged_values()):
            progress.row = {"step": progress.step, "epoch": progress.epoch, **row}
            progress.owed = [LOG]
        if self.validation.is_due_after_stream(is_last=True):
            progress.owed = [EVALUATE, LOG]
        self.tasks.run_pending()
        progress.stopped_early = True
        return True

    def _begin_epoch(self, follows_another: bool) -> None:
        if follows_another:
            self.progress.next_epoch()
        self.schedule.start_epoch(self.progress.epoch)
        self.hooks.epoch_start()
        self.progress.epoch_has_begun = True
        self._update_workers()
        self.data.start_epoch(self.state.run_hook)

    def _update_workers(self) -> None:
        if self.user_state.take_dataset_change():
            self.data.update_workers()

    def _step(self, fetched: StepBatches, agreement: Agreement) -> bool:
        """False if the step was rolled back, to be taken again with a remedy."""
        with self.state.transaction():
            result = self.recovery.try_compute(fetched, agreement.counts)
            if result:
                self._commit(result, fetched, agreement)
        return result is not None

    def _commit(self, result: StepResult, fetched: StepBatches, agreement: Agreement) -> None:
        progress, data = self.progress, self.data
        step = FinishedStep(
            number=progress.step + 1,
            epoch=progress.epoch,
            ends_epoch=progress.batch + 1 == data.steps_in_epoch,
            is_last=progress.step + 1 == data.total_steps,
            checkpoint_timer_expired=agreement.save,
        )
        self.recovery.review(result, fetched)
        if result.is_taken and self.hooks.has_gradient_hook:
            self.train_step.revise(result, self.hooks.before_optimizer_step)
            if not result.is_taken:
                self.recovery.review(result, fetched)
        pending, row = self.tasks.due_after(step), None
        self.train_step.keep_for_log(result, agreement.counts)
        if LOG in pending:
            row = {"step": step.number, "epoch": step.epoch, **self.train_step.logged_values()}
        if result.is_taken:
            self.state.prepare_update(result.state_has_changed)
        else:
            self.state.prepare_skip(result.is_spike)
        data.prepare_commit(result.is_taken)
        # No collective runs inside the commit, so losing another rank cannot interrupt it.
        with self.state.commit(pending, row, agreement.bad_samples):
            data.commit()
            self.recovery.record(result)
            self.health.record_step(result, step.is_last)
            if result.is_taken:
                self.train_step.update(result)
            else:
                self.train_step.skip(result)
        heartbeat.current().set_step(progress.step, data.total_steps)
        self.recovery.enforce_budget()

    def _end_stream_epoch(self, unused: StepBatches) -> None:
        """A stream has no length, so the end of its epoch is known only after the last step."""
        progress = self.progress
        self.data.report_stream_end(unused)
        progress.next_epoch()
        if self.validation.is_due_after_stream(self.data.is_finished()):
            progress.owed = [EVALUATE, LOG]
