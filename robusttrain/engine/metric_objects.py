"""torchmetrics' objects in evaluation, each of which has seen only its own rank's batches.

Their own synchronisation needs all ranks, while `summarize` runs on one. It also hangs when a rank
has no batch. So it is switched off, and every rank gets the merged states, until `release`.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import nn

from robusttrain.data.objects import reachable
from robusttrain.distributed.communicator import Communicator
from robusttrain.engine.base_trainer import BaseTrainer
from robusttrain.engine.totals import on_host

_NAME = "the exchange of the metrics' states"

State = tuple[int, dict[str, Any]]  # the number of updates, and a tensor or a list for each name


class MetricObjects:
    def __init__(self, trainer: BaseTrainer, comm: Communicator) -> None:
        self._trainer, self._comm = trainer, comm
        self._metrics: dict[str, Any] = {}
        self._switched_off: list[tuple[Any, Any]] = []
        self._own: dict[str, State] = {}  # this rank's, from before the merge
        self._merged: dict[str, State] = {}
        self._is_merged = False
        self._at_start: dict[str, State] = {}
        self._aside: dict[str, State] | None = None  # of earlier sets
        self._has_told = False

    @contextlib.contextmanager
    def scoring(self) -> Iterator[None]:
        """A pass that fails is undone, since its samples will be scored again."""
        self._find()
        before = {path: _copied(_state(metric)) for path, metric in self._metrics.items()}
        try:
            yield
        except Exception:
            with contextlib.suppress(RuntimeError):  # the device may have failed
                self._find()
                for path, metric in self._metrics.items():
                    _load(metric, before[path]) if path in before else metric.reset()
            raise

    def begin(self) -> None:
        self._at_start = {path: _copied(_state(metric)) for path, metric in self._metrics.items()}
        self._aside = None

    def set_aside(self) -> None:
        """On all ranks, between two sets. The next must not see what the last has left behind."""
        self.release()
        self._find()
        self._aside = {}
        for path, metric in self._metrics.items():
            start = self._at_start.get(path)
            if metric._update_count > (start[0] if start else 0):
                self._aside[path] = _copied(_state(metric))
                _load(metric, _copied(start)) if start else metric.reset()

    def _take_back(self, aside: dict[str, State]) -> None:
        """An object that this set has not updated is another set's own, and `on_eval_end`'s."""
        counts = {path: metric._update_count for path, metric in self._metrics.items()}
        starts = {path: state[0] for path, state in self._at_start.items()}
        updated = [path for path, count in counts.items() if count > starts.get(path, 0)]
        ranks = self._comm.all_gather_object((updated, list(aside)), _NAME)
        by_this_set = {path for paths, _ in ranks for path in paths}
        for path in (aside.keys() & counts.keys()) - by_this_set:
            _load(self._metrics[path], aside[path])
        shared = [path for _, paths in ranks for path in paths if path in by_this_set]
        if shared and not self._has_told:
            self._has_told = True
            self._trainer.notify(
                f"Several sets update one {type(self._metrics.get(shared[0])).__name__}, and "
                "summarize does not reset it. There it holds each set alone, but on_eval_end sees "
                "only the last set. Reset it in summarize, or keep one for each self.eval_set."
            )

    def merge(self) -> None:
        if self._aside is not None:
            self._take_back(self._aside)
        if self._comm.world_size == 1:
            return
        self._find()  # eval_batch may have made some
        self._own = {path: _state(metric) for path, metric in self._metrics.items()}
        ranks = self._comm.all_gather_object(on_host(self._own), _NAME)
        for path, metric in self._metrics.items():
            parts = [states[path] for states in ranks if path in states and states[path][0]]
            if parts:
                _load(metric, _on_device(_merged(parts, metric._reductions), metric))
        self._merged = {path: _state(metric) for path, metric in self._metrics.items()}
        self._is_merged = any(ranks)

    def follow_first_rank(self) -> None:
        """After `summarize`, which may have reset or updated them there."""
        if self._is_merged:
            own = {path: _state(self._metrics[path]) for path in self._changed()}
            for path, state in self._comm.broadcast_object(on_host(own), _NAME).items():
                if self._comm.rank and path in self._metrics:
                    _load(self._metrics[path], _on_device(state, self._metrics[path]))

    def release(self) -> None:
        """Afterwards, the ranks' states add up to rank 0's present one again."""
        if self._is_merged:
            changed = self._comm.broadcast_object(self._changed(), _NAME)
            for path, metric in self._metrics.items():
                if path not in changed:
                    _load(metric, self._own[path])
                elif self._comm.rank:
                    metric.reset()
        for metric, is_distributed in reversed(self._switched_off):
            metric.distributed_available_fn, metric._computed = is_distributed, None
        self._switched_off, self._own, self._merged, self._is_merged = [], {}, {}, False

    def _changed(self) -> list[str]:
        def has_changed(now: State, merged: State) -> bool:
            return now[0] != merged[0] or any(now[1][k] is not v for k, v in merged[1].items())

        pairs = self._merged.items()
        return [path for path, merged in pairs if has_changed(_state(self._metrics[path]), merged)]

    def _find(self) -> None:
        if not (kind := getattr(sys.modules.get("torchmetrics"), "Metric", None)):
            return
        classes = type(self._trainer).__mro__
        modules = [sys.modules[one.__module__] for one in classes if one.__module__ in sys.modules]
        shared = {
            name: value
            for namespace in (*modules, *classes)
            for name, value in vars(namespace).items()
            if issubclass(type(value), nn.Module)
        }
        found = reachable((self._trainer, shared), "")
        self._metrics = {path: value for path, value in found if isinstance(value, kind)}
        for metric in self._metrics.values() if self._comm.world_size > 1 else ():
            self._switched_off.append((metric, metric.distributed_available_fn))
            metric.distributed_available_fn, metric._computed = _is_distributed, None


def _is_distributed() -> bool:
    return False


def _state(metric: Any) -> State:
    return metric._update_count, {name: getattr(metric, name) for name in metric._reductions}


def _load(metric: Any, state: State) -> None:
    metric._update_count, metric._computed = state[0], None
    for name, value in state[1].items():
        setattr(metric, name, value)


def _copied(state: State) -> State:
    count, values = state
    return count, {k: v.clone() if torch.is_tensor(v) else list(v) for k, v in values.items()}


def _on_device(state: State, metric: Any) -> State:
    def moved(value: Any) -> Any:
        device = "cpu" if isinstance(value, list) and metric.compute_on_cpu else metric.device
        return apply_to_collection(value, torch.Tensor, torch.Tensor.to, device)

    return state[0], {name: moved(value) for name, value in state[1].items()}


def _merged(parts: list[State], reductions: dict[str, Any]) -> State:
    """As torchmetrics merges them, but lists keep the dataset's order."""
    merged: dict[str, Any] = {}
    for name, reduce in reductions.items():
        values = [states[name] for _, states in parts]
        if isinstance(values[0], list):
            merged[name] = [item for items in values for item in items]
        elif len(values) == 1:
            merged[name] = values[0]
        elif getattr(reduce, "__name__", "") == "dim_zero_cat":
            merged[name] = reduce(values)
        else:
            stacked = torch.stack(torch.broadcast_tensors(*values))
            merged[name] = reduce(stacked) if reduce else stacked
    return sum(count for count, _ in parts), merged
