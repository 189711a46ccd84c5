"""Move batches to the device."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Protocol, runtime_checkable

import torch
from lightning_utilities.core.apply_func import apply_to_collection


@runtime_checkable
class _Movable(Protocol):
    def to(self, device: Any) -> Any: ...


def moved_by(move: Callable[[Any], Any], batch: Any) -> Any:
    """`batch`, with `move` applied to its tensors and to whatever else has a `.to`."""

    def one(value: Any) -> Any:
        if isinstance(value, SimpleNamespace):
            return SimpleNamespace(**moved_by(move, vars(value)))
        return move(value)

    kinds = torch.Tensor, SimpleNamespace, _Movable
    return apply_to_collection(batch, kinds, one, allow_frozen=True)


class Transfer:
    """On a GPU, the next batch can be copied on a second stream while this one is computed."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._ahead: tuple[Any, Any, list[torch.Tensor]] | None = None

    def start(self, batch: Any) -> None:
        if self.stream is None:
            return
        copies: list[torch.Tensor] = []

        def move(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):  # unknown allocations: use the main stream
                return value.to(self.device)
            with torch.cuda.stream(self.stream):
                copies.append(value.to(self.device, non_blocking=True))
            return copies[-1]

        self._ahead = batch, moved_by(move, batch), copies

    def take(self, batch: Any) -> Any:
        if self.stream is None:
            return batch
        if self._ahead is None or self._ahead[0] is not batch:
            self.start(batch)
        assert self._ahead
        (_, moved, copies), self._ahead = self._ahead, None
        current = torch.cuda.current_stream(self.device)
        current.wait_stream(self.stream)
        for copy in copies:
            if not copy.is_sparse:
                copy.record_stream(current)  # or its memory could be reused while it is read
        return moved
