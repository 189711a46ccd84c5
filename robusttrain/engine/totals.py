"""Add up what `eval_batch` returns, over batches and then over ranks."""

import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection

from robusttrain.errors import ConfigError


def add_into(totals: dict[Any, Any], part: Any, path: str = "") -> None:
    """Numbers and tensors are added, lists joined, and mappings merged by name."""
    if not isinstance(part, Mapping):
        raise ConfigError(
            f"eval_batch returned a {type(part).__name__}. Return a mapping of sums and lists, "
            'such as {"correct": int(hits.sum()), "seen": len(hits)}.'
        )
    for key, value in part.items():
        name = f"{path}{key}"
        if key in totals and _kind(totals[key]) != _kind(value):
            raise ConfigError(
                f"eval_batch gave {_kind(totals[key])} for '{name}', and then {_kind(value)}. "
                "Give the same kind each time, or leave the key out where a batch has nothing."
            )
        if isinstance(value, Mapping):
            add_into(totals.setdefault(key, {}), value, f"{name}.")
        elif isinstance(value, list):
            totals.setdefault(key, []).extend(on_host(value))
        elif _is_addable(value):
            value = _widened(value)
            if key in totals and np.shape(totals[key]) != np.shape(value):
                raise ConfigError(
                    f"eval_batch gave '{name}' the shape {list(np.shape(totals[key]))} and then "
                    f"{list(np.shape(value))}. Tensors are added up, so their shape must be fixed; "
                    "return per-sample values as a list, with .tolist() or list(tensor)."
                )
            totals[key] = totals[key] + value if key in totals else value
        else:
            raise ConfigError(
                f"eval_batch gave a {type(value).__name__} for '{name}'. Give a number or a tensor "
                "to have it added up, or a list to have it joined."
            )


def lists_in(totals: Mapping[Any, Any]) -> Iterator[list[Any]]:
    for value in totals.values():
        if isinstance(value, Mapping):
            yield from lists_in(value)
        elif isinstance(value, list):
            yield value


def on_host(value: Any) -> Any:
    """Copy every tensor in `value` to the CPU. A view would keep its whole batch in memory."""
    return apply_to_collection(
        value, torch.Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), allow_frozen=True
    )


def _is_addable(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, torch.Tensor | numbers.Number)


def _kind(value: Any) -> str:
    if isinstance(value, Mapping):
        return "a mapping"
    return "a sum" if _is_addable(value) else f"a {type(value).__name__}"


def _widened(value: Any) -> Any:
    """Convert to 64 bits: in a narrow type, a long sum would overflow or stop growing."""
    if isinstance(value, torch.Tensor):
        dtype = torch.float64 if value.is_floating_point() else torch.int64
        return value.detach().to(dtype, copy=True)
    if isinstance(value, np.ndarray | np.generic):
        return value.astype(np.float64 if value.dtype.kind == "f" else np.int64)
    return value + 0
