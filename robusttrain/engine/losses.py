"""What `compute_losses` may return, and how each term is weighted within the global batch."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from robusttrain.errors import ConfigError

SAMPLES = "samples"
TOTAL = "loss"


@dataclass(frozen=True, slots=True)
class Summed:
    """A sum over this micro-batch, to be divided by the count `per`.

    The count comes from `count_items`, added over every rank and micro-batch of the step, and is
    at least 1. `per="samples"` is always available.
    """

    value: Tensor | float
    per: str


@dataclass(frozen=True, slots=True)
class Logged:
    """A value that is reported and not trained on: a mean over this micro-batch, or a `Summed`."""

    value: Tensor | float | Summed


class Term(NamedTuple):
    """Every kind of term in one form: `value * factor`, divided by the global count `per`.

    `per` is None for a logged mean, which is averaged over the samples that reported it.
    """

    name: str
    value: Tensor
    factor: int
    per: str | None
    is_trained: bool


def terms_of(result: Any, samples: int) -> list[Term]:
    if not isinstance(result, Mapping):
        return [_term(TOTAL, result, samples)]
    terms = [_term(str(name), value, samples) for name, value in result.items()]
    if TOTAL in result and [term.name for term in terms if term.is_trained] != [TOTAL]:
        others = ", ".join(term.name for term in terms if term.name != TOTAL)
        raise ConfigError(
            f"compute_losses returned the key 'loss' beside {others}. All terms are added up, so a "
            "total would count twice. Leave 'loss' out, or rename it if it is a term of its own."
        )
    return terms


def denominator(term: Term, counts: Mapping[str, float]) -> float:
    if term.per is None or term.per not in counts:
        raise ConfigError(
            f"The loss '{term.name}' is Summed(per={term.per!r}), but count_items gave no such "
            f"count (there are: {', '.join(counts)}). Return {{{term.per!r}: number}} from "
            "count_items(batch), also when the number is 0."
        )
    return max(counts[term.per], 1.0)


def checked_counts(counts: Any) -> dict[str, float]:
    try:
        return {str(name): float(count) for name, count in counts.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise ConfigError(
            f"count_items returned {counts!r:.80}. It must return a mapping of single numbers, "
            'such as {"pixels": int(valid.sum())}.'
        ) from None


def _term(name: str, value: Any, samples: int) -> Term:
    is_trained = not isinstance(value, Logged)
    value = value if is_trained else value.value
    factor, per = samples, SAMPLES if is_trained else None
    if isinstance(value, Summed):
        value, factor, per = value.value, 1, value.per
    if not isinstance(value, Tensor) and isinstance(value, numbers.Real):
        value = torch.tensor(float(value), dtype=torch.float64, device="cpu")
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else value
        raise ConfigError(
            f"compute_losses gave {found!s:.80} for '{name}'. Return one number as a tensor, or a "
            "mapping of them: take .mean(), or wrap a .sum() in Summed(value, per=...)."
        )
    if value.dim():
        value = value.reshape(())
    return Term(name, value.float() if value.element_size() < 4 else value, factor, per, is_trained)
