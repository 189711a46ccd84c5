"""Call a trainer's `collate`, which may ask for the epoch."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any


def takes_epoch(collate: Callable[..., Any]) -> bool:
    with contextlib.suppress(TypeError, ValueError):  # a built-in may have no signature
        return "epoch" in inspect.signature(collate).parameters
    return False


def call_collate(
    collate: Callable[..., Any], samples: list[Any], split: str, epoch: int = 0
) -> Any:
    return collate(samples, split, epoch=epoch) if takes_epoch(collate) else collate(samples, split)
