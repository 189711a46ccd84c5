"""Skip a step that is finite but wild, and name the rank and the samples."""

import math
from dataclasses import dataclass

from torch import Tensor

from robusttrain.config.schema import GuardsConfig
from robusttrain.data.reading import Reader, StepBatches
from robusttrain.distributed.communicator import Communicator
from robusttrain.distributed.gradients import GradientReducer
from robusttrain.engine import non_finite
from robusttrain.engine.runtime import Progress
from robusttrain.engine.spikes import BUDGET_WINDOW, Scale
from robusttrain.engine.step import StepResult
from robusttrain.rundir.events import EventLog

_LOSS, _GRADIENT = "its loss", "its gradient norm"
_VARIANCE = "BatchNorm's running variance"


@dataclass
class SpikeGuard:
    """It decides from numbers that all ranks have, so a normal step needs no exchange."""

    _config: GuardsConfig
    _comm: Communicator
    _progress: Progress
    _parameters: list[Tensor]
    _reducer: GradientReducer | None
    _reader: Reader
    _events: EventLog

    def __post_init__(self) -> None:
        self._untrained: list[int] = []
        self._has_new_scale = False

    def review(self, result: StepResult, fetched: StepBatches) -> bool:
        """Whether to skip this step. Changes nothing that a checkpoint holds."""
        progress, factor = self._progress, self._config.spike_factor
        count = len(self._parameters)  # a hook may add some
        before = progress.untrained if count == progress.parameter_count else range(count)
        self._untrained = [index for index in before if self._parameters[index].grad is None]
        self._has_new_scale = len(self._untrained) < len(before)  # a thaw, however it was done
        if not factor or self._has_new_scale or not result.forward_is_finite:
            return False
        sizes = self._sizes(result)
        wild = [name for name, (value, scale) in sizes.items() if scale.excess(value) > factor]
        if not wild:
            return False
        value, scale = sizes[wild[0]]
        spike = f"{wild[0]} is {value:.4g}, where up to {scale.usual():.4g} is usual"
        spikes, allowed = self._with_this_step(), self._config.max_spikes
        self._has_new_scale = non_finite.is_over_budget(spikes, allowed, BUDGET_WINDOW)
        if self._has_new_scale and not result.is_finite:
            return False
        self._announce(spike, *self._blame(result, fetched, wild[0]))
        return not self._has_new_scale

    def record(self, result: StepResult) -> None:
        """Inside the commit."""
        progress = self._progress
        if result.is_spike:
            progress.recent_spikes = self._with_this_step()
        elif result.is_finite:
            progress.parameter_count, progress.untrained = len(self._parameters), self._untrained
            for value, scale in self._sizes(result).values():
                if self._has_new_scale:
                    scale.forget_recent()
                scale.add(value)

    def _with_this_step(self) -> list[int]:
        step = self._progress.step
        return [*(s for s in self._progress.recent_spikes if step - s < BUDGET_WINDOW), step]

    def _sizes(self, result: StepResult) -> dict[str, tuple[float, Scale]]:
        progress = self._progress
        return {
            _LOSS: (result.loss, progress.usual_loss),
            # BatchNorm hides a wild batch from the loss, but keeps it in its statistics.
            _VARIANCE: (result.variance, progress.usual_variance),
            # An overflow in fp16 is the loss scaler's business, unless the loss is wild too.
            _GRADIENT: (result.gradient_norm if result.is_finite else 0, progress.usual_gradient),
        }

    def _blame(
        self, result: StepResult, fetched: StepBatches, what: str
    ) -> tuple[int | None, str, list[int]]:
        """The rank at fault if one stands out, a description of the sources, and their samples."""
        shares = [0.0] * len(fetched.batches)
        if what == _LOSS:
            for term, number, value in result.terms:
                shares[number] += abs(value * term.factor) * term.is_trained
        elif what == _VARIANCE:
            shares = [non_finite.largest_value(batch) for batch in fetched.batches]
        passes = zip(shares, fetched.indices, strict=True)
        indices = [index for share, part in passes if share >= max(shares) / 10 for index in part]
        size = sum(shares)
        if what == _GRADIENT and self._reducer:
            size = math.sqrt(sum(abs(square.item()) for square in self._reducer.own_squares))
        own = size, non_finite.name_samples(self._reader, indices), indices
        found = self._comm.all_gather_object(own, "the report of a skipped step")
        ranks = sorted(range(len(found)), key=lambda rank: -found[rank][0])
        sources = [rank for rank in ranks if found[rank][0] >= found[ranks[0]][0] / 2]
        text = "; ".join(f"rank {rank}, on {found[rank][1]}" for rank in sources[:3])
        more = f"; and {len(sources) - 3} more ranks" * (len(sources) > 3)
        samples = [index for rank in sources for index in found[rank][2]]
        return sources[0] if len(sources) == 1 else None, text + more, samples

    def _announce(self, spike: str, rank: int | None, sources: str, samples: list[int]) -> None:
        if self._comm.rank:
            return
        step, cause = self._progress.step, f"{spike}. It comes from {sources}"
        kind = "skip"
        message = (
            f"Step {step} is skipped on all ranks as a spike: {cause}. Check those samples. To "
            "train on such steps, set guards.spike_factor=null."
        )
        if self._has_new_scale:
            kind = "spikes_taken"
            message = (
                f"Step {step} is a spike: {cause}. That is more spikes than guards.max_spikes "
                f"({self._config.max_spikes}) allows, so it is trained on, and its size counts as "
                "usual from now on. If the scale of the loss was not meant to change, check those "
                "samples, or lower optim.lr."
            )
        self._events.announce(kind, step, message, rank=rank, samples=samples)
