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

from robusttrain.data.reading import Delivery
from robusttrain.data.seeding import Purpose, mix, seed_generators
from robusttrain.distributed.consistency import in_memory_order
from robusttrain.distributed.gradients import GradientReducer
from robusttrain.distributed.sync_bn import SyncBN
from robusttrain.engine.losses import TOTAL, Term, denominator, terms_of
from robusttrain.engine.precision import Precision
from robusttrain.engine.state import TrainingState
from robusttrain.engine.transfer import Transfer
from robusttrain.errors import TrainingFailed
from robusttrain.watch import heartbeat
from robusttrain.watch.wording import SYNC_BN_FIX

_LARGE, _ROW = 2**16, 2**12


@dataclass(slots=True)
class Verdict:
    """The same on every rank."""

    forward_is_finite: bool
    gradient_norm: float

    @property
    def is_sound(self) -> bool:
        return self.forward_is_finite and math.isfinite(self.gradient_norm)


class Stepper:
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
        self.trainer, self.team = state.trainer, state.team
        self.parameters = list(state.model.parameters())
        self.reducer = None
        if self.team.size > 1:
            self.reducer = GradientReducer(state.model, self.team, hold=sync_bn is not None)
        self.look_ahead: Callable[[], None] = lambda: None
        self.terms: list[tuple[Term, int]] = []  # with the number of their pass
        self._values: list[float] | None = None
        self._counts: Mapping[str, float] = {}
        self._has_gradients = False
        self._health = self._norm = torch.zeros(())

    def compute(self, delivery: Delivery, counts: Mapping[str, float]) -> Verdict:
        self.terms, self._values, self._counts = [], None, counts
        self.clear_gradients()
        if self.reducer:
            self.reducer.start_step()
        last = len(delivery.batches) - 1
        with self.sync_bn.active() if self.sync_bn else contextlib.nullcontext():
            for number, batch in enumerate(delivery.batches):
                samples = len(delivery.indices[number])
                run_pass = functools.partial(self._forward, batch, samples, number, number == last)
                if self.reducer:
                    self.reducer.backward(run_pass, is_last=number == last)
                elif (loss := run_pass()[0]).requires_grad:
                    loss.backward()
                heartbeat.note_progress()
        self.state.buffers.finish_sharing()
        return self._verdict()

    def commit(self, verdict: Verdict) -> None:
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

    def skip(self, verdict: Verdict | None) -> None:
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

    def term_values(self) -> list[float]:
        if self._values is None:
            self._values = [term.value.item() for term, _ in self.terms]
        return self._values

    def logged_values(self) -> dict[str, float]:
        """The step's losses over all ranks, merged by name."""
        own = [
            (term.name, value * term.factor, term.per and denominator(term, self._counts), term[2:])
            for (term, _), value in zip(self.terms, self.term_values(), strict=True)
        ]
        values: dict[str, float] = {}
        reporters: dict[str, int] = {}
        total = 0.0
        for terms in self.team.share(own, "the exchange of logged values"):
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
        trainer, state, device = self.trainer, self.state, self.team.device
        seed = mix(
            trainer.config.run.seed, Purpose.MODEL, state.progress.step, self.team.rank, number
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
        if self.sync_bn:
            loss = self.sync_bn.tie(loss)
        return state.scaler.scale(loss) if state.scaler else loss, self._health

    def _optimized(self) -> list[Tensor]:
        """An optimizer may leave parameters out, whose gradients then count for nothing."""
        return [p for group in self.state.optimizer.param_groups for p in group["params"]]

    def _verdict(self) -> Verdict:
        gradients = [p.grad for p in self._optimized() if p.grad is not None]
        self._has_gradients = bool(gradients)
        if self.state.scaler and gradients:
            self.state.scaler.unscale_(self.state.optimizer)
        health = self.reducer.everyones_health() if self.reducer else self._health
        self._norm = _norm(gradients) if gradients else torch.zeros_like(health)
        if self.team.device.type == "cpu":
            return Verdict(math.isfinite(health.item()), self._norm.item())
        # Everything that the host needs of this step, in its one synchronisation.
        disagreement = self.sync_bn.disagreement if self.sync_bn else None
        flags = [
            health,
            self._norm,
            torch.zeros_like(health) if disagreement is None else disagreement,
        ]
        wanted = [*flags, *(term.value for term, _ in self.terms if term.value.is_cuda)]
        read = iter(torch.stack([value.float() for value in wanted]).tolist())
        verdict = Verdict(math.isfinite(next(read)), next(read))
        if next(read):
            raise TrainingFailed(f"The ranks reached different BatchNorm layers. {SYNC_BN_FIX}")
        self._values = [next(read) if t.value.is_cuda else t.value.item() for t, _ in self.terms]
        return verdict

    def _step_scheduler(self) -> None:
        scheduler = self.state.scheduler
        if scheduler and not isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step()


def _norm(gradients: list[Tensor]) -> Tensor:
    dense = [g.coalesce().values() if g.is_sparse else g for g in gradients]
    parts = [_by_rows(g) if g.is_cpu and g.numel() >= _LARGE else g for g in dense]
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(parts)))


def _by_rows(gradient: Tensor) -> Tensor:
    """A short vector of the same norm. Taken whole, a CPU tensor gets one core, and its norm reads
    low. A row is one thread's work, so the bits do not depend on the number of threads."""
    flat = in_memory_order(gradient)
    whole = len(flat) - len(flat) % _ROW
    norms = torch.linalg.vector_norm(flat[:whole].view(-1, _ROW), dim=1)
    return norms if whole == len(flat) else torch.cat([norms, flat[whole:].abs()])
