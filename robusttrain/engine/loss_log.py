"""Merge the ranks' loss terms for the log, and say once which entries are taken as metrics."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from robusttrain.distributed.communicator import Communicator
from robusttrain.engine.base_trainer import BaseTrainer
from robusttrain.engine.losses import TOTAL, Role, Term, denominator, names_a_metric
from robusttrain.rundir.remedies import Remedies, TermRole

_WRAP = "wrap it in robusttrain.Logged(...)"


class _Share(NamedTuple):
    """A term of one micro-batch."""

    total: float
    divisor: float | None  # None for the sum of the factors
    factor: int
    role: Role
    has_gradient: bool


def stored_roles(remedies: Remedies) -> dict[str, bool]:
    return {role.name: role.is_loss for role in remedies.all(TermRole)}


@dataclass
class LossLog:
    _trainer: BaseTrainer
    _comm: Communicator
    _remedies: Remedies
    _is_loss: dict[str, bool]  # rank 0's is read by the default `summarize`

    def __post_init__(self) -> None:
        stored = stored_roles(self._remedies)
        self._is_loss |= self._comm.broadcast_object(stored, "the exchange of remedies")
        self._had_gradient: set[str] = set()

    def merged(
        self, terms: Iterable[tuple[Term, float]], counts: Mapping[str, float]
    ) -> dict[str, float]:
        """On all ranks: the step's total, and each term by name."""
        own = [
            (t.name, (value * t.factor, t.per and denominator(t, counts), t.factor, *t[-2:]))
            for t, value in terms
        ]
        ranks = self._comm.all_gather_object(own, "the exchange of logged values")
        every = [(name, _Share(*fields)) for rank in ranks for name, fields in rank]  # type: ignore[arg-type]
        by_name = defaultdict(list)
        for name, part in every:
            by_name[name].append(part)
        if any(part.has_gradient for _, part in every):  # otherwise its lack says nothing
            for name, parts in by_name.items():
                self._learn(name, parts)
        metrics = {name for name, parts in by_name.items() if self._is_metric(name, parts)}
        values: dict[str, float] = defaultdict(float)
        reporters: dict[str, int] = defaultdict(int)
        total = 0.0
        for name, part in every:
            count = None if name in metrics else part.divisor
            values[name] += part.total / (count or 1)
            total += part.total / count if count and part.role is not Role.LOGGED else 0.0
            reporters[name] += 0 if count else part.factor
        merged = {f"train/{name}": values[name] / (reporters[name] or 1) for name in sorted(values)}
        return {f"train/{TOTAL}": total, **merged}

    def _is_metric(self, name: str, parts: list[_Share]) -> bool:
        is_unsure = any(part.role is Role.UNSURE for part in parts)
        return is_unsure and not self._is_loss.get(name, not names_a_metric(name))

    def _learn(self, name: str, parts: list[_Share]) -> None:
        """A constant zero shows nothing: many losses are that on an empty batch."""
        roles, known = {part.role for part in parts}, self._is_loss.get(name)
        if any(part.has_gradient for part in parts):
            self._had_gradient.add(name)
            if Role.UNSURE in roles and not known:
                self._decide(
                    TermRole(name, is_loss=True),
                    "has a gradient, so it is trained on, although its name does not say that it "
                    f"is a loss. If it is only a metric, {_WRAP}.",
                )
        elif known is not None or name in self._had_gradient:
            return
        elif Role.UNSURE in roles and (names_a_metric(name) or any(part.total for part in parts)):
            self._decide(
                TermRole(name, is_loss=False),
                f"has no gradient, so it is logged as a metric, and not added to the loss. To say "
                f"so yourself, {_WRAP}. If it should be trained on, do not detach it.",
            )
        elif Role.PLAIN in roles and any(part.total for part in parts):
            self._decide(
                TermRole(name, is_loss=True),
                "has no gradient, so it trains nothing, but it is added to the reported loss. If "
                f"it is a metric, {_WRAP}.",
            )

    def _decide(self, role: TermRole, why: str) -> None:
        self._is_loss[role.name] = role.is_loss
        if self._comm.rank == 0:
            problem = self._remedies.add(role)
            self._trainer.notify(
                f"The entry '{role.name}' of compute_losses {why} {problem}".strip()
            )
