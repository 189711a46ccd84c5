"""Notice that a value has changed: quickly enough for every step, or by its content."""

import itertools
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
from robusttrain.state.values import CONTAINERS, GENERATORS, generator_state

_MOST_ITEMS = 512  # of one value; the rest is seen only by `content_digest`
_SMALL_ARRAY = 2**14
_CONTENT_BYTES, _CONTENT_ITEMS, _DEPTH = 2**24, 2**12, 8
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

    def add(self, value: Any, ignored: set[int], with_generators: bool) -> "ChangeProbe":
        queue = [value]
        for item in queue:
            if isinstance(item, Tensor):
                if id(item) not in ignored and not item.is_inference():
                    self.tensors.append(item)
            elif isinstance(item, np.ndarray):
                self.others += [item] * (item.nbytes <= _SMALL_ARRAY and _is_numeric(item))
            elif isinstance(item, GENERATORS):
                self.others += [item] * (with_generators and type(item) in GENERATORS)
            elif isinstance(item, CONTAINERS) and len(queue) + len(item) > _MOST_ITEMS:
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
        return value.tobytes()
    if isinstance(value, torch.Generator):
        return value.get_state().numpy().tobytes()
    if isinstance(value, GENERATORS):
        return pickle.dumps(generator_state(value))
    return len(value), id(value[-1]) if value and isinstance(value, list | deque) else 0


def content_digest(value: Any, ignored: set[int]) -> int:
    """Sees what a probe cannot, such as a write through `.data`. Huge values are sampled."""

    def digest(value: Any, size: int, count: int, depth: int) -> int:
        if isinstance(value, Tensor):
            if id(value) in ignored or not is_dense(value):
                return id(value)
            return int(checksum(_thinned(value.detach(), size)))
        if isinstance(value, np.ndarray) and _is_numeric(value):
            return zlib.crc32(np.ascontiguousarray(_thinned(value, size)).data)
        if isinstance(value, CONTAINERS) and depth:
            items = list(value.values() if isinstance(value, dict) else value)
            some = items[:: len(items) // count + 1]
            shares = size // (len(some) or 1) + 64, max(count // (len(some) or 1), 16), depth - 1
            order = hash(tuple(map(id, items))) if len(some) < len(items) else 0
            return hash((order, *(digest(item, *shares) for item in some)))
        if type(value) in GENERATORS:
            return hash(_mark(value))
        return hash(repr(value)) if isinstance(value, SCALARS) else id(value)

    return digest(value, _CONTENT_BYTES, _CONTENT_ITEMS, _DEPTH)


def checksum(tensor: Tensor) -> Tensor | int:
    """Of the bits and their order. On a GPU it is a tensor, so that many can be read at once."""
    raw = tensor.contiguous().view(-1).clone() if tensor.numel() < 2 else tensor.contiguous()
    raw = raw.resolve_conj().view(-1).view(torch.uint8) if raw.numel() else raw.view(-1).byte()
    if raw.is_cpu:
        return zlib.crc32(raw.numpy().data)
    words = raw.view(torch.int32) if len(raw) % 4 == 0 and raw.storage_offset() % 4 == 0 else raw
    return (words * torch.arange(1, 2 * len(words), 2, device=words.device)).sum()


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
