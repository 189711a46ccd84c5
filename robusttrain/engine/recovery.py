"""What to do when a step goes wrong: skip it, use smaller micro-batches, or stop and explain."""

import contextlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from robusttrain.config.schema import Config
from robusttrain.data.reading import StepBatches
from robusttrain.distributed.communicator import Communicator
from robusttrain.distributed.gradients import GradientReducer
from robusttrain.engine import non_finite
from robusttrain.engine.device_errors import device_error, is_out_of_memory, release_memory
from robusttrain.engine.late_count import next_guess
from robusttrain.engine.losses import LATE_COUNT, SAMPLES
from robusttrain.engine.runtime import Progress
from robusttrain.engine.spike_guard import SpikeGuard
from robusttrain.engine.state import Components
from robusttrain.engine.step import StepResult, TrainStep
from robusttrain.engine.train_data import TrainData
from robusttrain.errors import RestartNeeded, TrainingFailed
from robusttrain.rundir import console
from robusttrain.rundir.events import EventLog
from robusttrain.rundir.remedies import PlannedSkip, Remedies, SmallerMicroBatch
from robusttrain.watch import stacks

_SMALLEST_LOSS_SCALE = 2**-4


@dataclass
class Recovery:
    config: Config
    comm: Communicator
    progress: Progress
    components: Components
    reducer: GradientReducer | None
    train_step: TrainStep
    data: TrainData
    remedies: Remedies
    events: EventLog

    def __post_init__(self) -> None:
        self._last_cause = ""  # of the latest skip
        self._skips: list[int] = []  # `recent_skips`, once the step under review is committed
        self._spike_guard = SpikeGuard(
            self.config.guards,
            self.comm,
            self.progress,
            self.components.parameters,
            self.reducer,
            self.data.reader,
            self.events,
        )
        self._trace = non_finite.LayerTrace()
        planned = {skip.step: skip for skip in self.remedies.all(PlannedSkip)}
        self._planned_skips = self.comm.broadcast_object(planned, "the exchange of remedies")

    def try_compute(self, fetched: StepBatches, counts: Mapping[str, float]) -> StepResult | None:
        """None if the step raised an error that has a remedy. It must then be taken again."""
        if self.progress.step in self._planned_skips:
            return StepResult()
        counts = {**counts, LATE_COUNT: self.progress.count_guess or next_guess(1, counts[SAMPLES])}
        try:
            with self._tracing():
                return self.train_step.compute(fetched, counts)
        except Exception as error:
            self.comm.raise_if_aborted()  # the error may come from an aborted collective's garbage
            if device_error(error, self.comm.device):
                raise  # a failed kernel can look like either: cuBLAS reports a lack of memory
            if is_out_of_memory(error):
                self._shrink(error)
            elif non_finite.is_caused_by_nan(error):
                self._plan_skip(error, fetched)
            else:
                raise
        return None

    def prepare_retry(self) -> None:
        self.train_step.clear_gradients()
        release_memory()
        self.data.seek()

    def review(self, result: StepResult, fetched: StepBatches) -> None:
        """Before the commit, on all ranks: mark a spike in `result`, and explain any skip."""
        result.is_spike = self._spike_guard.review(result, fetched)
        self._skips = self.progress.recent_skips
        if result.is_spike:
            self._last_cause = "a step was a spike"
        elif not result.is_finite:
            self._skips = self._report_skip(result, fetched)

    def record(self, result: StepResult) -> None:
        """Inside the commit."""
        self.progress.recent_skips = self._skips
        self.progress.updates += result.is_taken and result.gradient_norm > 0
        count = result.late_counts.get(LATE_COUNT, 0.0)
        self.progress.count_guess = next_guess(self.progress.count_guess, count)
        self._spike_guard.record(result)

    def _report_skip(self, result: StepResult, fetched: StepBatches) -> list[int]:
        """Say why all ranks are about to skip this step. Returns the new `recent_skips`."""
        step, scaler = self.progress.step, self.components.scaler
        if planned := self._planned_skips.get(step):
            self._last_cause, self._trace.finding = planned.cause, planned.layer
        elif scaler and result.forward_is_finite and scaler.get_scale() > _SMALLEST_LOSS_SCALE:
            cause = f"fp16 gradients overflowed at loss scale {scaler.get_scale():g}"
            self._last_cause = (
                f"{cause}, and the scaler had not yet found one that fits. Train for more steps, "
                "or set train.precision to bf16 or fp32"
            )
            if self.comm.rank == 0:
                self.events.record("overflow", step, f"{cause}.")
            return self.progress.recent_skips  # the search for a scale does not count
        else:
            self._find_cause(result, fetched)
        return [*(s for s in self.progress.recent_skips if step - s < non_finite.WINDOW), step]

    def enforce_budget(self) -> None:
        """After a commit: end the run if this step was one skip too many."""
        skips, allowed = self.progress.recent_skips, self.config.guards.max_skipped_steps
        just_skipped = skips and skips[-1] == self.progress.step - 1
        if just_skipped and non_finite.is_over_budget(skips, allowed):
            where = "Every layer's output was finite, so look at the loss and its gradient."
            if self._trace.finding:
                where = f"The first layer that went bad: {self._trace.finding}."
            raise TrainingFailed(
                f"{len(skips)} of the latest {skips[-1] - skips[0] + 1} steps met NaN or "
                f"infinity, more than guards.max_skipped_steps ({allowed}) allows. At step "
                f"{skips[-1]}, {self._last_cause}.\n{where}\nTry a lower optim.lr, "
                "optim.clip_norm=1, train.precision=fp32, or `robusttrain check` on the data."
            )

    def require_an_update(self) -> None:
        if not self.progress.updates:
            cause = self._last_cause or "no loss gave any parameter a gradient"
            raise TrainingFailed(
                f"None of the {self.progress.step} steps changed the model: {cause}."
            )

    def _tracing(self) -> contextlib.AbstractContextManager[None]:
        """Check each layer's output if one more skip would end the run."""
        skips, allowed = self.progress.recent_skips, self.config.guards.max_skipped_steps
        could_be_last = skips or not allowed
        if could_be_last and non_finite.is_over_budget([*skips, self.progress.step], allowed):
            return self._trace.watching(self.components.model)
        return contextlib.nullcontext()

    def _find_cause(self, result: StepResult, fetched: StepBatches) -> None:
        own = non_finite.own_finding(
            result, fetched, self.components, self.reducer, self.data.reader
        )
        name = "the report of a skipped step"
        findings = self.comm.all_gather_object((own, self._trace.finding), name)
        rank, self._last_cause = non_finite.blame([finding for finding, _ in findings])
        self._trace.finding = findings[rank or 0][1]
        if self.comm.rank == 0:
            message = f"Step {self.progress.step} is skipped on all ranks: {self._last_cause}."
            self.events.announce("skip", self.progress.step, message, rank=rank)

    def _plan_skip(self, error: Exception, fetched: StepBatches) -> None:
        step = self.progress.step
        samples = non_finite.name_samples(self.data.reader, fetched.all_indices)
        cause = (
            f"on rank {self.comm.rank}, NaN made the forward pass raise {type(error).__name__} "
            f"({' '.join(str(error).split())[:100]}) {stacks.place_of_error(error)}, on {samples}"
        )
        self._planned_skips[step] = skip = PlannedSkip(step, cause, self._trace.finding)
        self._apply(skip, f"Step {step} is skipped on all ranks: {cause}.", raised=True)

    def _shrink(self, error: Exception) -> None:
        step, size = self.progress.step, self.data.current_plan.largest_micro_batch
        what = f"At step {step}, rank {self.comm.rank} ran out of memory with {size} per pass"
        if self.config.guards.on_out_of_memory == "stop":
            raise TrainingFailed(
                f"{what}, {stacks.place_of_error(error)}, and guards.on_out_of_memory is stop. Use "
                "more devices, smaller images or a smaller model, or set train.micro_batch_size "
                f"if the loss allows it.\n{str(error)[:300]}"
            )
        if not self.data.shrink_micro_batch():
            raise TrainingFailed(
                f"{what}, {stacks.place_of_error(error)}, and the batch cannot be split further. "
                "Use smaller images or a smaller model, train.precision=bf16, or a "
                f"train.batch_size that the ranks divide evenly.\n{str(error)[:300]}"
            )
        plan = self.data.current_plan
        self._apply(
            SmallerMicroBatch(self.config.train.micro_batch_size, plan.largest_micro_batch),
            f"{what}. Going on with train.micro_batch_size={plan.largest_micro_batch} and the same "
            f"global batch of {plan.global_size}. Each pass now sees fewer samples. That changes "
            "BatchNorm's statistics, and any loss that compares or pools the samples of a batch: "
            "a contrastive loss has fewer negatives. If that matters, set "
            "guards.on_out_of_memory=stop.",
        )

    def _apply(
        self, remedy: PlannedSkip | SmallerMicroBatch, message: str, **details: bool
    ) -> None:
        """One rank retries at once. Several restart, because the others are in mid-step."""
        problem = self.remedies.add(remedy)
        if problem and self.comm.world_size > 1:
            raise TrainingFailed(f"{message}\nThat needs a restart. {problem}")
        event = {"step": self.progress.step, "message": message, **asdict(remedy), **details}
        self.events.record(remedy.kind, **event)
        if self.comm.world_size > 1:
            raise RestartNeeded(message)
        console.warn(f"{message} {problem}".rstrip())
