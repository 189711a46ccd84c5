"""Skip a step whose loss or gradient is finite but wild, and name the rank and the samples."""

import math
from collections import Counter
from dataclasses import dataclass

from torch import nn

from robusttrain.config.schema import GuardsConfig
from robusttrain.data.reading import Reader, StepBatches
from robusttrain.distributed.communicator import Communicator
from robusttrain.distributed.gradients import GradientReducer
from robusttrain.engine import non_finite
from robusttrain.engine.runtime import Progress
from robusttrain.engine.step import StepResult
from robusttrain.rundir.events import EventLog


@dataclass
class SpikeGuard:
    """It decides from the global loss and gradient norm, so a normal step needs no exchange."""

    _config: GuardsConfig
    _comm: Communicator
    _progress: Progress
    _parameters: list[nn.Parameter]
    _reducer: GradientReducer | None
    _reader: Reader
    _events: EventLog

    def __post_init__(self) -> None:
        self._untrained: list[int] = []
        self._has_new_scale = False

    def review(self, result: StepResult, fetched: StepBatches) -> bool:
        """Whether to skip this step. Changes nothing that a checkpoint holds."""
        progress, factor = self._progress, self._config.spike_factor
        before = range(len(self._parameters)) if progress.untrained is None else progress.untrained
        self._untrained = [index for index in before if self._parameters[index].grad is None]
        self._has_new_scale = len(self._untrained) < len(before)  # a thaw, however it was done
        if not factor or self._has_new_scale or not result.forward_is_finite:
            return False
        # In fp16, the gradient of a wild loss usually overflows.
        norm = result.gradient_norm if result.is_finite else 0.0
        by_loss = progress.usual_loss.excess(result.loss) > factor
        if not by_loss and progress.usual_gradient.excess(norm) <= factor:
            return False
        what, value, scale = "gradient norm", norm, progress.usual_gradient
        if by_loss:
            what, value, scale = "loss", result.loss, progress.usual_loss
        spike = f"its {what} is {value:.4g}, where up to {scale.usual():.4g} is usual"
        self._has_new_scale = non_finite.is_over_budget(
            self._with_this_step(), self._config.max_spikes
        )
        if self._has_new_scale and not result.is_finite:
            return False
        self._announce(spike, *self._blame(result, fetched, by_loss))
        return not self._has_new_scale

    def record(self, result: StepResult) -> None:
        """Inside the commit."""
        progress = self._progress
        if result.is_spike:
            progress.recent_spikes = self._with_this_step()
        elif result.is_finite:
            progress.untrained = self._untrained
            sizes = (
                (progress.usual_loss, result.loss),
                (progress.usual_gradient, result.gradient_norm),
            )
            for scale, value in sizes:
                if self._has_new_scale:
                    scale.forget_recent()
                scale.add(value)

    def _with_this_step(self) -> list[int]:
        step = self._progress.step
        return [*(s for s in self._progress.recent_spikes if step - s < non_finite.WINDOW), step]

    def _blame(
        self, result: StepResult, fetched: StepBatches, by_loss: bool
    ) -> tuple[int, str, list[int]]:
        """The rank that added most, a description of the sources, and that rank's samples."""
        shares: Counter[int] = Counter()
        for term, number, value in result.terms:
            shares[number] += abs(value * term.factor) * term.is_trained
        size, indices = float(shares.total()), fetched.all_indices
        if by_loss:
            passes = [n for n in sorted(shares) if shares[n] >= max(shares.values()) / 10]
            indices = [index for number in passes for index in fetched.indices[number]] or indices
        elif self._reducer:
            size = math.sqrt(sum(abs(square.item()) for square in self._reducer.own_squares))
        own = size, non_finite.name_samples(self._reader, indices), indices
        found = self._comm.all_gather_object(own, "the report of a skipped step")
        ranks = sorted(range(len(found)), key=lambda rank: -found[rank][0])
        sources = [rank for rank in ranks if found[rank][0] >= found[ranks[0]][0] / 4]
        text = "; ".join(f"rank {rank}, on {found[rank][1]}" for rank in sources[:3])
        more = f"; and {len(sources) - 3} more ranks" * (len(sources) > 3)
        return ranks[0], text + more, found[ranks[0]][2]

    def _announce(self, spike: str, rank: int, sources: str, samples: list[int]) -> None:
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
