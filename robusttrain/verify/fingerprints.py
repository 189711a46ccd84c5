"""Reduce tensors, and whatever holds them, to fingerprints that are small enough to keep."""

import functools
import itertools
import numbers
import os
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from robusttrain.data.objects import children
from robusttrain.verify.records import Fingerprint, Fingerprints

_WIDTH = 16
_PERIOD = 65521  # a prime, so that it matches no tensor's shape
_MOST_LEAVES, _DEEPEST = 256, 5
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def noise(count: int, device: torch.device, start: int = 0) -> Tensor:
    """Normally distributed numbers that are the same in every process. They use no generator."""
    start, table = start % _PERIOD, _table(device)
    if start + count > _PERIOD:
        table = table.repeat(-(-(start + count) // _PERIOD))
    return table[start : start + count]


@functools.cache
def _table(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.from_numpy(np.random.RandomState(0).randn(_PERIOD)).float().to(device)


def fingerprint(
    tensor: Tensor, samples: int = 0, exact: bool = True, label: str = ""
) -> Fingerprint:
    """With `samples`, it has a row for each of them, if the first axis can be split so."""
    with torch.no_grad(), torch.autocast(tensor.device.type, enabled=False):
        tensor = _plain(tensor)
        shape = tuple(tensor.shape)
        if by_sample := bool(samples and shape and shape[0] and shape[0] % samples == 0):
            shape = (shape[0] // samples, *shape[1:])
        rows = samples if by_sample else 1
        flat = tensor.contiguous().reshape(rows, tensor.numel() // rows)
        checksum = int(flat.view(_INTEGERS[flat.element_size()]).sum()) if exact else 0
        if flat.shape[1] > _WIDTH:
            if rest := -flat.shape[1] % _WIDTH:
                flat = torch.nn.functional.pad(flat, (0, rest))
            folded = flat.reshape(rows, -1, _WIDTH)
            flat = (folded * noise(folded.shape[1], flat.device)[:, None]).sum(1)
        values = flat.reshape(rows, flat.shape[-1]).cpu().double().numpy().copy()
    return Fingerprint(values, shape, checksum, by_sample, label)


def _plain(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if tensor.is_nested:
        tensor = torch.cat([part.flatten() for part in tensor.unbind()])
    tensor = tensor.as_subclass(Tensor) if tensor.layout == torch.strided else tensor.to_dense()
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.dequantize() if tensor.is_quantized else tensor


def fingerprints_in(value: Any) -> Fingerprints:
    """One for each tensor, array, image, number and text in a sample."""
    return {path: _of_leaf(leaf) for path, leaf in leaves(value)}


def leaves(value: Any) -> Iterator[tuple[str, Any]]:
    return itertools.islice(_leaves(value, "", _DEEPEST), _MOST_LEAVES)


def _leaves(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    kinds = Tensor, np.ndarray, np.generic, Image.Image, numbers.Number, str, bytes, os.PathLike
    if isinstance(value, kinds):
        yield path, value
    elif isinstance(value, list | tuple) and value and all(type(v) in (int, float) for v in value):
        yield path, np.array(value)
    elif depth and not callable(value):
        if isinstance(value, Mapping):
            inside: Any = ((f"[{key!r}]", item) for key, item in value.items())
        elif isinstance(value, list | tuple):
            inside = ((f"[{position}]", item) for position, item in enumerate(value))
        else:
            inside = children(value)
        for label, child in inside:
            yield from _leaves(child, path + label, depth - 1)


def _of_leaf(leaf: Any) -> Fingerprint:
    if isinstance(leaf, Tensor):
        return fingerprint(leaf)
    array = np.asarray(leaf)
    if array.dtype.kind in "biuf":
        return fingerprint(torch.from_numpy(array.astype(np.float64, order="C")))
    text = "" if array.dtype == object and array.ndim else str(leaf)  # objects print their address
    return Fingerprint(np.zeros(1), (zlib.crc32(text.encode(errors="replace")),))
