"""One training step: compute the global gradient, then update the weights or skip the update."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from robusttrain.checkpoint.snapshot import not_finite
from robusttrain.data.reading import StepBatches
from robusttrain.data.seeding import Purpose, mix, seed_generators
from robusttrain.distributed.communicator import Communicator
from robusttrain.distributed.gradients import REDUCTION, GradientReducer
from robusttrain.distributed.sync_bn import SyncBN, batch_norm_layers
from robusttrain.engine.base_trainer import BaseTrainer
from robusttrain.engine.kernels import autotuning
from robusttrain.engine.late_count import CountShare, totals_and_correction
from robusttrain.engine.loss_log import LossLog
from robusttrain.engine.losses import LATE_COUNT, Term, denominator, late_counts, terms_of
from robusttrain.engine.passes import micro_batch
from robusttrain.engine.state import Components
from robusttrain.engine.train_data import TrainData
from robusttrain.engine.transfer import Transfer
from robusttrain.errors import ConfigError
from robusttrain.optim.gradient_norm import gradient_norm
from robusttrain.optim.precision import Precision
from robusttrain.optim.several import learning_rates, parameters_of
from robusttrain.watch import heartbeat

_ZERO = torch.zeros((), device="cpu")
# The ranks' requests for an exchange are summed with the gradients. One for the state weighs 1.
_ASKS_FOR_COUNTS = 4096


@dataclass(slots=True)
class StepResult:
    """`terms` are this rank's own, and the rest is the same on all. By default, nothing was run."""

    forward_is_finite: bool = False
    gradient_norm: float = math.nan
    has_gradients: bool = False
    terms: list[tuple[Term, int, float]] = field(default_factory=list)  # with micro-batch and value
    loss: float = math.nan  # of the global batch
    variance: float = 0.0  # the largest running variance of a BatchNorm that all ranks share
    is_spike: bool = False  # finite but wild, as `Recovery.review` decides
    state_has_changed: bool = False  # the user's own, on any rank
    late_counts: dict[str, float] = field(default_factory=dict)  # of the global batch
    spoilt: str = ""  # how a hook or a count has made this rank's gradients not finite, if one has

    @property
    def is_finite(self) -> bool:
        return self.forward_is_finite and math.isfinite(self.gradient_norm)

    @property
    def is_taken(self) -> bool:
        return self.is_finite and not self.is_spike


@dataclass
class TrainStep:
    _trainer: BaseTrainer
    _comm: Communicator
    _components: Components
    _precision: Precision
    _sync_bn: SyncBN | None
    _reducer: GradientReducer | None
    _data: TrainData
    _state_has_changed: Callable[[], bool]
    _loss_log: LossLog

    def __post_init__(self) -> None:
        self._transfer = Transfer(self._comm.device)
        self._has_changed = False
        self._terms: list[tuple[Term, int]] = []
        self._late_counts: list[tuple[str, Tensor]] = []
        self._is_tuned = False
        self._latest: tuple[StepResult, Mapping[str, float], dict[str, Any]] | None = None
        self._norm_on_host = 0.0  # of the gradients as the optimizer will get them
        self._norms = list(self._sync_bn.layers.values()) if self._sync_bn else []
        if self._comm.world_size == 1:
            self._norms = list(batch_norm_layers(self._components.model, True, []).values())
        self._health = self._norm = torch.zeros(())  # _health: the loss, or NaN if a buffer is

    def compute(self, fetched: StepBatches, counts: Mapping[str, float]) -> StepResult:
        """`counts` has a guess for `LATE_COUNT`."""
        self._terms, self._late_counts = [], []
        self.clear_gradients()
        if self._reducer:
            self._reducer.start_step()
        with (
            contextlib.nullcontext() if self._is_tuned else autotuning(),
            self._sync_bn.active() if self._sync_bn else contextlib.nullcontext(),
            # On this thread, the backward pass has one order, and a stall in it can be interrupted.
            torch.autograd.set_multithreading_enabled(False),
        ):
            for number in range(len(fetched.batches)):
                forward = functools.partial(self._forward, fetched, number, counts)
                with micro_batch(fetched, number, self._data.slot_states, self._sync_bn):
                    if self._reducer:
                        self._reducer.backward(forward, is_last=number == len(fetched.batches) - 1)
                    elif (loss := forward()[0]).requires_grad:
                        loss.backward()
                heartbeat.note_progress()
        self._is_tuned = True
        self._comm.wait_for_pending()
        return self._result(counts[LATE_COUNT])

    def revise(self, result: StepResult, hook: Callable[[], None]) -> None:
        """On all ranks: let `hook` change the gradients, and bring `result` up to date."""
        parts, comm = self._components, self._comm
        if parts.scaler:  # it has unscaled only the optimizer's
            for parameter in set(parts.parameters).difference(self._optimized()):
                if parameter.grad is not None:
                    parameter.grad /= parts.scaler.get_scale()
        hook()
        has_changed = self._state_has_changed()
        parts.buffers.start_broadcast()  # again, or the commit would overwrite the hook's writes
        comm.wait_for_pending()
        gradients = [p.grad for p in self._optimized() if p.grad is not None]
        self._norm = gradient_norm(gradients) if gradients else torch.zeros_like(self._norm)
        (self._norm_on_host,) = self._read([self._norm])
        name = "the comparison of the gradients after on_before_optimizer_step"
        ranks = comm.all_gather_object((self._norm_on_host, has_changed), name)
        norms = [norm for norm, _ in ranks]
        result.state_has_changed |= any(changed for _, changed in ranks)
        if not all(map(math.isfinite, norms)):
            result.forward_is_finite = False  # so that it does not count as an overflow of fp16
            if not math.isfinite(self._norm_on_host):
                named = {name: p.grad for name, p in parts.model.named_parameters()}
                where = next(not_finite(named), "the model")
                result.spoilt = f"on_before_optimizer_step made the gradient of {where} not finite"
        elif not math.isclose(min(norms), max(norms), rel_tol=1e-5):
            low, high = norms.index(min(norms)), norms.index(max(norms))
            raise ConfigError(
                f"At step {self._trainer.step}, on_before_optimizer_step left other gradients on "
                f"rank {low} (norm {norms[low]:.6g}) than on rank {high} ({norms[high]:.6g}), so "
                "the weights would drift apart. Change them alike on all ranks: do not use the "
                "rank, or anything from a rank's own batch."
            )

    def update(self, result: StepResult) -> None:
        """`compute` has returned, so the host has seen the reduction succeed."""
        parts, limit = self._components, self._trainer.config.optim.clip_norm
        if limit and self._norm_on_host + 1e-6 > limit:
            torch.nn.utils.clip_grads_with_norm_(self._optimized(), limit, self._norm)
        parts.optimizer.step()
        if parts.scaler and result.has_gradients:
            parts.scaler.update()
        if parts.ema:
            parts.ema.update()
        self._step_scheduler()

    def skip(self, result: StepResult) -> None:
        if (scaler := self._components.scaler) and result.has_gradients:
            # Only an overflow of the gradients should lower the scale.
            scaler.update(None if result.forward_is_finite else scaler.get_scale())
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            self._step_scheduler()

    def clear_gradients(self) -> None:
        for parameter in self._components.parameters:
            parameter.grad = None

    def keep_for_log(self, result: StepResult, counts: Mapping[str, float]) -> None:
        """Before the update. A request to stop may later make this step the last."""
        counts = {**counts, **result.late_counts}
        self._latest = result, counts, learning_rates(self._components.optimizer)

    def logged_values(self) -> dict[str, float]:
        """The latest step's learning rates, and its losses over all ranks, merged by name."""
        if not self._latest:  # it was taken before this start
            return {}
        result, counts, kept = self._latest
        rates = {name: float(rate) for name, rate in kept.items()}
        if not result.is_taken:
            return {**rates, "skipped": 1}
        losses = self._loss_log.merged([(term, value) for term, _, value in result.terms], counts)
        return {**rates, **losses, "grad_norm": result.gradient_norm}

    def _forward(
        self, fetched: StepBatches, number: int, counts: Mapping[str, float]
    ) -> tuple[Tensor, Tensor]:
        trainer, parts, device = self._trainer, self._components, self._comm.device
        seed = mix(trainer.config.run.seed, Purpose.MODEL, trainer.step, trainer.rank, number)
        seed_generators(seed, device)
        batch, samples, returned = fetched.batches[number], len(fetched.indices[number]), None
        if samples or batch is not None:
            on_device = self._transfer.take(batch)
            with self._precision.autocast():
                returned = trainer.compute_losses(parts.model, on_device)
        losses, terms = [], terms_of(returned, samples) if samples else []
        own_counts = late_counts(terms)
        self._late_counts += own_counts.items()
        for term in terms:
            self._terms.append((term._replace(value=term.value.detach()), number))
            count = term.per and denominator(term, {**dict.fromkeys(own_counts, 1), **counts})
            if term.is_trained and count:
                weight = term.factor / count
                losses.append(term.value if weight == 1 else term.value * weight)
        loss = sum(losses[1:], losses[0]) if losses else torch.zeros(())
        loss = loss if loss.device == device else loss.to(device, non_blocking=True)
        health = loss.detach()
        if number == len(fetched.batches) - 1:
            self._has_changed = self._state_has_changed()
            if self._reducer and (self._has_changed or self._late_counts):
                self._reducer.ask_for_exchange(_ASKS_FOR_COUNTS if self._late_counts else 1)
            if (buffers := parts.buffers.health()) is not None:
                health = health + buffers
            parts.buffers.start_broadcast()
            if (batch := self._data.peek_batch()) is not None:
                self._transfer.start(batch)
        self._health = health + self._health if number else health
        return parts.scaler.scale(loss) if parts.scaler else loss, health

    def _optimized(self) -> list[Tensor]:
        """The gradients of parameters that the optimizer leaves out are ignored."""
        return parameters_of(self._components.optimizer)

    def _result(self, guess: float) -> StepResult:
        gradients = [p.grad for p in self._optimized() if p.grad is not None]
        if self._components.scaler and gradients:
            self._components.scaler.unscale_(self._components.optimizer)
        health = self._reducer.global_health() if self._reducer else self._health
        self._norm = gradient_norm(gradients) if gradients else torch.zeros_like(health)
        shared = [health, self._norm, largest_variance(self._norms)]
        shared.append(self._reducer.requests() if self._reducer else _ZERO)
        loss, norm, variance, asked, *values = self._read(
            [*shared, *(t.value for t, _ in self._terms), *(n for _, n in self._late_counts)]
        )
        terms = [(*term, value) for term, value in zip(self._terms, values, strict=False)]
        has_changed, totals, fault = self._has_changed or asked > 0, dict[str, float](), ""
        if self._late_counts or asked >= _ASKS_FOR_COUNTS:
            names = (name for name, _ in self._late_counts)
            own = CountShare.of(zip(names, values[len(terms) :], strict=True), terms)
            name = "the exchange of the losses' count"
            ranks = self._comm.all_gather_object((own, self._has_changed), name)
            has_changed = any(changed for _, changed in ranks)
            totals, factor = totals_and_correction([share for share, _ in ranks], guess)
            # If the loss is not finite either, that is the better explanation.
            fault = own.fault() if math.isfinite(loss) else ""
            loss, norm = loss * factor, norm * factor
            self._scale_gradients(factor)
        self._norm_on_host = norm
        return StepResult(
            math.isfinite(loss),
            norm,
            bool(gradients),
            terms,
            loss,
            variance,
            state_has_changed=has_changed,
            late_counts=totals,
            spoilt=fault,
        )

    def _scale_gradients(self, factor: float) -> None:
        parameters = {*self._components.parameters, *self._optimized()}
        if gradients := [p.grad for p in parameters if p.grad is not None]:
            torch._foreach_mul_([*gradients, self._norm], factor)

    def _read(self, scalars: list[Tensor]) -> list[float]:
        """All the numbers that the host needs from this step, in one synchronisation."""
        device = self._comm.device
        wanted = [value for value in scalars if value.device == device]
        # A count may need more digits than float32 has.
        widened = [value if value.is_floating_point() else value.double() for value in wanted]
        read = iter(self._comm.read(torch.stack(widened), REDUCTION))
        return [next(read) if value.device == device else value.item() for value in scalars]

    def _step_scheduler(self) -> None:
        self._components.scheduler.after_step(self._trainer.step + 1)


def largest_variance(norms: list[Any]) -> Tensor:
    variances = [norm.running_var for norm in norms if norm.running_var is not None]
    return torch.cat(variances).amax() if variances else _ZERO
