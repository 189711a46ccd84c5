"""The DeepLab recipe, with a stopwatch around the guards of state, data and training health.

Their cost is far below the noise of a step's time, so it cannot be found by comparing two runs.
"""

import time
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

from torch import nn

from robusttrain.recipes.deeplab import DeepLab
from robusttrain.rundir.files import append_line

GUARDS = {
    "state": [
        "engine.state:TrainingState.has_changed",
        "engine.state:TrainingState.prepare_update",
        "engine.state:TrainingState.run_hook",
        "engine.state:TrainingState._require_equal_replicas",
        "engine.user_state:UserState.ignore_reading",
        "distributed.buffers:Buffers._follow",
    ],
    "data": [
        "engine.train_data:TrainData.update_workers",
        "data.reading:Reader._prepare",
        "data.reading:Reader._inspection",
        "data.reading:Reader._generators_of",
        "data.generators:OwnGenerators.seed",
        "data.generators:OwnGenerators.find_new",
        "data.mutation:Inspection.culprits",
    ],
    "health": [
        "engine.step:largest_variance",
        "engine.spike_guard:SpikeGuard.review",
        "engine.spike_guard:SpikeGuard.record",
        "engine.health:Health.record_step",
        "rundir.rescue:FolderGuard.check",
    ],
}


def _stopwatch() -> tuple[Callable[..., Any], Callable[[], dict[str, float]]]:
    """In a closure, since the trainer would save a global that changes, and that takes time."""
    seconds, running = dict.fromkeys(GUARDS, 0.0), []

    def timed(kind: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            running.append(time.perf_counter())
            try:
                return function(*arguments, **keywords)
            finally:
                elapsed = time.perf_counter() - running.pop()
                seconds[kind] += 0 if running else elapsed  # one guard may call another

        return call

    return timed, lambda: {"time": time.perf_counter(), **seconds}


_timed, _read = _stopwatch()


class TimedDeepLab(DeepLab):
    def build_model(self) -> nn.Module:
        for kind, names in GUARDS.items():
            for name in names:
                home, _, attribute = name.replace(":", ".").rpartition(".")
                owner = resolve_name(f"robusttrain.{home}")
                setattr(owner, attribute, _timed(kind, getattr(owner, attribute)))
        return super().build_model()

    def count_items(self, batch: Any) -> dict[str, int]:
        if self.rank == 0:
            append_line(self.run_dir / "guards.jsonl", _read())
        return super().count_items(batch)
