"""Take back what an interrupted hook has done to the optimizer and to the weights."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from robusttrain.distributed.consistency import checksums
from robusttrain.optim.several import members, refill
from robusttrain.state.probes import is_dense

Undo = Callable[[], bool]  # False if that is not possible, and the state must not be saved


class BeforeHook:
    """Quick enough for every step: it copies no weights, and so it cannot put them back."""

    def __init__(
        self, model: nn.Module, parameters: list[Tensor], optimizer: Optimizer, deep: bool
    ) -> None:
        self._model = model
        self._restore_groups = _backup_of_groups(optimizer)
        self._versions = [parameter._version for parameter in parameters]
        self._checksums = self._read() if deep else None

    def content_has_changed(self) -> bool:
        """A write through `.data` leaves a tensor's version as it is."""
        return self._checksums is not None and self._checksums != self._read()

    def undo(self) -> bool:
        if self._versions != [parameter._version for parameter in self._model.parameters()]:
            return False
        self._restore_groups()
        return not self.content_has_changed()

    def _read(self) -> dict[str, int]:
        named = dict(self._model.named_parameters())
        return checksums(named, next(iter(named.values())).device)


def full_backup(model: nn.Module, optimizer: Optimizer, others: Iterable[Any]) -> Undo:
    """Copies the weights, and the tensors among `others`, to the host."""
    restore_groups, modules = _backup_of_groups(optimizer), list(model.modules())
    slots: list[tuple[Any, str, Tensor]] = [
        (holder, name, tensor)
        for module in modules
        for holder in (module._parameters, module._buffers)
        for name, tensor in holder.items()
        if tensor is not None
    ]
    tensors = dict.fromkeys([*(slot[2] for slot in slots), *filter(torch.is_tensor, others)])
    copies = [(one, one.data, one.data.to("cpu", copy=True)) for one in tensors if is_dense(one)]

    def undo() -> bool:
        restore_groups()
        for holder, name, tensor in slots:
            holder[name] = tensor
        for tensor, data, copy in copies:
            if not tensor.is_set_to(data):
                tensor.data = data
            if not torch.equal(data.cpu(), copy):
                data.copy_(copy)
        return modules == list(model.modules())

    return undo


def _backup_of_groups(optimizer: Optimizer) -> Callable[[], None]:
    lists = [(one.param_groups, list(one.param_groups)) for one in members(optimizer)]
    settings = [(group, dict(group)) for group in optimizer.param_groups]

    def restore() -> None:
        for groups, before in lists:
            groups[:] = before
        for group, content in settings:
            refill(group, content)

    return restore
