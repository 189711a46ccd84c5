"""Load samples of any dataset, and collect their shapes, ranges, labels and errors."""

import contextlib
import dataclasses
import hashlib
import itertools
import random
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import IterableDataset

from robusttrain.config.file_names import blame_locale
from robusttrain.data.seeding import mix, seed_generators
from robusttrain.vision.boxes import as_array
from robusttrain.vision.drawing import as_rgb, draw_labels, shrink

_MOST_PARTS = 12
_MOST_CLASSES = 1000
_KEPT_FOR_A_BATCH = 8
_LABEL_KEYS = ("label", "labels", "target", "class", "mask", "y")
_SMALLEST_IMAGE = 8
_SMALLEST_DISTINCTIVE = 8


@dataclass
class Part:
    """One array in a sample, over all samples."""

    dtypes: set[str] = field(default_factory=set)
    shapes: set[tuple[int, ...]] = field(default_factory=set)
    low: float = np.inf
    high: float = -np.inf

    def __str__(self) -> str:
        sizes = [sorted(set(axis)) for axis in zip(*self.shapes, strict=False)]
        shape = ", ".join(f"{s[0]}" if len(s) == 1 else f"{s[0]}..{s[-1]}" for s in sizes)
        values = f", {self.low:.4g} to {self.high:.4g}" if self.low <= self.high else ""
        return f"{' or '.join(sorted(self.dtypes))} [{shape}]{values}"


@dataclass
class Survey:
    tried: int = 0
    errors: dict[str, str] = field(default_factory=dict)
    not_finite: list[str] = field(default_factory=list)
    parts: dict[str, Part] = field(default_factory=dict)
    labels: Counter[int] = field(default_factory=Counter)
    label_unit: str = "samples"
    digests: dict[bytes, str] = field(default_factory=dict)
    first_samples: list[Any] = field(default_factory=list)


def length(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except TypeError:
        return None


def spread(count: int, most: int) -> list[int]:
    """Indices from all over a dataset, the first and the last among them."""
    if count <= most:
        return list(range(count))
    inner = random.Random(0).sample(range(1, count - 1), max(most - 2, 0))
    return [0, *sorted(inner), count - 1][:most]


def seed_sample(seed: int, index: int) -> None:
    seed_generators(mix(seed, index))


def sample_name(dataset: Any, index: int) -> str:
    with contextlib.suppress(Exception):
        return f"sample {index} ({dataset.describe_sample(index)})"
    return f"sample {index}"


def load(dataset: Any, most: int, seed: int) -> Iterator[tuple[int, Any]]:
    """(index, sample), with the exception in place of a sample that cannot be loaded."""
    if isinstance(dataset, IterableDataset):
        seed_sample(seed, 0)
        index = -1
        try:
            for index, sample in enumerate(itertools.islice(iter(dataset), most)):
                yield index, sample
        except Exception as error:
            yield index + 1, error
        return
    for index in spread(len(dataset), most):
        seed_sample(seed, index)
        try:
            yield index, dataset[index]
        except Exception as error:
            blame_locale(error)
            yield index, error


def add_sample(survey: Survey, name: str, sample: Any) -> None:
    survey.tried += 1
    if isinstance(sample, Exception):
        survey.errors[name] = f"{type(sample).__name__}: {sample}"
        return
    if len(survey.first_samples) < _KEPT_FOR_A_BATCH:
        survey.first_samples.append(sample)
    arrays = dict(_arrays(sample, "sample"))
    if not all(np.isfinite(array).all() for array in arrays.values()):
        survey.not_finite.append(name)
    for key, array in arrays.items():
        if key in survey.parts or len(survey.parts) < _MOST_PARTS:
            part = survey.parts.setdefault(key, Part())
            part.dtypes.add(str(array.dtype))
            part.shapes.add(array.shape)
            if (finite := array[np.isfinite(array)]).size:
                part.low = min(part.low, float(finite.min()))
                part.high = max(part.high, float(finite.max()))
    inputs = next(iter(arrays.values()), np.zeros(0))
    if inputs.size >= _SMALLEST_DISTINCTIVE or (inputs.size and inputs.dtype.kind == "f"):
        survey.digests.setdefault(hashlib.sha256(inputs.tobytes()).digest(), name)
    labels = _labels(sample)
    if labels is not None and len(survey.labels) <= _MOST_CLASSES:
        values, counts = np.unique(labels, return_counts=True)
        survey.labels.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
        survey.label_unit = "pixels" if labels.ndim else "samples"


def label_counts(survey: Survey, dataset: Any) -> dict[str, int]:
    if len(survey.labels) > _MOST_CLASSES:
        return {}
    names = _class_names(dataset)
    return {
        names[value] if 0 <= value < len(names) else str(value): count
        for value, count in sorted(survey.labels.items())
    }


def draw_plain(sample: Any, dataset: Any, side: int) -> np.ndarray | None:
    """The sample's first image, with its mask or its class if it seems to have one."""
    for _, array in _arrays(sample, "sample"):
        with contextlib.suppress(ValueError):
            picture = as_rgb(array)
            if min(picture.shape[:2]) >= _SMALLEST_IMAGE:
                break
    else:
        return None
    labels, names = _labels(sample), _class_names(dataset)
    if labels is not None and labels.ndim == 0:
        caption = names[int(labels)] if 0 <= labels < len(names) else str(labels)
        return draw_labels(*shrink(picture, caption, side))
    if labels is not None and labels.shape == picture.shape[:2] and labels.max() < _MOST_CLASSES:
        return draw_labels(*shrink(picture, labels, side), names)
    return picture


def _class_names(dataset: Any) -> list[str]:
    while not hasattr(dataset, "classes") and hasattr(dataset, "dataset"):  # a Subset
        dataset = dataset.dataset
    classes = getattr(dataset, "classes", ())
    return [str(name) for name in classes] if isinstance(classes, list | tuple) else []


def _labels(sample: Any) -> np.ndarray | None:
    """The sample's class index or mask, if it is in one of the usual places."""
    if isinstance(sample, Mapping):
        target = next((sample[key] for key in _LABEL_KEYS if key in sample), None)
    else:
        target = sample[1] if isinstance(sample, tuple | list) and len(sample) > 1 else None
    if not isinstance(target, int | np.integer | np.ndarray | torch.Tensor | Image.Image):
        return None
    array = as_array(target)
    array = array[0] if array.ndim == 3 and len(array) == 1 else array
    is_mask = array.ndim == 2 and min(array.shape) >= _SMALLEST_IMAGE
    return array if array.dtype.kind in "iu" and (array.ndim == 0 or is_mask) else None


def _arrays(value: Any, key: str) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic | Image.Image | int | float):
        with contextlib.suppress(TypeError, RuntimeError):  # sparse, quantised and the like
            if (array := as_array(value)).dtype.kind in "biuf":
                yield key, array
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from _arrays(item, f"{key}[{name!r}]")
    elif dataclasses.is_dataclass(value):
        for member in dataclasses.fields(value):
            yield from _arrays(getattr(value, member.name), f"{key}.{member.name}")
    elif isinstance(value, list | tuple):
        if len(value) > _MOST_PARTS and all(isinstance(item, int | float) for item in value):
            yield key, np.array(value)
        else:
            for position, item in enumerate(value):
                yield from _arrays(item, f"{key}[{position}]")
