"""Datasets inside other datasets: which one holds a sample, and which ones to tell the epoch."""

import bisect
import contextlib
import dis
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, Subset

from robusttrain.data.objects import attributes, reachable
from robusttrain.data.references import is_trainer, names_in


def part_holding(dataset: Any, index: int) -> Any:
    """The dataset that torch's own `Subset` and `ConcatDataset` pass this index on to."""
    while True:
        method = getattr(type(dataset), "__getitem__", None)
        if method is Subset.__getitem__:
            dataset, index = dataset.dataset, dataset.indices[index]
        elif method is ConcatDataset.__getitem__:
            index = int(index) % len(dataset)
            number = bisect.bisect_right(dataset.cumulative_sizes, index)
            index -= dataset.cumulative_sizes[number - 1] if number else 0
            dataset = dataset.datasets[number]
        else:
            return dataset


def indices_reaching(dataset: Any, part: Any) -> tuple[np.ndarray, np.ndarray]:
    """The indices that torch's own wrappers pass on to `part`, ascending, and what they become."""
    method = getattr(type(dataset), "__getitem__", None)
    if dataset is not part and method is Subset.__getitem__:
        outer, inner = indices_reaching(dataset.dataset, part)
        indices = np.asarray(dataset.indices, int) % len(dataset.dataset)
        kept = np.flatnonzero(np.isin(indices, outer))
        return kept, inner[np.searchsorted(outer, indices[kept])]
    if dataset is not part and method is ConcatDataset.__getitem__:
        outers, inners = zip(
            *(indices_reaching(one, part) for one in dataset.datasets), strict=True
        )
        starts = [0, *dataset.cumulative_sizes]
        return np.hstack(list(map(np.add, outers, starts))), np.hstack(inners)
    own = np.arange(len(part) if dataset is part else 0)
    return own, own


class Listeners:
    """The datasets that have a method such as `set_epoch`, from the outermost inwards."""

    def __init__(
        self, dataset: Any, method: str, is_skipped: Callable[[Any], bool] = lambda value: False
    ) -> None:
        self.method = method
        found = {
            path: value
            for path, value in reachable(dataset, "", lambda v: is_trainer(v) or is_skipped(v))
            if (_is_dataset(value) and hasattr(type(value), method))
            or (value is dataset and hasattr(value, method))
        }
        self.datasets = list(found.values())
        # A wrapper that passes the call on may change the value, or leave some epochs out.
        self._told_by_wrapper = {id(found[path]) for path in found if self._is_passed(path, found)}

    def tell(self, value: float) -> None:
        """Call each one once, unless its wrapper has called it or has set its attributes."""
        if len(self.datasets) == 1:
            getattr(self.datasets[0], self.method)(value)
            return
        with self._calls_noted():
            before = [dict(attributes(dataset)) for dataset in self.datasets]
            for dataset, earlier in zip(self.datasets, before, strict=True):
                if any(earlier.get(name) is not v for name, v in attributes(dataset).items()):
                    self._told_by_wrapper.add(id(dataset))
                if id(dataset) not in self._told_by_wrapper:
                    getattr(dataset, self.method)(value)
                    self._told_by_wrapper.discard(id(dataset))  # that was our own call

    def _is_passed(self, path: str, found: dict[str, Any]) -> bool:
        """Whether its wrapper's own method calls it, or assigns to one of its attributes."""
        outer, _, step = path.rpartition(".")
        if not path or outer not in found:
            return False
        code = getattr(getattr(found[outer], self.method), "__code__", None)
        if not code or (held := step.partition("[")[0]) not in (names := names_in(code)):
            return False
        pairs = itertools.pairwise(dis.get_instructions(code))
        assigns = any(one.argval == held and two.opname == "STORE_ATTR" for one, two in pairs)
        return assigns or (self.method in names and "super" not in names)

    @contextlib.contextmanager
    def _calls_noted(self) -> Iterator[None]:
        def noted(dataset: Any, method: Callable[..., Any], *args: Any, **named: Any) -> Any:
            self._told_by_wrapper.add(id(dataset))
            return method(*args, **named)

        with contextlib.ExitStack() as stack:
            for dataset in self.datasets[1:]:
                own: Any = attributes(dataset)
                if self.method not in own:
                    method = getattr(dataset, self.method)
                    own[self.method] = functools.partial(noted, dataset, method)
                    stack.callback(own.pop, self.method, None)
            yield


def _is_dataset(value: Any) -> bool:
    kind = type(value)
    return issubclass(kind, Dataset) or hasattr(kind, "__getitem__") or hasattr(kind, "__iter__")
