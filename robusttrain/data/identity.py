"""Identify samples and datasets, to name them in messages and to compare them across ranks."""

import contextlib
import dataclasses
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

_COMPARED_SAMPLES = 64


def sample_namer(dataset: Any) -> Callable[[int], str] | None:
    """A function from an index to its file. Uses `describe_sample`, or the dataset's path list."""
    if hasattr(dataset, "describe_sample"):
        return lambda index: str(dataset.describe_sample(index))
    if isinstance(dataset, Subset):
        inner = sample_namer(dataset.dataset)
        return inner and (lambda index: inner(int(dataset.indices[index])))
    for _, column in _columns(dataset):
        if _path_in(column[0]):
            return lambda index, column=column: _path_in(column[index])  # type: ignore[misc]
    return None


def dataset_facts(dataset: Any, split: str) -> dict[str, Any]:
    """What should be equal on all ranks, found without reading a sample."""
    facts: dict[str, Any] = {f"the {split} set's length": len(dataset)}
    last = len(dataset) - 1
    indices = sorted({round(last * i / _COMPARED_SAMPLES) for i in range(_COMPARED_SAMPLES + 1)})
    with contextlib.suppress(Exception):  # an unusual dataset is compared by its length alone
        if namer := sample_namer(dataset):
            facts |= {f"{split} sample {i}": os.path.basename(namer(i)) for i in indices}
        for name, column in _columns(dataset):
            facts |= {f"{split} sample {i}'s {name}": digest(column[i], True) for i in indices}
    return facts


def digest(value: Any, file_names_only: bool = False) -> str:
    """A short fingerprint of the tensors, numbers and strings inside `value`."""
    if isinstance(value, torch.Tensor):
        flat = value.detach().cpu().contiguous().reshape(-1)
        value = flat.view(torch.uint8).numpy() if flat.numel() > 1 else flat.tolist()
    if isinstance(value, np.ndarray) and value.dtype != object:
        return f"checksum {zlib.crc32(np.ascontiguousarray(value).tobytes()):08x}"
    if dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        joined = ", ".join(digest(item, file_names_only) for item in items)
        return joined if len(joined) < 80 else f"checksum {zlib.crc32(joined.encode()):08x}"
    if isinstance(value, str | os.PathLike):  # machines may keep their copies in other folders
        return repr(os.path.basename(value) if file_names_only else os.fspath(value))
    return str(value) if isinstance(value, int | float | np.generic) else ""


def _columns(dataset: Any) -> Iterator[tuple[str, Any]]:
    """The dataset's attributes that hold one entry for each sample."""
    for name, value in getattr(dataset, "__dict__", {}).items():
        is_tensor_dataset = name == "tensors" and isinstance(value, tuple)
        for position, column in enumerate(value if is_tensor_dataset else [value]):
            is_array = isinstance(column, torch.Tensor | np.ndarray) and column.ndim > 0
            is_column = is_array or isinstance(column, list | tuple)
            if is_column and 0 < len(column) == len(dataset) and "cache" not in name:
                yield f"{name}[{position}]" if is_tensor_dataset else name, column


def _path_in(entry: Any) -> str:
    if isinstance(entry, Mapping):
        entry = list(entry.values())
    for item in entry if isinstance(entry, list | tuple) else [entry]:
        if isinstance(item, os.PathLike) or (isinstance(item, str) and os.path.splitext(item)[1]):
            return os.fspath(item)
    return ""
