"""Keep a model's buffers the same on every rank, and restore them if a step is not committed.

A buffer may appear late or change its shape. One whose shape differs by rank stays each rank's own.
"""

import contextlib
import itertools
import operator
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from robusttrain.distributed.communicator import Communicator
from robusttrain.distributed.consistency import checksums

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_NAME = "the comparison of the buffers"
_shape, _version = operator.attrgetter("shape"), operator.attrgetter("_version")

Slot = tuple[nn.Module, str]  # looked up each time, since a module may replace a buffer
Layout = dict[str, tuple[torch.Size, torch.dtype]]


class Buffers:
    def __init__(
        self, model: nn.Module, comm: Communicator, synchronised: Collection[nn.Module]
    ) -> None:
        self._model, self._comm, self._synchronised = model, comm, synchronised
        self._checked: dict[str, torch.Size] = {}
        self._find()
        self._built = self._agreed = self._layout()
        # A buffer that starts infinite, such as an attention mask, is not checked.
        self._checked = {
            name: buffer.shape
            for name, buffer in self.tensors().items()
            if buffer.is_floating_point() and bool(buffer.isfinite().all())
        }
        self._find()
        self.local: list[str] = []  # the names of those whose shapes differ by rank
        self.irregular: set[str] = set()  # those that have lost their first shape on any rank
        self._plan_broadcast(self._agreed)
        self._saved: dict[str, tuple[Slot, Tensor]] = {}
        self._declared: set[Slot] = set()
        self._copies: list[Tensor] = []
        self._groups: list[tuple[list[Tensor], list[Tensor]]] = []
        self._is_snapshot_current = False
        self._versions: list[int] = []

    @torch.no_grad()
    def snapshot(self) -> None:
        self._follow()
        if self._is_snapshot_current:
            for copies, buffers in self._groups:
                torch._foreach_copy_(copies, buffers)
        else:
            self._saved = {n: (self._slots[n], buffer) for n, buffer in self.tensors().items()}
            self._declared = {(m, key) for _, m in self._modules for key in m._buffers.keys()}  # noqa: SIM118
            self._copies = [buffer.clone() for buffer in self._live]
            self._groups, self._is_snapshot_current = _by_dtype(self._copies, self._live), True
        self._versions = list(map(_version, self._writable))

    @torch.no_grad()
    def roll_back(self, keep: Collection[str] = ()) -> None:
        self._follow()
        for name, (module, key) in self._slots.items():
            if name not in self._saved and name not in keep:
                module._buffers[key] = None
                if (module, key) not in self._declared:
                    del module._buffers[key]
        for name, copy in zip(self._saved, self._copies, strict=True):
            (module, key), buffer = self._saved[name]
            if name not in keep:
                if buffer.shape != copy.shape:
                    buffer.resize_(copy.shape)
                module._buffers[key] = buffer.copy_(copy) if _is_writable(buffer) else buffer

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Undo what the block does to the buffers, except in a module that is caching something."""
        self.snapshot()
        before = {module: dict(vars(module)) for module, _ in self._slots.values()}
        layout = self._layout()
        try:
            yield
        except BaseException:
            self.roll_back()
            raise
        self._follow()
        now = self._layout()
        # Another attribute may say what the buffer now holds, such as the size of a grid.
        caching = {m for m, was in before.items() if not _same_attributes(was, vars(m))}
        caching |= {self._slots[name][0] for name in now if now[name] != layout.get(name)}
        self.roll_back([name for name, (module, _) in self._slots.items() if module in caching])

    def were_written(self) -> bool:
        """Since the snapshot."""
        self._follow()
        versions = list(map(_version, self._writable))
        return not self._is_snapshot_current or versions != self._versions

    def layout_has_changed(self) -> bool:
        """Since the ranks last agreed on it."""
        self._follow()
        return not self._has_agreed_layout

    def health(self) -> Tensor | None:
        """A number that is finite if the buffers are."""
        self._follow()
        checked = self._live_checked.values()
        flat = [buffer if buffer.dim() == 1 else buffer.flatten() for buffer in checked]
        return torch.cat(flat).detach().mul_(0).sum() if flat else None

    def not_finite(self) -> list[str]:
        return [name for name, buffer in self._live_checked.items() if not buffer.isfinite().all()]

    def start_broadcast(self) -> None:
        """Send rank 0's unsynchronised buffers to all, so that any survivor can save them.

        Call it after `health`, which notices a new layout.
        """
        if self._shared:
            if self._comm.rank == 0 and self._has_agreed_layout:
                _copy(self._parts, _tensors(self._shared))
            work = dist.broadcast(self._message, 0, self._comm.gradient_group, async_op=True)
            self._comm.add_pending(work, "the broadcast of rank 0's buffers")

    def finish_broadcast(self) -> None:
        """Once it has arrived, and only if no rank's layout has changed."""
        if self._shared:
            targets = _tensors(self._shared)
            if len(self._writable) < len(self._live):
                targets = [_made_writable(slot) for slot in self._shared]
            _copy(targets, self._parts)

    @torch.no_grad()
    def agree(self) -> None:
        """On all ranks: take rank 0's value of each buffer that has one shape everywhere."""
        self._find()
        comm, own, layout = self._comm, self.tensors(), self._layout()
        sums = checksums(own, comm.device) if comm.world_size > 1 else {}
        layouts, all_sums = zip(*comm.all_gather_object((layout, sums), _NAME), strict=True)
        names = list(dict.fromkeys(name for one in layouts for name in one))
        common = {n: layout[n] for n in names if len({one.get(n) for one in layouts}) == 1}
        if stale := [name for name in common if len({one.get(name) for one in all_sums}) > 1]:
            first = {name: own[name].cpu().clone() for name in stale if comm.rank == 0}
            for name, value in comm.broadcast_object(first, _NAME).items():
                _made_writable(self._slots[name]).copy_(value)
        self.local = [name for name in names if name not in common]
        self.irregular |= {n for n, built in self._built.items() if common.get(n) != built}
        self._agreed, self._has_agreed_layout = layout, True
        self._plan_broadcast(common)

    def tensors(self) -> dict[str, Tensor]:
        self._follow()
        return dict(zip(self._slots, self._live, strict=True))

    def _follow(self) -> None:
        """Cheap unless a buffer was added, replaced or resized."""
        every = [*itertools.chain.from_iterable(map(dict.values, self._holders))]
        is_same = len(every) == len(self._every) and all(map(operator.is_, every, self._every))
        if not is_same or list(map(_shape, self._live)) != self._shapes:
            self._find(self._modules)
            self._has_agreed_layout = self._layout() == self._agreed

    def _find(self, modules: list[tuple[str, nn.Module]] | None = None) -> None:
        self._modules = modules or list(self._model.named_modules())
        self._holders = [m._buffers for _, m in self._modules if type(m._buffers) is dict]
        self._every = [buffer for holder in self._holders for buffer in holder.values()]
        self._slots = {
            f"{prefix}.{name}".lstrip("."): (module, name)
            for prefix, module in self._modules
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
        }
        self._live = _tensors(self._slots.values())
        self._writable = list(filter(_is_writable, self._live))
        self._shapes = list(map(_shape, self._live))
        live = zip(self._slots, self._live, strict=True)
        self._live_checked = {
            n: buffer for n, buffer in live if buffer.shape == self._checked.get(n)
        }
        self._is_snapshot_current, self._has_agreed_layout = False, True

    def _layout(self) -> Layout:
        return {name: (b.shape, b.dtype) for name, b in zip(self._slots, self._live, strict=True)}

    def _plan_broadcast(self, common: Layout) -> None:
        def is_shared(name: str) -> bool:
            module, key = self._slots[name]
            is_synchronised = module in self._synchronised and key in _STATISTICS
            return self._comm.world_size > 1 and not is_synchronised and 0 not in common[name][0]

        # Widest first, so that each stays aligned when their bytes are concatenated.
        names = sorted(filter(is_shared, common), key=lambda name: -common[name][1].itemsize)
        self._shared = [self._slots[name] for name in names]
        layout = [common[name] for name in names]
        sizes = [shape.numel() * dtype.itemsize for shape, dtype in layout]
        self._message = torch.empty(sum(sizes), dtype=torch.uint8, device=self._comm.device)
        parts = zip(self._message.split(sizes), layout, strict=True) if sizes else ()
        self._parts = [part.view(dtype).view(shape) for part, (shape, dtype) in parts]


def shape_buffers(model: nn.Module, stored: Mapping[str, Any], device: torch.device) -> None:
    """Give the model the buffers that it had grown or resized by the time `stored` was saved."""
    modules = dict(model.named_modules(remove_duplicate=False))
    known = model.state_dict().keys()
    for name, value in stored.items():
        prefix, _, key = name.rpartition(".")
        if not isinstance(value, Tensor) or (module := modules.get(prefix)) is None:
            continue
        buffer = dict(module._buffers.items()).get(key)
        if buffer is not None:
            if buffer.shape != value.shape or not _is_writable(buffer):
                module._buffers[key] = torch.empty_like(value, device=buffer.device)
        elif key in module._buffers or not (hasattr(module, key) or name in known):
            module._buffers[key] = torch.empty_like(value, device=device)


def _is_writable(buffer: Tensor) -> bool:
    """Not if it was made by `expand`, or in inference mode."""
    repeats = (
        size > 1 and not step for size, step in zip(buffer.shape, buffer.stride(), strict=True)
    )
    return not (buffer.is_inference() or any(repeats))


def _made_writable(slot: Slot) -> Tensor:
    module, key = slot
    if not _is_writable(buffer := _tensors([slot])[0]):
        module._buffers[key] = buffer = buffer.clone(memory_format=torch.contiguous_format)
    return buffer


def _same_attributes(before: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    return before.keys() == now.keys() and all(before[name] is now[name] for name in now)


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


def _tensors(slots: Collection[Slot]) -> list[Any]:
    return [module._buffers[name] for module, name in slots]
