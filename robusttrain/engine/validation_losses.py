"""The default evaluation: the training losses, over the validation set."""

import numbers
from collections.abc import Mapping
from typing import Any

import torch

from robusttrain.engine.losses import SAMPLES, TOTAL, denominator, terms_of

_KINDS = ("losses", "logged")


def totals(result: Any, counts: Mapping[str, float], samples: int) -> dict[str, Any]:
    """`{kind: {term: {count's name: sum}}}`, beside the counts."""
    sums: dict[str, Any] = {kind: {} for kind in _KINDS} | {"counts": dict(counts)}
    for term in terms_of(result, samples):
        per = term.per or f"{SAMPLES} with {term.name}"
        if term.per:
            denominator(term, counts)  # raises if the count is missing
        else:
            sums["counts"][per] = term.factor
        sums[_KINDS[not term.is_trained]][term.name] = {per: term.value.double() * term.factor}
    return sums


def summarize(sums: Mapping[str, Any]) -> dict[str, float]:
    """The mean losses. If the user overrides `eval_batch`, its scalar totals, unchanged."""
    if not all(isinstance(sums.get(kind), Mapping) for kind in (*_KINDS, "counts")):
        return {name: float(value) for name, value in sums.items() if _is_number(value)}
    losses, logged = (
        {
            name: sum(float(total) / max(sums["counts"][per], 1) for per, total in parts.items())
            for name, parts in sorted(sums[kind].items())
        }
        for kind in _KINDS
    )
    return {TOTAL: sum(losses.values()), **losses, **logged}


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or (torch.is_tensor(value) and value.numel() == 1)
