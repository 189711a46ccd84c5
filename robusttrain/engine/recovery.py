"""The ladder for a step that goes wrong: skip it, shrink it, or stop with a diagnosis."""

import contextlib
import gc
import re

import torch

from robusttrain.data.reading import StepBatches
from robusttrain.engine import non_finite
from robusttrain.engine.kernels import device_error
from robusttrain.engine.step import StepResult, TrainStep
from robusttrain.engine.train_data import TrainData
from robusttrain.errors import TrainingFailed
from robusttrain.rundir import console
from robusttrain.rundir.events import EventLog
from robusttrain.watch import stacks

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|ALLOC_FAILED", re.IGNORECASE)
_SMALLEST_LOSS_SCALE = 2**-4


class RestartNeeded(Exception):
    """The other ranks are mid-step. After a restart, all of them will apply the remedy."""


def is_out_of_memory(error: BaseException) -> bool:
    by_type = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return by_type or (isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error))))


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def remembered_micro_batch(events: EventLog, configured: int | None) -> int | None:
    """The size that running out of memory led to, unless the config has set another since."""
    found = [event for event in events.read("out_of_memory") if "micro_batch_size" in event]
    sizes = [event["micro_batch_size"] for event in found if event["configured"] == configured]
    return min(sizes, default=configured)


class Recovery:
    def __init__(self, stepper: TrainStep, feed: TrainData, events: EventLog) -> None:
        self.stepper = stepper
        self.feed = feed
        self.events = events
        self.state, self.comm = stepper.state, stepper.comm
        self.config = stepper.trainer.config
        self.trace = non_finite.LayerTrace()
        self.last_cause = ""
        planned = {e["step"]: e for e in events.read("skip") if e.get("raised")}
        self.planned_skips = self.comm.broadcast_object(planned, "the exchange of remedies")

    def tracing(self) -> contextlib.AbstractContextManager[None]:
        """Look inside the model if one more skip would end the run."""
        progress, allowed = self.state.progress, self.config.guards.max_skipped_steps
        could_be_last = progress.recent_skips or not allowed
        if could_be_last and non_finite.is_over_budget(
            [*progress.recent_skips, progress.step], allowed
        ):
            return self.trace.watching(self.state.model)
        return contextlib.nullcontext()

    def after_exception(self, error: Exception, fetched: StepBatches) -> bool:
        """Arrange for the step to go differently next time. False if there is no remedy."""
        if device_error(error, self.comm.device):
            return False  # its symptoms mislead: cuBLAS, for one, says that it has no memory
        if is_out_of_memory(error):
            self._shrink(error)
        elif non_finite.is_caused_by_nan(error):
            self._plan_skip(error, fetched)
        else:
            return False
        return True

    def after_unsound_step(self, verdict: StepResult | None, fetched: StepBatches) -> None:
        """Report a step that all ranks are about to skip. None is for a planned skip."""
        step, scaler = self.state.progress.step, self.state.scaler
        if verdict is None:
            event = self.planned_skips[step]
            self.last_cause, self.trace.finding = event["cause"], event["layer"]
        elif scaler and verdict.forward_is_finite and scaler.get_scale() > _SMALLEST_LOSS_SCALE:
            cause = f"fp16 gradients overflowed at loss scale {scaler.get_scale():g}"
            self.last_cause = (
                f"{cause}, and the scaler had not yet found one that fits. Train for more steps, "
                "or set train.precision to bf16 or fp32"
            )
            if self.comm.rank == 0:
                self.events.record("overflow", step, f"{cause}.")
            return
        else:
            own = non_finite.own_finding(self.stepper, self.feed.reader, fetched)
            findings = self.comm.all_gather_object(
                (own, self.trace.finding), "the report of a skipped step"
            )
            rank, self.last_cause = non_finite.blame([finding for finding, _ in findings])
            self.trace.finding = findings[rank or 0][1]
            if self.comm.rank == 0:
                message = f"Step {step} is skipped on all ranks: {self.last_cause}."
                self.events.announce("skip", step, message, rank=rank)
        progress = self.state.progress
        recent = [
            earlier for earlier in progress.recent_skips if step - earlier < non_finite.WINDOW
        ]
        progress.recent_skips = [*recent, step]

    def enforce_budget(self) -> None:
        """After a skip has been counted."""
        skips, allowed = self.state.progress.recent_skips, self.config.guards.max_skipped_steps
        just_skipped = skips and skips[-1] == self.state.progress.step - 1
        if just_skipped and non_finite.is_over_budget(skips, allowed):
            layer = self.trace.finding
            where = (
                f"The first layer that went bad: {layer}."
                if layer
                else "Every layer's output was finite, so look at the loss and its gradient."
            )
            raise TrainingFailed(
                f"{len(skips)} of the latest {skips[-1] - skips[0] + 1} steps met NaN or "
                f"infinity, more than guards.max_skipped_steps ({allowed}) allows. At step "
                f"{skips[-1]}, {self.last_cause}.\n{where}\nTry a lower optim.lr, "
                "optim.clip_norm=1, train.precision=fp32, or `robusttrain check` on the data."
            )

    def _plan_skip(self, error: Exception, fetched: StepBatches) -> None:
        step = self.state.progress.step
        indices = [index for part in fetched.indices for index in part]
        samples = non_finite.name_samples(self.feed.reader, indices)
        cause = (
            f"on rank {self.comm.rank}, NaN made the forward pass raise {type(error).__name__} "
            f"({' '.join(str(error).split())[:100]}) {stacks.place_of_error(error)}, on {samples}"
        )
        self.planned_skips[step] = details = {"cause": cause, "layer": self.trace.finding}
        self._remedy(
            "skip", f"Step {step} is skipped on all ranks: {cause}.", raised=True, **details
        )

    def _shrink(self, error: Exception) -> None:
        step, size = self.state.progress.step, self.feed.plan.largest_micro_batch
        what = f"At step {step}, rank {self.comm.rank} ran out of memory with {size} per pass"
        smaller = self.feed.smaller_plan()
        if smaller is None:
            raise TrainingFailed(
                f"{what}, {stacks.place_of_error(error)}, and the batch cannot be split further. "
                "Use smaller images or a smaller model, train.precision=bf16, or a "
                f"train.batch_size that the ranks divide evenly.\n{str(error)[:300]}"
            )
        message = (
            f"{what}. Going on with train.micro_batch_size={smaller.largest_micro_batch} and the same "
            f"global batch of {smaller.global_size}. BatchNorm, if the model has it, now takes its "
            "statistics over fewer samples; the update is otherwise the same."
        )
        configured = self.config.train.micro_batch_size
        self._remedy(
            "out_of_memory",
            message,
            micro_batch_size=smaller.largest_micro_batch,
            configured=configured,
        )
        self.feed.plan = smaller

    def _remedy(self, kind: str, message: str, **details: object) -> None:
        self.events.record(kind, self.state.progress.step, message, **details)
        if self.comm.world_size > 1:
            raise RestartNeeded(message)
        console.warn(message)
