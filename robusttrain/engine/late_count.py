"""A denominator that depends on the predictions, such as a detector's number of positives.

Its total is known only after the last forward pass on every rank. So the backward passes divide by
the number of samples, and the summed gradient is corrected once. This is exact, also with
accumulation, as long as every trained term has that one denominator.
"""

from collections.abc import Sequence
from typing import NamedTuple

from robusttrain.engine.losses import LATE_COUNT, Term
from robusttrain.errors import ConfigError


class CountShare(NamedTuple):
    """What one rank found in a step."""

    count: float
    divided: list[str]  # the trained terms that are divided by it
    others: list[str]  # and those that are not

    @classmethod
    def of(cls, counts: Sequence[float], terms: Sequence[tuple[Term, int, float]]) -> "CountShare":
        trained = [(t, value) for t, _, value in terms if t.is_trained and t.has_gradient]
        divided = [term.name for term, _ in trained if term.per == LATE_COUNT]
        # A zero is left out: `predictions.sum() * 0` is the usual loss of an empty batch.
        others = [t.name for t, value in trained if t.per != LATE_COUNT and abs(value) > 0]
        return cls(sum(counts), divided, others)


def total_and_correction(shares: Sequence[CountShare], samples: float) -> tuple[float, float]:
    """The step's count, and the factor that makes its loss and its gradients right."""
    total = sum(share.count for share in shares)
    divided = [name for share in shares for name in share.divided]
    others = [name for share in shares for name in share.others]
    if divided and others:
        raise ConfigError(
            f"The loss '{divided[0]}' is Summed per a count from the forward pass, but "
            f"'{others[0]}' is not. That count divides the whole gradient, so every trained term "
            "needs it, in every batch. Make the other term Summed(total, per=the same count), or "
            "count from the batch in count_items."
        )
    return total, max(samples, 1.0) / max(total, 1.0) if divided else 1.0
