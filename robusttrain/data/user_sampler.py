"""Draw an epoch's order from a sampler that was written for one device."""

import itertools
import operator
import types
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import data

from robusttrain.data.generators import OwnGenerators
from robusttrain.data.identity import digest
from robusttrain.data.objects import reachable
from robusttrain.data.references import is_trainer
from robusttrain.data.seeding import Purpose, mix, seed_generators
from robusttrain.data.wrappers import Listeners
from robusttrain.errors import ConfigError, DataError
from robusttrain.watch import heartbeat

_TORCHS_OWN = (
    data.RandomSampler,
    data.SequentialSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
)
_CHUNK = 2**12
_FEWEST_FOR_ENDLESS = 2**20  # samples, from a sampler that has no length


@dataclass(frozen=True)
class SamplerShape:
    """What the first epoch looks like."""

    length: int  # in samples, or for a batch sampler, in batches
    batch_size: int | None = None  # of a batch sampler's largest batch
    is_endless: bool = False
    repeats_itself: bool = False  # it is endless, and each `iter` gives the same order


@dataclass(frozen=True)
class DrawnEpoch:
    keys: Any  # an array of indices, or a list of whatever else the dataset takes
    bounds: np.ndarray | None  # where a batch sampler's batches begin, and where the last ends

    def checksum(self) -> str:
        is_array = isinstance(self.keys, np.ndarray)
        return digest([self.keys if is_array else repr(self.keys), self.bounds])


class UserSampler:
    def __init__(self, sampler: Any, dataset: Any, seed: int) -> None:
        require_usable(sampler, dataset)
        self.sampler, self._dataset, self._seed = sampler, dataset, seed
        self._endless: tuple[int, Iterator[Any]] | None = None  # and the epoch that it gives next

    def known_shape(self) -> SamplerShape | None:
        """For torch's own samplers, which need not be tried out."""
        sampler = self.sampler
        if type(sampler) is data.BatchSampler and type(sampler.sampler) in _TORCHS_OWN:
            return SamplerShape(len(sampler), sampler.batch_size)
        return SamplerShape(len(sampler)) if type(sampler) in _TORCHS_OWN else None

    def try_out(self, batch_size: int) -> SamplerShape:
        """Runs through the first epoch, which may change the sampler."""
        items, size = self._iterate(0), len(self._dataset)
        first = list(itertools.islice(items, 1))
        is_batched = bool(first) and is_batch(self.sampler, first[0], batch_size)
        stated = _stated_length(self.sampler)
        per_item = max(len(first[0]), 1) if is_batched else 1
        limit = 2 * stated + _CHUNK if stated else max(4 * size, _FEWEST_FOR_ENDLESS) // per_item
        length, largest = 0, 1
        for chunk in _chunks(itertools.chain(first, items), limit):
            length += len(chunk)
            largest = max(largest, *map(len, chunk)) if is_batched else largest
        if length < limit:
            return SamplerShape(length, largest if is_batched else None)
        starts = [repr(list(itertools.islice(self._iterate(epoch), 64))) for epoch in (0, 1)]
        length = stated or max(size // largest, 1)
        return SamplerShape(length, largest if is_batched else None, True, starts[0] == starts[1])

    def draw(self, epoch: int, shape: SamplerShape) -> DrawnEpoch:
        items = self._going_on(epoch, shape) if shape.repeats_itself else self._iterate(epoch)
        parts, sizes = [], [0]
        for chunk in _chunks(items, shape.length if shape.is_endless else None):
            if shape.batch_size:
                batches = [one.tolist() if hasattr(one, "tolist") else one for one in chunk]
                sizes += filter(None, map(len, batches))
                chunk = list(itertools.chain.from_iterable(batches))
            parts.append(_packed(chunk))
        bounds = np.cumsum(sizes) if shape.batch_size else None
        if not all(isinstance(part, np.ndarray) for part in parts):
            lists = (part if isinstance(part, list) else part.tolist() for part in parts)
            return DrawnEpoch(list(itertools.chain.from_iterable(lists)), bounds)
        indices = np.concatenate([np.empty(0, np.int32), *parts])
        self._require_in_range(indices)
        return DrawnEpoch(indices, bounds)

    def _iterate(self, epoch: int) -> Iterator[Any]:
        seed = mix(self._seed, Purpose.SAMPLER, epoch)
        seed_generators(seed)
        OwnGenerators(self.sampler, None).seed(seed)
        listeners = Listeners(self.sampler, "set_epoch", self._is_dataset)
        if listeners.datasets:
            listeners.tell(epoch)
        return iter(self.sampler)

    def _going_on(self, epoch: int, shape: SamplerShape) -> Iterator[Any]:
        """One iterator for the whole run, since a new one would give the first epoch again."""
        at, items = self._endless or (0, self._iterate(0))
        for _ in _chunks(items, (epoch - at) * shape.length):
            pass
        self._endless = epoch + 1, items
        return items

    def _require_in_range(self, indices: np.ndarray) -> None:
        size = len(self._dataset)
        for index in (int(indices.min()), int(indices.max())) if len(indices) else ():
            if index < 0 or (index >= size and not self._has_key(index)):
                raise DataError(
                    f"The sampler gave the index {index}, but the training set has {size:,} "
                    f"samples. Build it from the dataset that build_sampler is given, so that it "
                    f"yields 0 to {size - 1}."
                )

    def _is_dataset(self, value: Any) -> bool:
        return value is self._dataset or isinstance(value, data.Dataset)

    def _has_key(self, index: int) -> bool:
        """A dataset may be keyed by ids."""
        try:
            self._dataset[index]
        except LookupError:
            return False
        return True


def is_batch(sampler: Any, item: Any, batch_size: int) -> bool:
    """A tuple may also be one key, such as an index and an image size."""
    if isinstance(item, tuple):
        is_named = any("batch" in kind.__name__.lower() for kind in type(sampler).__mro__)
        return is_named or len(item) == batch_size > 2
    is_array = isinstance(item, np.ndarray | torch.Tensor)
    return isinstance(item, list | range) or (is_array and item.ndim > 0)


def require_usable(sampler: Any, dataset: Any) -> None:
    kind = type(sampler).__name__
    if isinstance(sampler, data.DataLoader):
        raise ConfigError("build_sampler returned a DataLoader. Return its sampler alone.")
    is_iterable = hasattr(type(sampler), "__iter__") and not isinstance(sampler, str | dict)
    if not is_iterable or sampler is dataset:
        raise ConfigError(
            f"build_sampler returned {kind}. Return a torch Sampler or a batch sampler, such as "
            "WeightedRandomSampler(weights, len(dataset)), or None for the usual order."
        )
    is_builtin = isinstance(sampler, Iterator) and type(sampler).__module__ == "builtins"
    if isinstance(sampler, types.GeneratorType) or is_builtin:
        raise ConfigError(
            f"build_sampler returned a {kind}, which is used up after one epoch. Return an object "
            "with an __iter__ method, or a list."
        )
    for _, part in reachable(sampler, "", lambda value: value is dataset or is_trainer(value)):
        if isinstance(part, data.DistributedSampler):
            raise ConfigError(
                f"build_sampler uses a {type(part).__name__}. The trainer shards the sampler "
                "itself, so each rank would train on a part of a part, and the result would depend "
                "on the number of ranks. Write it as for one device: RandomSampler(dataset), or "
                "return None to shuffle as usual."
            )


def _stated_length(sampler: Any) -> int:
    try:
        return len(sampler) if isinstance(sampler, Sized) else 0
    except (TypeError, NotImplementedError):  # a BatchSampler around a sampler that has none
        return 0


def _chunks(items: Iterable[Any], limit: int | None) -> Iterator[list[Any]]:
    limited = itertools.islice(items, limit)
    while chunk := list(itertools.islice(limited, _CHUNK)):
        heartbeat.note_progress()
        yield chunk


def _packed(keys: list[Any]) -> Any:
    try:
        indices = np.fromiter(map(operator.index, keys), np.int64, len(keys))
    except TypeError:
        return keys
    return indices.astype(np.int32) if np.abs(indices).max(initial=0) < 2**31 else indices
