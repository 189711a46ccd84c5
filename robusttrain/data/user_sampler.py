"""Draw an epoch's order from a sampler that was written for one device."""

import contextlib
import itertools
import operator
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils import data

from robusttrain.data.generators import OwnGenerators
from robusttrain.data.identity import digest
from robusttrain.data.objects import attributes, reachable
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
_FEWEST_FOR_ENDLESS = 2**17  # samples, from a sampler that has no length
_LONGEST_EPOCH = 10**8  # samples; a longer `len`, such as 2**31, stands for "endless"


@dataclass(frozen=True)
class SamplerShape:
    """What the first epoch looks like."""

    length: int  # in samples, or for a batch sampler, in batches
    batch_size: int | None = None  # of a batch sampler's largest batch
    is_endless: bool = False
    keeps_iterator: bool = False  # it is endless, and a new `iter` would not go on from the last


@dataclass(frozen=True)
class DrawnEpoch:
    keys: Any  # an array of indices, or a list of whatever else the dataset takes
    bounds: np.ndarray | None  # where a batch sampler's batches begin, and where the last ends

    def checksum(self) -> str:
        is_array = isinstance(self.keys, np.ndarray)
        return digest([self.keys if is_array else repr(self.keys), self.bounds])


@dataclass(frozen=True)
class SamplerExcerpt:
    """For `verify`: each epoch is drawn as in a real run, and only its first steps are taken."""

    sampler: Any
    steps: int


class UserSampler:
    def __init__(self, sampler: Any, dataset: Any, seed: int) -> None:
        self._most_steps: int | None = None
        if isinstance(sampler, SamplerExcerpt):
            sampler, self._most_steps = sampler.sampler, sampler.steps
        require_usable(sampler, dataset)
        self.sampler, self._dataset, self._seed = sampler, dataset, seed
        self._holds_iterator = any(map(_is_unsavable_iterator, _parts(sampler, dataset)))
        self._items: Iterator[Any] | None = None
        self._next_epoch = 0
        self._buckets: list[tuple[Any, Any, list[Any]]] = []  # each with its holder and its key

    def known_shape(self) -> SamplerShape | None:
        """For torch's own samplers, which need not be tried out."""
        sampler = self.sampler
        size = sampler.batch_size if type(sampler) is data.BatchSampler else None
        is_known = type(sampler.sampler if size else sampler) in _TORCHS_OWN
        length = is_known and self._stated_length(size or 1)
        return SamplerShape(length, size) if length else None

    def try_out(self, batch_size: int) -> SamplerShape:
        """Runs through the first epoch, which may change the sampler."""
        items, size = self._iterate(0), len(self._dataset)
        first = list(itertools.islice(items, 1))
        is_batched = bool(first) and _is_batch(self.sampler, first[0], batch_size)
        per_item = max(len(first[0]), 1) if is_batched else 1
        stated = self._stated_length(per_item)
        samples = 2 * size if stated else max(4 * size, _FEWEST_FOR_ENDLESS)
        limit = max(2 * stated, samples // per_item) + _CHUNK
        length, largest = 0, 1
        rest = itertools.chain(first, items)
        for chunk in _chunks(map(len, rest) if is_batched else rest, limit):
            length += len(chunk)
            largest = max(largest, *chunk) if is_batched else largest
        if length < limit:
            return SamplerShape(length, largest if is_batched else None)
        # A batch sampler that is left in the middle has half-filled batches, in no fit state.
        keeps = is_batched or self._holds_iterator or self._start_of(0) == self._start_of(1)
        length = stated or max(size // largest, 1)
        return SamplerShape(length, largest if is_batched else None, True, keeps)

    def fitted(self, shape: SamplerShape, batch_size: int) -> SamplerShape:
        """An endless epoch is whole batches, since leaving out a rest would shift the groups."""
        per_step = 1 if shape.batch_size else batch_size
        length = max(shape.length // per_step, 1) * per_step if shape.is_endless else shape.length
        return replace(shape, length=min(length, (self._most_steps or length) * per_step))

    def catch_up(self, epoch: int, shape: SamplerShape) -> DrawnEpoch | None:
        """No checkpoint holds an iterator, so the epochs before `epoch` are drawn again."""
        last = None
        while (shape.keeps_iterator or self._holds_iterator) and self._next_epoch < epoch:
            last = self.draw(self._next_epoch, shape)
        self._buckets = list(_nested_lists(self.sampler, self._dataset)) if last else []
        return last

    def draw(self, epoch: int, shape: SamplerShape) -> DrawnEpoch:
        # A resume has put equal copies in their place, but the iterator holds these very lists.
        for holder, key, bucket in self._buckets:
            with contextlib.suppress(LookupError, ValueError, RuntimeError):
                holder[key] = bucket if holder[key] == bucket else holder[key]
        self._buckets = []
        self._items = items = self._iterate(epoch, self._items if shape.keeps_iterator else None)
        self._next_epoch = epoch + 1
        if shape.batch_size:  # copied at once: the sampler may fill the same list again
            items = (one.tolist() if hasattr(one, "tolist") else list(one) for one in items)
        parts, sizes = [], [0]
        for chunk in _chunks(items, shape.length if shape.is_endless or self._most_steps else None):
            if shape.batch_size:
                sizes += filter(None, map(len, chunk))
                chunk = list(itertools.chain.from_iterable(chunk))
            parts.append(_packed(chunk))
        for _ in () if shape.is_endless else _chunks(items, None):  # what an excerpt leaves
            pass
        bounds = np.cumsum(sizes) if shape.batch_size else None
        if not all(isinstance(part, np.ndarray) for part in parts):
            lists = (part if isinstance(part, list) else part.tolist() for part in parts)
            return DrawnEpoch(list(itertools.chain.from_iterable(lists)), bounds)
        indices = np.concatenate([np.empty(0, np.int32), *parts])
        self._require_in_range(indices)
        return DrawnEpoch(indices, bounds)

    def _iterate(self, epoch: int, begun: Iterator[Any] | None = None) -> Iterator[Any]:
        seed = mix(self._seed, Purpose.SAMPLER, epoch)
        seed_generators(seed)
        OwnGenerators(self.sampler, None).seed(seed)
        listeners = Listeners(self.sampler, "set_epoch", self._is_dataset)
        if listeners.datasets:
            listeners.tell(epoch)
        return iter(self.sampler) if begun is None else begun

    def _start_of(self, epoch: int) -> str:
        return repr(list(itertools.islice(self._iterate(epoch), 64)))

    def _stated_length(self, per_item: int) -> int:
        try:
            length = len(self.sampler)
        except (TypeError, NotImplementedError, OverflowError):
            return 0
        return length * (length * per_item <= max(_LONGEST_EPOCH, 4 * len(self._dataset)))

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


def _is_batch(sampler: Any, item: Any, batch_size: int) -> bool:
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
    for part in _parts(sampler, dataset):
        if isinstance(part, data.DistributedSampler):
            raise ConfigError(
                f"build_sampler uses a {type(part).__name__}. The trainer shards the sampler "
                "itself, so each rank would train on a part of a part, and the result would depend "
                "on the number of ranks. Write it as for one device: RandomSampler(dataset), or "
                "return None to shuffle as usual."
            )


def _parts(sampler: Any, dataset: Any) -> Iterator[Any]:
    def is_skipped(value: Any) -> bool:
        return value is dataset or isinstance(value, data.Dataset) or is_trainer(value)

    return (part for _, part in reachable(sampler, "", is_skipped))


def _nested_lists(sampler: Any, dataset: Any) -> Iterator[tuple[Any, Any, list[Any]]]:
    for part in _parts(sampler, dataset):
        holder: Any = part if isinstance(part, list | dict) else attributes(part)
        pairs = enumerate(holder) if isinstance(holder, list) else holder.items()
        first = itertools.islice(pairs, _CHUNK)
        yield from ((holder, key, value) for key, value in first if type(value) is list)


def _is_unsavable_iterator(value: Any) -> bool:
    """Such as a generator, or a long list of one `itertools.cycle` for each class."""
    if type(value) in (list, tuple) or isinstance(value, dict):
        value = next(iter(value.values() if isinstance(value, dict) else value), None)
    return isinstance(value, Iterator) and not hasattr(value, "__dict__")


def _chunks(items: Iterable[Any], limit: int | None) -> Iterator[list[Any]]:
    limited = itertools.islice(items, limit)
    while chunk := list(itertools.islice(limited, _CHUNK)):
        heartbeat.note_progress()
        yield chunk


def _packed(keys: list[Any]) -> Any:
    try:
        indices = np.fromiter(map(operator.index, keys), np.int64, len(keys))
    except TypeError:
        return list(map(_plain, keys))
    return indices.astype(np.int32) if np.abs(indices).max(initial=0) < 2**31 else indices


def _plain(key: Any) -> Any:
    """Iterating over `torch.randperm` gives tensors, each of which would cost a checkpoint much."""
    if type(key) is tuple:
        return tuple(map(_plain, key))
    return key.item() if isinstance(key, torch.Tensor) and not key.dim() else key
