"""Device memory is host memory, so a CPU tensor can stand for a CUDA tensor without a copy."""

import functools

import torch
from torch import Tensor

from .library import OVERWRITE

CPU = torch.device("cpu")
_FIRST_ADDRESS, _ADDRESSES = 4096, 1 << 47


@functools.cache
def _all_memory(dtype):
    storage = torch._C._construct_storage_from_data_pointer(_FIRST_ADDRESS, CPU, _ADDRESSES)
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device=CPU).set_(storage)


def on_host(tensor):
    """A view of one tensor that spans all memory: much faster than a new storage each time."""
    offset = max(tensor.data_ptr() - _FIRST_ADDRESS, 0) // tensor.itemsize
    return _all_memory(tensor.dtype).as_strided(tensor.shape, tensor.stride(), offset)


def on_host_with_storage(tensor):
    """For the operations that look at the whole storage."""
    storage = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), CPU, storage.nbytes()
    )
    view = torch.empty(0, dtype=tensor.dtype, device=CPU)
    return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def extent(tensor):
    """The number of bytes from its first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize


class HostCall:
    """`down` moves one call's arguments to the CPU, and `up` its results to the target device."""

    def __init__(self, view_on_host, target):
        self.view_on_host, self.target = view_on_host, target
        self.originals = {}
        self.made = []  # ranges of new device memory, for `library.finish`

    def down(self, value):
        if isinstance(value, Tensor):
            view = self.view_on_host(value) if value.is_cuda else value
            self.originals[id(view)] = value, view  # holding the view keeps its id unique
            return view
        if isinstance(value, (list, tuple)) and value and type(value[0]) is not int:
            return [self.down(item) for item in value]
        return CPU if type(value) is torch.device else value

    def up(self, value):
        if isinstance(value, (list, tuple)):
            return type(value)(map(self.up, value))
        if not isinstance(value, Tensor):
            return value
        if id(value) in self.originals:
            return self.originals[id(value)][0]
        if self.target.type != "cuda":
            return value
        # The memory comes from torch's real caching allocator.
        out = torch.empty_strided(
            value.shape, value.stride(), dtype=value.dtype, device=self.target
        )
        self.made += out.data_ptr(), extent(out), OVERWRITE
        on_host(out).copy_(value)
        return out

    def fill(self, out, values):
        if out.shape != values.shape:
            out.resize_(values.shape)
            self.made += out.data_ptr(), extent(out), OVERWRITE
        on_host(out).copy_(values)
        return out
