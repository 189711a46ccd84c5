"""A denominator that depends on the predictions, such as a detector's number of positives.

Its total is known only after the last forward pass on every rank. So the backward passes divide by
a guess, and the summed gradient is corrected once. This is exact, also with accumulation, as long
as every trained term has that one denominator.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from robusttrain.engine.losses import LATE_COUNT, Term
from robusttrain.errors import ConfigError


class CountShare(NamedTuple):
    """What one rank found in a step."""

    counts: list[tuple[str, float]]  # of each micro-batch, by name
    divided: list[str]  # the trained terms that are divided by `LATE_COUNT`
    others: list[str]  # and those that are not

    @classmethod
    def of(
        cls, counts: Iterable[tuple[str, float]], terms: Sequence[tuple[Term, int, float]]
    ) -> "CountShare":
        trained = [(t, value) for t, _, value in terms if t.is_trained and t.has_gradient]
        divided = [term.name for term, _ in trained if term.per == LATE_COUNT]
        # A zero is left out: `predictions.sum() * 0` is the usual loss of an empty batch.
        others = [t.name for t, value in trained if t.per != LATE_COUNT and abs(value) > 0]
        return cls(list(counts), divided, others)

    def fault(self) -> str:
        bad = [n for name, n in self.counts if name == LATE_COUNT and not math.isfinite(n)]
        return (
            f"the count that divides '{self.divided[0]}' is {bad[0]}"
            if bad and self.divided
            else ""
        )


def totals_and_correction(
    shares: Sequence[CountShare], guess: float
) -> tuple[dict[str, float], float]:
    """The step's counts, and the factor that makes its loss and its gradients right."""
    totals: dict[str, float] = {}
    for name, count in (pair for share in shares for pair in share.counts):
        totals[name] = totals.get(name, 0.0) + count
    divided = [name for share in shares for name in share.divided]
    others = [name for share in shares for name in share.others]
    if not divided:
        return totals, 1.0
    if others:
        raise ConfigError(
            f"The loss '{divided[0]}' is Summed per a count from the forward pass, but "
            f"'{others[0]}' is not. That count divides the whole gradient, so every trained term "
            "needs it, in every batch. Make the other term Summed(total, per=the same count), or "
            "count from the batch in count_items."
        )
    total = totals[LATE_COUNT]
    return totals, max(guess, 1.0) / max(total, 1.0) if math.isfinite(total) else math.nan


def next_guess(guess: float, count: float) -> float:
    """A guess that is far too low would make fp16 overflow. A power of two changes no rounding."""
    return 2.0 ** math.floor(math.log2(count)) if guess < count < math.inf else guess
