"""Notice that a value has changed: quickly enough for every step, or by its content."""

import contextlib
import io
import itertools
import math
import operator
import pickle
import zlib
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robusttrain.data.objects import SCALARS
from robusttrain.state.values import CONTAINERS, GENERATORS, generator_state, is_plain_object

# The bytes of an array and the items of a value that a probe reads. A deep scan reads more.
_QUICK, _THOROUGH = (2**14, 2**9), (2**21, 2**14)
_CONTENT_BYTES, _CONTENT_ITEMS, _CONTENT_ARRAYS = 2**24, 2**18, 2**12
_values = operator.methodcaller("values")
_version = operator.attrgetter("_version")
_flatten = itertools.chain.from_iterable


class ChangeProbe:
    """Remembers which objects are where, and the tensors' versions. It never reads a device."""

    def __init__(self) -> None:
        self.mappings: list[Any] = []
        self.sequences: list[Any] = []
        self.tensors: list[Tensor] = []
        self.others: list[Any] = []  # small arrays, generators and long containers
        self._items: list[Any] = []
        self._marks: list[Any] = []

    def add(
        self, value: Any, ignored: set[int], generators: bool = True, thorough: bool = False
    ) -> "ChangeProbe":
        most_bytes, most_items = _THOROUGH if thorough else _QUICK
        queue = [value]
        for item in queue:
            if isinstance(item, SCALARS) or id(item) in ignored:
                continue
            item = vars(item) if is_plain_object(item) else item
            if isinstance(item, Tensor):
                self.tensors += [item] * (not item.is_inference())
            elif isinstance(item, np.ndarray):
                self.others += [item] * (item.nbytes <= most_bytes and _is_numeric(item))
            elif isinstance(item, GENERATORS):
                self.others += [item] * (generators and type(item) in GENERATORS)
            elif isinstance(item, CONTAINERS) and len(queue) + len(item) > most_items:
                self.others.append(item)
            elif isinstance(item, dict):
                self.mappings.append(item)
                queue += list(item.values())
            elif isinstance(item, CONTAINERS):
                self.sequences += [item] * (not isinstance(item, tuple | frozenset))
                queue += list(item)
        return self

    @classmethod
    def joined(cls, mappings: Iterable[Any], probes: list["ChangeProbe"]) -> "ChangeProbe":
        whole = cls()
        whole.mappings = [*mappings, *_flatten(probe.mappings for probe in probes)]
        for name in ("sequences", "tensors", "others"):
            getattr(whole, name).extend(_flatten(getattr(probe, name) for probe in probes))
        return whole.remember()

    def remember(self) -> "ChangeProbe":
        self._items, self._marks = self._read()
        return self

    def has_changed(self) -> bool:
        items, marks = self._read()
        return marks != self._marks or not all(map(operator.is_, items, self._items))

    def _read(self) -> tuple[list[Any], list[Any]]:
        items = [*_flatten(map(_values, self.mappings)), *_flatten(self.sequences)]
        marks = [len(items), *map(len, self.sequences), *map(_version, self.tensors)]
        return items, [*marks, *map(_mark, self.others)]


def _mark(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return zlib.crc32(np.ascontiguousarray(value).data) if value.size else 0
    if isinstance(value, torch.Generator):
        return value.get_state().numpy().tobytes()
    if isinstance(value, GENERATORS):
        return pickle.dumps(generator_state(value))
    return len(value), id(value[-1]) if value and isinstance(value, list | deque) else 0


def content_digest(value: Any, ignored: set[int]) -> int:
    """Sees what a probe cannot, such as a write through `.data`. Huge values are sampled."""
    count = len(value) if isinstance(value, CONTAINERS) else 1
    if count > _CONTENT_ITEMS:
        items = list(value.values() if isinstance(value, dict) else value)
        value = hash(tuple(map(id, items))), items[:: count // _CONTENT_ITEMS + 1]
    array_bytes = _CONTENT_BYTES // min(count or 1, _CONTENT_ARRAYS)
    with contextlib.suppress(RuntimeError):  # too deep, or changed by another thread meanwhile
        _ContentPickler(stream := io.BytesIO(), ignored, array_bytes).dump(value)
    return zlib.crc32(stream.getbuffer())


class _ContentPickler(pickle.Pickler):
    """Quick on plain containers. It runs none of the objects' own code."""

    def __init__(self, stream: io.BytesIO, ignored: set[int], array_bytes: int) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self.ignored, self.array_bytes, self.arrays = ignored, array_bytes, 0

    def reducer_override(self, value: Any) -> Any:
        return NotImplemented if value is list else (list, ([self._content(value)],))

    def _content(self, value: Any) -> Any:
        if isinstance(value, Tensor | np.ndarray) and id(value) not in self.ignored:
            self.arrays += 1
            if self.arrays > _CONTENT_ARRAYS:
                return id(value)
            if isinstance(value, Tensor) and is_dense(value):
                return int(checksum(_thinned(value.detach(), self.array_bytes)))
            if isinstance(value, np.ndarray) and _is_numeric(value):
                return _mark(_thinned(value, self.array_bytes))
        if id(value) in self.ignored:
            return id(value)
        if is_plain_object(value):
            return vars(value)
        if isinstance(value, CONTAINERS):
            return list(dict.items(value) if isinstance(value, dict) else value)
        if type(value) in GENERATORS:
            return _mark(value)
        return repr(value) if isinstance(value, SCALARS) else id(value)


def checksum(tensor: Tensor) -> Tensor | int:
    """Of the bits and their order. On a GPU it is a tensor, so that many can be read at once."""
    flat = tensor.resolve_conj().contiguous().view(-1)
    if len(flat) < 2:  # its stride may be anything, which a view as bytes refuses
        flat = torch.cat([flat, flat.new_zeros(1)])
    raw = flat.view(torch.uint8)
    if raw.is_cpu:
        return zlib.crc32(raw.numpy().data)
    words = raw.view(torch.int32) if flat.element_size() % 4 == 0 else raw
    table = words.view(-1, math.gcd(len(words), 1024))  # so that no large tensor is needed
    sums = torch.cat([table.sum(axis, dtype=torch.int32) for axis in (0, 1)])
    return (sums * torch.arange(1, 2 * len(sums), 2, device=sums.device)).sum()


def is_dense(tensor: Tensor) -> bool:
    is_special = tensor.is_quantized or tensor.is_meta or tensor.is_nested
    return tensor.layout == torch.strided and not is_special


def _is_numeric(array: np.ndarray) -> bool:
    """A mapped file keeps its own content."""
    return array.dtype.kind in "biuf" and not isinstance(array, np.memmap)


def _thinned(array: Any, size: int) -> Any:
    for axis in range(array.ndim):
        if array.nbytes > size:
            array = array[(slice(None),) * axis + (slice(None, None, array.nbytes // size + 1),)]
    return array
