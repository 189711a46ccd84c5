"""Move datasets and batches between processes without /dev/shm.

Large tensors are sent in an anonymous memory file (memfd). A container's small /dev/shm does not
limit it, and the kernel frees it when the last process that has it open ends.
"""

import io
import marshal
import math
import mmap
import operator
import os
import pickle
import sys
import types
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any

import cloudpickle
import numpy as np
import torch

from robusttrain.data.seeding import global_generators

_HAS_MEMORY_FILES = hasattr(os, "memfd_create")
_LARGE = 2**15
_ALIGNMENT = 64
_CHUNK = 2**18


class Payload:
    """A pickled value. It can be sent any number of times."""

    def __init__(
        self,
        value: Any,
        receiver_knows_main: bool,
        is_dataset: bool = False,
        earlier: "Payload | None" = None,
    ) -> None:
        """A dataset's memory-mapped files are opened again by the receiver, and not copied.

        If the large arrays are those of `earlier`, the two share one memory file.
        """
        stream = io.BytesIO()
        packer = _Packer(stream, receiver_knows_main, is_dataset, earlier and earlier.file)
        try:
            packer.dump(value)
        except BaseException:
            if packer.file:
                packer.file.close()
            raise
        self.file: Any = packer.file
        self.classes = packer.classes
        has_new_arrays = self.file is not None
        if packer.size and not has_new_arrays:
            self.file = os.fdopen(os.dup(packer.earlier.fileno()), "rb")
        self.data = stream.getvalue() + (b"\1" if self.file else b"\0")
        self.has_changed = has_new_arrays or not earlier or self.data != earlier.data

    def send(self, channel: Connection) -> None:
        channel.send_bytes(self.data)
        if self.file:
            send_handle(channel, self.file.fileno(), 0)

    def close(self) -> None:
        if self.file:
            self.file.close()


def receive(channel: Connection, mapped: bool = False, pinned: bool = False) -> Any:
    """With `mapped`, large arrays stay shared between receivers until one writes to them."""
    data = channel.recv_bytes()
    if not data[-1]:
        return _Unpacker(data, None, False, pinned).load()
    descriptor = recv_handle(channel)
    try:
        return _Unpacker(data, descriptor, mapped, pinned).load()
    finally:
        os.close(descriptor)


class _Packer(cloudpickle.Pickler):
    def __init__(
        self, stream: io.BytesIO, receiver_knows_main: bool, is_dataset: bool, earlier: Any
    ) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self.receiver_knows_main = receiver_knows_main
        self.is_dataset = is_dataset
        self.classes: set[type] = set()
        self.earlier = earlier
        self.file: Any = None  # stays None while the arrays equal those in the earlier file
        self.size = 0
        self.global_generators = global_generators() if is_dataset else ()
        self.packed: dict[int, tuple[Any, Any]] = {}

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind is torch.Tensor or (kind is np.ndarray and self._mapped_file(value) is None):
            if id(value) not in self.packed:
                self.packed[id(value)] = value, self._pack(value)
            return self.packed[id(value)][1]
        if isinstance(value, type):
            self.classes.add(value)
            if self.receiver_knows_main and _is_in_main(value):
                return value.__qualname__  # a copy of the class would fail isinstance
        return None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):  # cloudpickle would drop its file's name
            return marshal.loads, (marshal.dumps(value),)
        for number, generator in enumerate(self.global_generators):
            if value is generator:  # as in `self.draw = np.random.rand`: a copy is never seeded
                return _global_generator, (number,)
        if isinstance(value, np.ndarray) and (whole := self._mapped_file(value)) is not None:
            mode = "r" if whole.mode == "r" else "r+"
            file = whole.filename, np.uint8, mode, whole.offset, whole.nbytes
            start = value.ctypes.data - whole.ctypes.data
            return _map_again, (file, value.shape, value.dtype, start, value.strides)
        return super().reducer_override(value)

    def _mapped_file(self, array: Any) -> Any:
        """The `np.memmap` that `array` is a view of, if its file holds the same data."""
        if not self.is_dataset or not array.size:
            return None
        while isinstance(array.base, np.ndarray):
            array = array.base
        is_mapped = isinstance(array, np.memmap) and array.mode != "c"
        return array if is_mapped and os.path.isfile(array.filename or "") else None

    def _pack(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            if value.dtype.kind not in "biuf" or value.nbytes < _LARGE:
                return None
            raw = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
            return len(self.packed), value.dtype.str, value.shape, None, self._store(raw)
        if not value.is_cpu:
            raise pickle.PicklingError("it holds a tensor on the GPU")
        if value.layout != torch.strided or value.is_quantized or value.is_nested:
            return None
        axes = sorted(range(value.dim()), key=lambda axis: -value.stride(axis))
        dense = value.detach().permute(axes).contiguous()
        raw = dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy()
        return len(self.packed), value.dtype, tuple(dense.shape), axes, self._store(raw)

    def _store(self, raw: np.ndarray) -> bytes | int:
        """The bytes themselves, or their offset in the memory file."""
        if raw.nbytes < _LARGE or not _HAS_MEMORY_FILES:
            return raw.tobytes()
        offset = -(-self.size // _ALIGNMENT) * _ALIGNMENT
        self.size = offset + raw.nbytes
        if self.file is None:
            if self.earlier and _holds(self.earlier.fileno(), offset, raw):
                return offset
            self.file = os.fdopen(os.memfd_create("robusttrain-data"), "w+b")
            for start in range(0, offset, _CHUNK):
                self.file.write(os.pread(self.earlier.fileno(), min(_CHUNK, offset - start), start))
        self.file.seek(offset)
        self.file.write(raw.data)
        self.file.flush()
        return offset


def _holds(descriptor: int, offset: int, raw: np.ndarray) -> bool:
    chunks = ((start, raw[start : start + _CHUNK]) for start in range(0, raw.nbytes, _CHUNK))
    return all(os.pread(descriptor, len(c), offset + start) == c.tobytes() for start, c in chunks)


def _is_in_main(kind: type) -> bool:
    """`__module__` is not enough: a rank's copy of a notebook's class also says `__main__`."""
    if kind.__module__ != "__main__":
        return False
    try:
        return operator.attrgetter(kind.__qualname__)(sys.modules["__main__"]) is kind
    except AttributeError:
        return False


def _global_generator(number: int) -> Any:
    return global_generators()[number]


def _map_again(file: Any, shape: Any, dtype: Any, start: int, strides: Any) -> np.ndarray:
    return np.ndarray(shape, dtype, np.memmap(*file), start, strides)


class _Unpacker(pickle.Unpickler):
    def __init__(self, data: bytes, descriptor: int | None, mapped: bool, pinned: bool) -> None:
        super().__init__(io.BytesIO(data))
        self.descriptor = descriptor
        self.pinned = pinned
        self.memory = None
        if mapped and descriptor is not None:
            self.memory = mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)
        self.unpacked: dict[int, Any] = {}

    def persistent_load(self, reference: Any) -> Any:
        if isinstance(reference, str):
            return operator.attrgetter(reference)(sys.modules["__main__"])
        number, dtype, shape, axes, content = reference
        if number not in self.unpacked:
            is_tensor = axes is not None
            size = math.prod(shape) * (dtype if is_tensor else np.dtype(dtype)).itemsize
            raw = self._bytes(content, size, self.pinned and is_tensor)
            if is_tensor:
                value = raw.view(dtype).view(shape).permute(np.argsort(axes).tolist())
            else:
                value = raw.numpy().view(dtype).reshape(shape)
            self.unpacked[number] = value
        return self.unpacked[number]

    def _bytes(self, content: bytes | int, size: int, pinned: bool) -> torch.Tensor:
        if isinstance(content, int) and self.memory:
            return torch.frombuffer(self.memory, dtype=torch.uint8, count=size, offset=content)
        raw = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        target = raw.numpy().data
        if isinstance(content, bytes):
            if size:
                target[:] = content
            return raw
        assert self.descriptor is not None
        done = 0
        while done < size:
            done += os.preadv(self.descriptor, [target[done:]], content + done)
        return raw
