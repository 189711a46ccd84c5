"""An exponential moving average of the weights."""

import contextlib
import itertools
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn


class EMA:
    def __init__(self, model: nn.Module, decay: float) -> None:
        self.model = model
        self.decay = decay
        self.updates = 0
        # A tied tensor has several names. Use the last, since its value wins when loading.
        names = {id(value): name for name, value in model.state_dict(keep_vars=True).items()}
        self.owners = {
            names[id(tensor)]: (holder, name)
            for module in model.modules()
            for holder in (module._parameters, module._buffers)
            for name, tensor in holder.items()
            if tensor is not None and id(tensor) in names and tensor.is_floating_point()
            if tensor.isfinite().all()  # an intended infinity would average to NaN
            if holder is module._parameters or "zero_point" not in holder  # a scale must match it
        }
        # In 16 bits, the small updates of an average would round to zero.
        self.is_widened = any(tensor.element_size() < 4 for tensor in self._live())
        self.averages = [_widened(tensor.detach()).clone() for tensor in self._live()]

    @torch.no_grad()
    def update(self) -> None:
        # Warm up the decay, or a short run's average would be mostly the initial weights.
        decay = min(self.decay, (1 + self.updates) / (10 + self.updates))
        live = list(map(_widened, self._live())) if self.is_widened else self._live()
        torch._foreach_lerp_(self.averages, live, 1 - decay)
        self.updates += 1

    @torch.no_grad()
    def restart(self) -> None:
        """From the weights as they are now."""
        for average, tensor in zip(self.averages, self._live(), strict=True):
            average.copy_(tensor)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Swap the averages into the model for the duration of the block."""
        live = self._live()
        own = [tensor.data for tensor in live]
        try:
            for tensor, average in zip(live, self.averages, strict=True):
                # An evaluation may write to a buffer.
                tensor.data = average.to(tensor.dtype, copy=not isinstance(tensor, nn.Parameter))
            yield
        finally:
            for tensor, data in zip(live, own, strict=True):
                tensor.data = data

    def state_dict(self) -> dict[str, Any]:
        averages = dict(zip(self.owners, self.averages, strict=True))
        return {"updates": self.updates, "averages": averages}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates = state["updates"]
        self._keep([name in state["averages"] for name in self.owners])
        for name, average in zip(self.owners, self.averages, strict=True):
            average.copy_(state["averages"][name])

    def forget(self, buffers: Collection[str]) -> None:
        """Stop averaging these buffers, whose shapes have changed. Their live values are used."""
        places = [name.rpartition(".") for name in buffers]
        gone = [(id(self.model.get_submodule(path)._buffers), key) for path, _, key in places]
        owners = self.owners.values()  # pruning, for one, takes a parameter away
        self._keep([key in holder and (id(holder), key) not in gone for holder, key in owners])

    def _keep(self, flags: list[bool]) -> None:
        self.owners = dict(itertools.compress(self.owners.items(), flags))
        self.averages = list(itertools.compress(self.averages, flags))

    def _live(self) -> list[Any]:
        return [holder[name] for holder, name in self.owners.values()]


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.element_size() < 4 else tensor
