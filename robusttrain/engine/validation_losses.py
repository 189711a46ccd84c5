"""The default evaluation: the training losses, over the validation set."""

import numbers
from collections.abc import Mapping
from typing import Any

import torch

from robusttrain.engine.losses import (
    SAMPLES,
    TOTAL,
    Role,
    denominator,
    late_counts,
    names_a_metric,
    terms_of,
)

_KINDS = ("losses", "logged", "unsure")


def totals(result: Any, counts: Mapping[str, float], samples: int) -> dict[str, Any]:
    """`{kind: {term: {count's name: sum}}}`, beside the counts."""
    sums: dict[str, Any] = {kind: {} for kind in _KINDS} | {"counts": dict(counts)}
    terms = terms_of(result, samples)
    own_counts = late_counts(terms)
    sums["counts"] |= own_counts
    for term in terms:
        kinds = {"logged" if term.role is Role.LOGGED else "losses": term.per}
        if term.role is Role.UNSURE:  # there is no gradient to tell by, so it is kept both ways
            kinds["unsure"] = None
        for kind, per in kinds.items():
            if per:
                denominator(
                    term, {**counts, **dict.fromkeys(own_counts, 1)}
                )  # raises if the count is missing
            else:
                per = f"{SAMPLES} with {term.name}"
                sums["counts"][per] = term.factor
            sums[kind][term.name] = {per: term.value.double() * term.factor}
    return sums


def summarize(sums: Mapping[str, Any], is_loss: Mapping[str, bool]) -> dict[str, float]:
    """The mean losses. If the user overrides `eval_batch`, its scalar totals, unchanged.

    `is_loss` is what training has shown of the entries that could also be metrics.
    """
    if not all(isinstance(sums.get(kind), Mapping) for kind in (*_KINDS, "counts")):
        return {name: float(value) for name, value in sums.items() if _is_number(value)}
    losses, logged, unsure = (
        {
            name: sum(float(total / max(sums["counts"][per], 1)) for per, total in parts.items())
            for name, parts in sorted(sums[kind].items())
        }
        for kind in _KINDS
    )
    for name, mean in unsure.items():
        if not is_loss.get(name, not names_a_metric(name)):
            del losses[name]
            logged[name] = mean
    return {TOTAL: sum(losses.values()), **losses, **logged}


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or (torch.is_tensor(value) and value.numel() == 1)
