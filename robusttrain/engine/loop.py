"""The training loop: fetch, agree, compute, commit or skip, report, evaluate, save."""

import math
import statistics
import time
from collections import deque
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from robusttrain.data.reading import StepBatches
from robusttrain.data.seeding import Purpose, mix, seed_generators
from robusttrain.distributed.agreement import Agreement, AgreementReducer
from robusttrain.distributed.consistency import require_same_freezing
from robusttrain.engine import selection
from robusttrain.engine.evaluation import Evaluator, StopRequested
from robusttrain.engine.losses import SAMPLES, checked_counts
from robusttrain.engine.recovery import Recovery, release_memory
from robusttrain.engine.reporting import Reporter
from robusttrain.engine.runtime import Progress
from robusttrain.engine.step import StepResult, TrainStep
from robusttrain.engine.train_data import TrainData
from robusttrain.errors import TrainingFailed
from robusttrain.optim.freezing import Freezer
from robusttrain.process.signals import outlives_the_terminal
from robusttrain.report.progress import format_metrics
from robusttrain.rundir import console
from robusttrain.watch import heartbeat
from robusttrain.watch.control_dir import Flag
from robusttrain.watch.heartbeat import Phase
from robusttrain.watch.outcome import StopReason

# What follows a step. Checkpoints name those that are still owed, so a resume can make them up.
HOOK, EVALUATE, LOG, SAVE = "hook", "evaluate", "log", "save"


class Loop:
    def __init__(
        self,
        stepper: TrainStep,
        feed: TrainData,
        evaluator: Evaluator | None,
        freezer: Freezer,
        reporter: Reporter,
    ) -> None:
        self.stepper = stepper
        self.feed = feed
        self.evaluator = evaluator
        self.freezer = freezer
        self.reporter = reporter
        self.state, self.trainer, self.comm = stepper.state, stepper.trainer, stepper.comm
        self.config, self.events = self.trainer.config, feed.events
        self.negotiator = AgreementReducer(self.comm)
        self.recovery = Recovery(stepper, feed, self.events)
        self.beat = heartbeat.current()
        epochs = feed.steps_per_epoch and (feed.total_steps or 0) / feed.steps_per_epoch
        self.evaluate_every = selection.epochs_between_evaluations(self.config.eval, epochs)
        self.chores = {HOOK: self._call_hook, EVALUATE: self._evaluate, LOG: self._log}
        self.has_step_hook = self.trainer._overrides("on_step_end")
        self.has_counts = self.trainer._overrides("count_items")
        self.durations: deque[float] = deque(maxlen=9)
        self.saved_at = time.monotonic()
        stepper.look_ahead = self._copy_next_batch

    @property
    def progress(self) -> Progress:
        return self.state.progress

    def run(self) -> None:
        """Returns when training has finished. Raises `StopRequested`, once saved, if asked to."""
        try:
            self._resume()
            while not self._is_over():
                self._begin_epoch_if_due()
                started = time.perf_counter()
                self.beat.enter(Phase.FETCHING)
                fetched = self.feed.next(self.progress)
                agreement = self._agree(fetched)
                if agreement.exhausted:
                    self._end_stream_epoch(fetched)
                elif self._take_step(fetched, agreement):
                    self._note_pace(time.perf_counter() - started)
                self._settle()
            self._finish()
        except StopRequested:
            self.state.save(in_background=False)
            self.comm.barrier("the wait for the checkpoint")
            raise

    def _resume(self) -> None:
        progress = self.progress
        if progress.epoch_has_begun:
            extra = self.state.copy_of_extra()
            self._begin_epoch()
            if extra:  # the hook has now run twice for this epoch
                self.trainer.on_load_state(extra)
        self.state.is_whole = True
        self._settle()

    def _is_over(self) -> bool:
        progress, total = self.progress, self.feed.total_steps
        if total is not None:
            return progress.stopped_early or progress.step >= total
        return progress.stopped_early or progress.epoch >= (self.config.train.epochs or 0)

    def _begin_epoch_if_due(self) -> None:
        if self.progress.batch == self.feed.steps_per_epoch:
            self._roll_epoch()
        if not self.progress.epoch_has_begun:
            self._begin_epoch()

    def _roll_epoch(self) -> None:
        progress = self.progress
        progress.epoch, progress.epoch_has_begun = progress.epoch + 1, False
        progress.batch = progress.bad_samples = 0

    def _begin_epoch(self) -> None:
        self.beat.enter(Phase.REPORTING)
        self.freezer.apply(self.progress.epoch)
        self._seed(Purpose.EPOCH_HOOK, self.progress.epoch)
        with self.state.in_hook():
            self.trainer.on_epoch_start(self.progress.epoch)
        self.progress.epoch_has_begun = True
        self.beat.enter(Phase.FETCHING)
        self.feed.start_epoch(self.progress)

    def _agree(self, fetched: StepBatches) -> Agreement:
        self.beat.enter(Phase.COMPUTING)
        counts: dict[str, float] = {}
        for batch in fetched.batches if self.has_counts else ():
            for name, count in checked_counts(self.trainer.count_items(batch)).items():
                counts[name] = counts.get(name, 0.0) + count
        counts[SAMPLES] = sum(map(len, fetched.indices))
        stop = self.comm.control.flags[Flag.STOP]
        if not stop and console.is_closed() and not outlives_the_terminal():
            stop = StopReason.CONSOLE_CLOSED
        save = time.monotonic() - self.saved_at >= self.config.checkpoint.every_seconds
        bad = sum(not sample.recovered for sample in fetched.bad)
        reducer = self.stepper.reducer
        refrozen = reducer is not None and reducer.freezing_has_changed()
        own = Agreement(counts, stop, not fetched.batches, save, bad, refrozen)
        agreement = self.negotiator.agree(own)
        if agreement.stop:
            raise StopRequested(agreement.stop)
        if agreement.refrozen:
            require_same_freezing(self.comm, self.state.model)
        self.feed.count_bad_samples(self.progress, agreement.bad_samples)
        return agreement

    def _take_step(self, fetched: StepBatches, agreement: Agreement) -> bool:
        """False if the step must be taken again, in another way."""
        state, progress, verdict = self.state, self.progress, None
        state.begin_step()
        if progress.step not in self.recovery.planned_skips:
            verdict = self._compute(fetched, agreement)
            if verdict is None:
                state.undo_step()
                self.stepper.clear_gradients()
                release_memory()
                self.feed.seek(progress)
                return False
        owed = self._chores_after(progress.step + 1, agreement.save)
        row: dict[str, Any] = {"step": progress.step + 1, "epoch": progress.epoch}
        is_sound = verdict is not None and verdict.is_sound
        if LOG in owed:
            row |= self._row(verdict if is_sound else None)
        if not is_sound:
            self.recovery.after_unsound_step(verdict, fetched)
        self.beat.enter(Phase.COMMITTING)
        state.is_whole = False
        self.stepper.commit(verdict) if verdict and is_sound else self.stepper.skip(verdict)
        progress.step, progress.batch, progress.owed = progress.step + 1, progress.batch + 1, owed
        progress.bad_samples += agreement.bad_samples
        progress.row = row if LOG in owed else progress.row
        state.is_whole, state.is_mid_step = True, False
        self.beat.set_step(progress.step, self.feed.total_steps)
        if not is_sound:
            self.recovery.enforce_budget()
        return True

    def _compute(self, fetched: StepBatches, agreement: Agreement) -> StepResult | None:
        try:
            with self.recovery.tracing():
                return self.stepper.compute(fetched, agreement.counts)
        except Exception as error:
            self.comm.raise_if_aborted()  # garbage may have caused it, and needs no remedy
            if not self.recovery.after_exception(error, fetched):
                raise
        return None

    def _row(self, verdict: StepResult | None) -> dict[str, Any]:
        rate = {"lr": float(self.state.optimizer.param_groups[0]["lr"])}
        if verdict is None:
            return {**rate, "skipped": 1}
        return {**rate, **self.stepper.logged_values(), "grad_norm": verdict.gradient_norm}

    def _chores_after(self, step: int, is_time_to_save: bool) -> list[str]:
        config, progress = self.config, self.progress
        is_last = step == self.feed.total_steps
        ends_epoch = progress.batch + 1 == self.feed.steps_per_epoch
        evaluate = self.evaluator is not None and (
            is_last
            or _is_multiple(step, config.eval.every_steps)
            or (ends_epoch and _is_multiple(progress.epoch + 1, self.evaluate_every))
        )
        log = evaluate or is_last or step % config.log.every_steps == 0
        save = not is_last and (
            is_time_to_save or _is_multiple(step, config.checkpoint.every_steps)
        )
        due = ((HOOK, self.has_step_hook), (EVALUATE, evaluate), (LOG, log), (SAVE, save))
        return [chore for chore, is_due in due if is_due]

    def _settle(self) -> None:
        owed = self.progress.owed
        while owed:
            self.beat.enter(Phase.REPORTING)
            if owed[0] == SAVE:
                del owed[0]
                self.state.save(in_background=True)
                self.saved_at = time.monotonic()
            else:
                self.chores[owed[0]]()
                del owed[0]
        self.reporter.show_progress()

    def _call_hook(self) -> None:
        self._seed(Purpose.STEP_HOOK, self.progress.step)
        with self.state.in_hook():
            self.trainer.on_step_end()

    def _log(self) -> None:
        self.reporter.write(self.progress.row)

    def _evaluate(self) -> None:
        assert self.evaluator
        progress, config = self.progress, self.config.eval
        self.reporter.show_progress()
        self.stepper.clear_gradients()
        with self.state.evaluated_weights():
            metrics = self.evaluator.evaluate(self.state.model)
            is_best = selection.is_new_best(config, progress, metrics)
            if is_best:
                self._write_best(metrics)
        self.beat.enter(Phase.REPORTING)
        self._seed(Purpose.EVALUATION, progress.step)
        with self.state.in_hook():
            self.trainer.on_eval_end(dict(metrics))
        name = selection.monitored(config, metrics)
        if isinstance(self.state.scheduler, ReduceLROnPlateau):
            self.state.scheduler.step(metrics[name])
        if progress.row.get("step") != progress.step:
            progress.row = {"step": progress.step, "epoch": progress.epoch}
        progress.metrics = {key: value for key, value in metrics.items() if math.isfinite(value)}
        progress.row, progress.evaluated_step = {**progress.row, **metrics}, progress.step
        progress.best = metrics[name] if is_best else progress.best
        progress.evaluations_since_best = 0 if is_best else progress.evaluations_since_best + 1
        progress.stopped_early = progress.evaluations_since_best >= (config.patience or math.inf)
        if self.comm.rank == 0:
            console.say(
                f"step {progress.step}  {format_metrics(progress.metrics)}" + "  (best)" * is_best
            )
        if progress.stopped_early:
            message = f"Stopping early: {name} has not improved in {config.patience} evaluations."
            self.trainer.notify(message)

    def _write_best(self, metrics: dict[str, float]) -> None:
        self.beat.enter(Phase.SAVING)
        self.state.require_finite_weights()
        try:
            self.reporter.write_weights(self.reporter.folder.best_weights, metrics)
        except TrainingFailed as error:
            self.events.announce("checkpoint_failed", self.progress.step, str(error))
        self.comm.barrier("the wait for the best weights")

    def _end_stream_epoch(self, unused: StepBatches) -> None:
        progress = self.progress
        self.feed.end_stream_epoch(progress, unused)
        self._roll_epoch()
        is_due = _is_multiple(progress.epoch, self.evaluate_every) or self._is_over()
        if self.evaluator and is_due and progress.evaluated_step != progress.step:
            progress.owed = [EVALUATE, LOG]

    def _finish(self) -> None:
        progress, state = self.progress, self.state
        if not progress.updates and not self.freezer.parameters:
            cause = self.recovery.last_cause or "no loss gave any parameter a gradient"
            raise TrainingFailed(f"None of the {progress.step} steps changed the model: {cause}.")
        state.require_finite_weights()
        progress.finished = True
        try:
            state.save(in_background=False)
        except TrainingFailed as error:
            if not state.is_whole:
                raise
            self.events.announce("checkpoint_failed", progress.step, str(error))
        with state.evaluated_weights():
            self.reporter.write_weights(self.reporter.folder.final_weights, self.final_metrics())
        self.comm.barrier("the wait for the final weights")

    def final_metrics(self) -> dict[str, float]:
        trained = {k: v for k, v in self.progress.row.items() if k.startswith("train/")}
        return {**self.progress.metrics, **trained}

    def _note_pace(self, seconds: float) -> None:
        self.durations.append(seconds)
        if len(self.durations) < 9 or self.progress.step % 8 == 0:
            self.beat.set_pace(statistics.median_low(self.durations))

    def _copy_next_batch(self) -> None:
        if (fetched := self.feed.loader.peek()) and fetched.batches:
            self.stepper.transfer.start(fetched.batches[0])

    def _seed(self, purpose: Purpose, position: int) -> None:
        """The same on all ranks, so that a hook which draws numbers keeps the replicas equal."""
        seed_generators(mix(self.config.run.seed, purpose, position), self.comm.device)


def _is_multiple(number: int, interval: int | None) -> bool:
    return bool(interval and number % interval == 0)
