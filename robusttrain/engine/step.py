"""One training step: compute the global gradient, reach a verdict, and commit or skip."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from robusttrain.data.reading import StepBatches
from robusttrain.data.seeding import Purpose, mix, seed_generators
from robusttrain.distributed.gradients import REDUCTION, GradientReducer
from robusttrain.distributed.sync_bn import SyncBN
from robusttrain.engine.kernels import autotuning
from robusttrain.engine.losses import TOTAL, Term, denominator, terms_of
from robusttrain.engine.state import TrainingState
from robusttrain.engine.transfer import Transfer
from robusttrain.optim.gradient_norm import gradient_norm
from robusttrain.optim.precision import Precision
from robusttrain.watch import heartbeat


@dataclass(slots=True)
class StepResult:
    """The same on every rank."""

    forward_is_finite: bool
    gradient_norm: float

    @property
    def is_sound(self) -> bool:
        return self.forward_is_finite and math.isfinite(self.gradient_norm)


class TrainStep:
    def __init__(
        self,
        state: TrainingState,
        precision: Precision,
        sync_bn: SyncBN | None,
        transfer: Transfer,
    ) -> None:
        self.state = state
        self.precision = precision
        self.sync_bn = sync_bn
        self.transfer = transfer
        self.trainer, self.comm = state.trainer, state.comm
        self.parameters = list(state.model.parameters())
        self.reducer = None
        if self.comm.world_size > 1:
            calls = sync_bn.calls if sync_bn else None
            self.reducer = GradientReducer(state.model, self.comm, calls)
        self.look_ahead: Callable[[], None] = lambda: None
        self.terms: list[tuple[Term, int]] = []  # with the number of their pass
        self.term_values: list[float] = []
        self._counts: Mapping[str, float] = {}
        self._has_gradients = self._is_tuned = False
        self._health = self._norm = torch.zeros(())

    def compute(self, fetched: StepBatches, counts: Mapping[str, float]) -> StepResult:
        self.terms, self._counts = [], counts
        self.clear_gradients()
        if self.reducer:
            self.reducer.start_step()
        last = len(fetched.batches) - 1
        with (
            contextlib.nullcontext() if self._is_tuned else autotuning(),
            self.sync_bn.active() if self.sync_bn else contextlib.nullcontext(),
            # On this thread, the backward pass has one order, and a stall in it can be interrupted.
            torch.autograd.set_multithreading_enabled(False),
        ):
            for number, batch in enumerate(fetched.batches):
                samples = len(fetched.indices[number])
                forward = functools.partial(self._forward, batch, samples, number, number == last)
                if self.reducer:
                    self.reducer.backward(forward, is_last=number == last)
                elif (loss := forward()[0]).requires_grad:
                    loss.backward()
                heartbeat.note_progress()
        self._is_tuned = True
        self.state.buffers.finish_sharing()
        return self._verdict()

    def commit(self, verdict: StepResult) -> None:
        """Called only once the host has seen the reduction succeed."""
        state, limit = self.state, self.trainer.config.optim.clip_norm
        if limit and verdict.gradient_norm + 1e-6 > limit:
            torch.nn.utils.clip_grads_with_norm_(self._optimized(), limit, self._norm)
        state.optimizer.step()
        if state.scaler and self._has_gradients:
            state.scaler.update()
        if state.average:
            state.average.update()
        state.progress.updates += verdict.gradient_norm > 0
        self._step_scheduler()

    def skip(self, verdict: StepResult | None) -> None:
        self.state.buffers.roll_back()
        if self.state.scaler and verdict and self._has_gradients:
            # Only an overflow says anything about the scale.
            overflowed = verdict.forward_is_finite
            self.state.scaler.update(None if overflowed else self.state.scaler.get_scale())
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            self._step_scheduler()

    def clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def logged_values(self) -> dict[str, float]:
        """The step's losses over all ranks, merged by name."""
        own = [
            (term.name, value * term.factor, term.per and denominator(term, self._counts), term[2:])
            for (term, _), value in zip(self.terms, self.term_values, strict=True)
        ]
        values: dict[str, float] = {}
        reporters: dict[str, int] = {}
        total = 0.0
        for terms in self.comm.all_gather_object(own, "the exchange of logged values"):
            for name, value, count, (factor, _, is_trained) in terms:
                values[name] = values.get(name, 0.0) + value / (count or 1)
                total += value / count if is_trained and count else 0.0
                if not count:
                    reporters[name] = reporters.get(name, 0) + factor
        merged = {name: values[name] / reporters.get(name, 1) for name in sorted(values)}
        return {f"train/{name}": value for name, value in {TOTAL: total, **merged}.items()}

    def _forward(
        self, batch: object, samples: int, number: int, is_last: bool
    ) -> tuple[Tensor, Tensor]:
        trainer, state, device = self.trainer, self.state, self.comm.device
        seed = mix(
            trainer.config.run.seed, Purpose.MODEL, state.progress.step, self.comm.rank, number
        )
        seed_generators(seed, device)
        on_device = self.transfer.take(batch)
        with self.precision.autocast():
            result = trainer.compute_losses(state.model, on_device)
        parts = []
        for term in terms_of(result, samples):
            self.terms.append((term._replace(value=term.value.detach()), number))
            count = term.per and denominator(term, self._counts)
            if term.is_trained and count:
                parts.append(
                    term.value if term.factor == count else term.value * (term.factor / count)
                )
        loss = sum(parts[1:], parts[0]) if parts else torch.zeros(())
        loss = loss if loss.device == device else loss.to(device, non_blocking=True)
        self._health = loss.detach() + self._health if number else loss.detach()
        if is_last:
            if (buffers := state.buffers.health()) is not None:
                self._health = self._health + buffers
            state.buffers.start_sharing()
            self.look_ahead()
        return state.scaler.scale(loss) if state.scaler else loss, self._health

    def _optimized(self) -> list[Tensor]:
        """An optimizer may leave parameters out, whose gradients then count for nothing."""
        return [p for group in self.state.optimizer.param_groups for p in group["params"]]

    def _verdict(self) -> StepResult:
        gradients = [p.grad for p in self._optimized() if p.grad is not None]
        self._has_gradients = bool(gradients)
        if self.state.scaler and gradients:
            self.state.scaler.unscale_(self.state.optimizer)
        health = self.reducer.everyones_health() if self.reducer else self._health
        self._norm = gradient_norm(gradients) if gradients else torch.zeros_like(health)
        numbers = self._read([health, self._norm, *(term.value for term, _ in self.terms)])
        everyones, norm, *self.term_values = numbers
        return StepResult(math.isfinite(everyones), norm)

    def _read(self, scalars: list[Tensor]) -> list[float]:
        """Everything that the host needs of this step, in its one synchronisation."""
        device = self.comm.device
        wanted = [value for value in scalars if value.device == device]
        # A count may need more digits than float32 has.
        widened = [value if value.is_floating_point() else value.double() for value in wanted]
        read = iter(self.comm.read(torch.stack(widened), REDUCTION))
        return [next(read) if value.device == device else value.item() for value in scalars]

    def _step_scheduler(self) -> None:
        scheduler = self.state.scheduler
        if scheduler and not isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step()
