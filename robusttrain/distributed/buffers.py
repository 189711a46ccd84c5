"""Keep a model's buffers the same on every rank, and restore them if a step is not committed."""

import operator
from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from robusttrain.distributed.communicator import Communicator

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")

Slot = tuple[dict[str, Any], str]  # looked up each time, since a module may replace a buffer


class Buffers:
    def __init__(
        self, model: nn.Module, comm: Communicator, synchronised: Collection[nn.Module]
    ) -> None:
        self.comm = comm
        self.slots: list[Slot] = []
        self.checked: dict[str, Slot] = {}
        self.shared: list[Slot] = []
        for prefix, module in model.named_modules():
            for name, buffer in module._buffers.items():
                if buffer is None or name in module._non_persistent_buffers_set:
                    continue
                slot = module._buffers, name
                self.slots.append(slot)
                # A buffer that starts infinite, such as an attention mask, is not checked.
                if buffer.is_floating_point() and bool(buffer.isfinite().all()):
                    self.checked[f"{prefix}.{name}".lstrip(".")] = slot
                if comm.world_size > 1 and not (module in synchronised and name in _STATISTICS):
                    self.shared.append(slot)
        # Widest first, so that each stays aligned when their bytes are concatenated.
        self.shared.sort(key=lambda slot: -slot[0][slot[1]].element_size())
        self._live: list[Tensor] = []
        self._copies: list[Tensor] = []
        self._groups: list[tuple[list[Tensor], list[Tensor]]] = []
        self._layout: list[tuple[torch.Size, torch.dtype]] = []
        self._message = torch.empty(0)
        self._parts: list[Tensor] = []  # views of the message, one for each shared buffer

    @torch.no_grad()
    def snapshot(self) -> None:
        live = _tensors(self.slots)
        is_resized = [b.shape for b in live] != [copy.shape for copy in self._copies]
        if is_resized or any(map(operator.is_not, live, self._live)):
            self._live, self._copies = live, [buffer.clone() for buffer in live]
            self._groups = _by_dtype(self._copies, live)
        else:
            for copies, buffers in self._groups:
                torch._foreach_copy_(copies, buffers)

    @torch.no_grad()
    def roll_back(self) -> None:
        for (holder, name), buffer, copy in zip(self.slots, self._live, self._copies, strict=False):
            if buffer.shape != copy.shape:
                buffer.resize_(copy.shape)
            holder[name] = buffer.copy_(copy)

    def health(self) -> Tensor | None:
        """A number that is finite if the buffers are."""
        flat = [b if b.dim() == 1 else b.flatten() for b in _tensors(self.checked.values())]
        return torch.cat(flat).detach().mul_(0).sum() if flat else None

    def not_finite(self) -> list[str]:
        slots = self.checked.items()
        return [label for label, (holder, name) in slots if not holder[name].isfinite().all()]

    def start_broadcast(self) -> None:
        """Send rank 0's unsynchronised buffers to all, so that any survivor can save them."""
        if not self.shared:
            return
        live = _tensors(self.shared)
        if (layout := [(buffer.shape, buffer.dtype) for buffer in live]) != self._layout:
            sizes = [buffer.nbytes for buffer in live]
            self._layout, self._message = layout, live[0].new_empty(sum(sizes), dtype=torch.uint8)
            parts = zip(self._message.split(sizes), layout, strict=True)
            self._parts = [part.view(dtype).view(shape) for part, (shape, dtype) in parts]
        if self.comm.rank == 0:
            _copy(self._parts, live)
        work = dist.broadcast(self._message, 0, self.comm.gradient_group, async_op=True)
        self.comm.add_pending(work, "the broadcast of rank 0's buffers")

    def finish_broadcast(self) -> None:
        if self.shared:
            self.comm.wait_for_pending()
            _copy(_tensors(self.shared), self._parts)


@torch.no_grad()
def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    for group in _by_dtype(targets, sources):
        torch._foreach_copy_(*group)


def _by_dtype(first: list[Tensor], second: list[Tensor]) -> list[tuple[list[Tensor], list[Tensor]]]:
    """On a GPU, a list of one dtype is copied by one kernel, and a mixed one by a kernel each."""
    groups: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
    for one, other in zip(first, second, strict=True):
        group = groups.setdefault(one.dtype, ([], []))
        group[0].append(one)
        group[1].append(other)
    return list(groups.values())


def _tensors(slots: Collection[Slot]) -> list[Tensor]:
    return [holder[name] for holder, name in slots]
