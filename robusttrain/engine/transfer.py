"""Move batches to the device."""

from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection


class Transfer:
    """On a GPU, the next batch can be copied on a second stream while this one is computed."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._ahead: tuple[Any, Any, list[torch.Tensor]] | None = None

    def start(self, batch: Any) -> None:
        copies: list[torch.Tensor] = []

        def move(tensor: torch.Tensor) -> torch.Tensor:
            copies.append(tensor.to(self.device, non_blocking=True))
            return copies[-1]

        with torch.cuda.stream(self.stream):
            moved = apply_to_collection(batch, torch.Tensor, move, allow_frozen=True)
        self._ahead = batch, moved, copies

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
