"""An exponential moving average of the weights."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn


class WeightAverage:
    def __init__(self, model: nn.Module, decay: float) -> None:
        self.model = model
        self.decay = decay
        self.updates = 0
        stored = model.state_dict().keys()
        self.owners = {
            f"{prefix}.{name}".lstrip("."): (holder, name)
            for prefix, module in model.named_modules()
            for holder in (module._parameters, module._buffers)
            for name, tensor in holder.items()
            if tensor is not None and tensor.is_floating_point()
        }
        distinct = {id(holder[name]): key for key, (holder, name) in self.owners.items()}
        self.owners = {key: self.owners[key] for key in distinct.values() if key in stored}
        # A buffer that is infinite on purpose would average to NaN.
        self.owners = {k: v for k, v in self.owners.items() if v[0][v[1]].isfinite().all()}  # type: ignore[union-attr]
        self.averages = [tensor.detach().clone() for tensor in self._live()]

    @torch.no_grad()
    def update(self) -> None:
        # The decay warms up, or a short run's average would be mostly its random start.
        decay = min(self.decay, (1 + self.updates) / (10 + self.updates))
        torch._foreach_lerp_(self.averages, self._live(), 1 - decay)
        self.updates += 1

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Put the average into the model for a while."""
        live = self._live()
        own = [tensor.data for tensor in live]
        try:
            for tensor, average in zip(live, self.averages, strict=True):
                tensor.data = average
            yield
        finally:
            for tensor, data in zip(live, own, strict=True):
                tensor.data = data

    def state_dict(self) -> dict[str, Any]:
        averages = dict(zip(self.owners, self.averages, strict=True))
        return {"updates": self.updates, "averages": averages}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates = state["updates"]
        for name, average in zip(self.owners, self.averages, strict=True):
            average.copy_(state["averages"][name])

    def _live(self) -> list[Any]:
        return [holder[name] for holder, name in self.owners.values()]
