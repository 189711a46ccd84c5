"""What `compute_losses` may return, and how each term is weighted within the global batch."""

import enum
import functools
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from robusttrain.errors import ConfigError
from robusttrain.wording import says

SAMPLES = "samples"
TOTAL = "loss"
LATE_COUNT = "the count from the forward pass"
_METRIC_WORDS = "acc|accuracy|macc|aacc|miou|precision|recall|num|count"


@dataclass(frozen=True, slots=True)
class Summed:
    """A sum over this micro-batch, to be divided by the count `per`.

    The count is added over every rank and micro-batch of the step, and is at least 1. `per` names
    one of `count_items`, or "samples". For a count that depends on the predictions, `per` is this
    micro-batch's count itself; all trained terms must then share it.
    """

    value: Tensor | float
    per: str | Tensor | float


@dataclass(frozen=True, slots=True)
class Logged:
    """A value that is reported and not trained on: a mean over this micro-batch, or a `Summed`."""

    value: Tensor | float | Summed


class Role(enum.IntEnum):
    """What the way in which an entry is written says about it."""

    LOSS = enum.auto()  # it is `Summed`, or has "loss" in its name
    LOGGED = enum.auto()
    # It is named like a metric, or others beside it have "loss" in their names, which is how
    # mmengine marks losses. It is a loss if it has a gradient.
    UNSURE = enum.auto()
    PLAIN = enum.auto()  # any other: a loss, such as "ce" beside "dice"


class Term(NamedTuple):
    """Every kind of term in one form: `value * factor`, divided by the global count `per`.

    `per` is None for a logged mean, which is averaged over the samples that reported it. For a
    count from the forward pass, `own_count` is this micro-batch's part, and the `per` of every
    trained term is `LATE_COUNT`.
    """

    name: str
    value: Tensor
    factor: int
    per: str | None
    own_count: Tensor | float | None
    role: Role
    has_gradient: bool

    @property
    def is_trained(self) -> bool:
        return self.has_gradient if self.role is Role.UNSURE else self.role is not Role.LOGGED


def terms_of(result: Any, samples: int) -> list[Term]:
    if not isinstance(result, Mapping):
        return [_term(TOTAL, result, samples, Role.LOSS, may_reduce=False)]
    entries = zip(map(str, result), result.values(), _roles(tuple(map(str, result))), strict=True)
    terms = [_term(name, value, samples, role) for name, value, role in entries]
    if TOTAL in result and [term.name for term in terms if term.is_trained] != [TOTAL]:
        others = ", ".join(term.name for term in terms if term.name != TOTAL)
        raise ConfigError(
            f"compute_losses returned the key 'loss' beside {others}. All terms are added up, so a "
            "total would count twice. Leave 'loss' out, or rename it if it is a term of its own."
        )
    return terms


def late_counts(terms: list[Term]) -> dict[str, Tensor]:
    """One micro-batch's parts of the counts from the forward pass, by the terms' `per`."""
    firsts: dict[str, Term] = {}
    for term in (term for term in terms if term.per and term.own_count is not None):
        if isinstance(term.own_count, float) and term.own_count == 0:
            continue  # `Summed(0, per=0)` is the natural term of an empty batch
        first = firsts.setdefault(str(term.per), term)
        counts = first.own_count, term.own_count
        are_equal_numbers = all(isinstance(n, float) for n in counts) and counts[0] == counts[1]
        if counts[0] is not counts[1] and not are_equal_numbers:
            raise ConfigError(
                f"'{first.name}' and '{term.name}' are Summed per two counts from the forward "
                "pass, and a step can have only one. If they are the same, compute it once and "
                "give both terms that tensor. If not, divide both by one of them, or count both "
                "from the batch in count_items."
            )
    zeros = {str(term.per): 0.0 for term in terms if term.own_count is not None}
    found = zeros | {per: term.own_count for per, term in firsts.items()}
    return {per: _scalar(per, count, False, Role.LOGGED) for per, count in found.items()}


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


@functools.lru_cache(maxsize=256)
def names_a_metric(name: str) -> bool:
    return says(name, _METRIC_WORDS)


@functools.lru_cache(maxsize=256)
def _roles(names: tuple[str, ...]) -> list[Role]:
    losses = [name for name in names if TOTAL in name.lower()]
    others = {name: Role.UNSURE if losses or names_a_metric(name) else Role.PLAIN for name in names}
    return [Role.LOSS if name in losses else others[name] for name in names]


def _term(name: str, value: Any, samples: int, role: Role, may_reduce: bool = True) -> Term:
    if isinstance(value, Logged):
        value, role = value.value, Role.LOGGED
    factor, per = samples, None if role is Role.LOGGED else SAMPLES
    # The mean of a tensor of another name, such as "logits", would be trained on by mistake.
    takes_mean = may_reduce and (TOTAL in name.lower() or names_a_metric(name) or not per)
    own_count = None
    if isinstance(value, Summed):
        if isinstance(value.per, str):
            per = value.per
        else:
            per = f"the count of {name}" if role is Role.LOGGED else LATE_COUNT
            own_count = _checked_count(name, value.per)
        value, factor, takes_mean = value.value, 1, False
        role = role if role is Role.LOGGED else Role.LOSS
    if may_reduce and isinstance(value, list | tuple):  # one for each level or layer
        parts = [_scalar(name, part, takes_mean, role) for part in value or [0]]
        value = sum(parts[1:], parts[0])
    else:
        value = _scalar(name, value, takes_mean, role)
    return Term(name, value, factor, per, own_count, role, value.requires_grad)


def _checked_count(name: str, count: Any) -> Tensor | float:
    if isinstance(count, numbers.Real):
        return float(count)
    if not isinstance(count, Tensor) or count.numel() != 1:
        found = f"a tensor of shape {list(count.shape)}" if isinstance(count, Tensor) else count
        raise ConfigError(
            f"'{name}' is Summed per {found!s:.80}. Give the name of a count from count_items, or "
            "one number, such as weights.sum()."
        )
    if count.requires_grad:
        raise ConfigError(
            f"'{name}' is Summed per a count that has a gradient, which cannot be shared between "
            "micro-batches. Detach it. For a ratio that is trained as a whole, such as Dice, "
            "compute it for each sample and take the mean."
        )
    return count


def _scalar(name: str, value: Any, takes_mean: bool, role: Role) -> Tensor:
    if not isinstance(value, Tensor) and isinstance(value, numbers.Real):
        return torch.tensor(float(value), dtype=torch.float64, device="cpu")
    takes_mean |= role is Role.UNSURE and not getattr(value, "requires_grad", True)
    if not isinstance(value, Tensor) or not (value.numel() == 1 or takes_mean):
        found = f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else value
        raise ConfigError(
            f"compute_losses gave {found!s:.80} for '{name}'. Return one number as a tensor, or a "
            "mapping of them: take .mean(), or wrap a .sum() in Summed(value, per=...)."
        )
    value = value.float() if value.element_size() < 4 else value
    if value.numel() != 1:
        return value.sum() / max(value.numel(), 1)  # the mean of no element would be NaN
    return value.reshape(()) if value.dim() else value
