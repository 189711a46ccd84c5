"""Where a run stands: the part that is checkpointed, and the part that a Trainer shows."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from robusttrain.process.rank_info import RankInfo
from robusttrain.report.writers import QueuedWriter
from robusttrain.rundir.events import EventLog


@dataclass
class Progress:
    """The same on every rank, so that any of them can save it."""

    step: int = 0
    epoch: int = 0
    batch: int = 0  # steps taken in this epoch
    epoch_has_begun: bool = False
    owed: list[str] = field(default_factory=list)  # what the last step has yet to be followed by
    row: dict[str, Any] = field(default_factory=dict)  # the latest row of metrics.jsonl
    evaluated_step: int = -1
    metrics: dict[str, float] = field(default_factory=dict)
    best: float | None = None
    evaluations_since_best: int = 0
    recent_skips: list[int] = field(default_factory=list)
    updates: int = 0
    bad_samples: int = 0  # in this epoch
    stopped_early: bool = False
    finished: bool = False


@dataclass
class Runtime:
    rank_info: RankInfo = field(default_factory=RankInfo)
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    progress: Progress = field(default_factory=Progress)
    total_steps: int | None = None
    resuming: bool = False
    model: nn.Module | None = None
    events: EventLog | None = None
    tensorboard: QueuedWriter | None = None
    is_repeating_start: bool = False  # a restart builds everything again, and need not say so
    eval_input: tuple[Any, int] = (None, 1)  # the batch being scored, on the host, and its size

    def __getstate__(self) -> dict[str, Any]:
        """A dataset may hold its trainer, and be sent to a worker."""
        return {**vars(self), "model": None, "tensorboard": None, "eval_input": (None, 1)}
