"""Where a run stands: the part that is checkpointed, and the part that a Trainer shows."""

from collections.abc import Callable
from dataclasses import dataclass, field, is_dataclass
from typing import Any

import torch
from torch import nn

from robusttrain.engine.spikes import Scale
from robusttrain.engine.trends import LossTrend, ScoreTrend
from robusttrain.process.rank_info import RankInfo, rank_info_from_environment
from robusttrain.report.writers import QueuedWriter
from robusttrain.rundir.events import EventLog


@dataclass
class Progress:
    """The same on every rank, so that any of them can save it. Checkpoints store these names."""

    step: int = 0
    epoch: int = 0
    batch: int = 0  # steps taken in this epoch
    epoch_has_begun: bool = False
    owed: list[str] = field(default_factory=list)  # post-step tasks that are still pending
    row: dict[str, Any] = field(default_factory=dict)  # the latest row of metrics.jsonl
    evaluated_step: int = -1
    metrics: dict[str, float] = field(default_factory=dict)
    best: float | None = None
    evaluations_since_best: int = 0
    recent_skips: list[int] = field(default_factory=list)
    updates: int = 0  # steps that changed the model
    bad_samples: int = 0  # in this epoch
    stopped_early: bool = False
    finished: bool = False
    recent_spikes: list[int] = field(default_factory=list)
    parameter_count: int = 0
    untrained: list[int] = field(default_factory=list)  # parameters with no gradient so far
    usual_loss: Scale = field(default_factory=Scale)
    usual_gradient: Scale = field(default_factory=Scale)
    usual_variance: Scale = field(default_factory=Scale)
    loss_trend: LossTrend = field(default_factory=LossTrend)
    score_trend: ScoreTrend = field(default_factory=ScoreTrend)
    healthy_steps: dict[str, int] = field(default_factory=dict)  # the last, by "loss" and "score"
    has_questioned_mode: bool = False
    count_guess: float = 0.0  # for a denominator that only the forward pass can count

    def next_epoch(self) -> None:
        self.epoch, self.epoch_has_begun = self.epoch + 1, False
        self.batch = self.bad_samples = 0

    def load(self, stored: dict[str, Any]) -> None:
        """In place, because the trainer and the parts of the loop share this object."""
        loaded, blank = Progress(**stored), Progress()
        for name in stored:
            kind: Any = type(getattr(blank, name))
            if is_dataclass(getattr(blank, name)):
                setattr(loaded, name, kind(**stored[name]))
        vars(self).update(vars(loaded))


@dataclass
class Runtime:
    """What a trainer's properties read. The `Session` fills it in as it builds the run."""

    rank_info: RankInfo = field(default_factory=rank_info_from_environment)
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    progress: Progress = field(default_factory=Progress)
    total_steps: int | None = None
    resuming: bool = False
    model: nn.Module | None = None
    optimizer: torch.optim.Optimizer | None = None
    callbacks: list[Any] = field(default_factory=list)
    on_stop_request: Callable[[str], None] | None = None  # while this process trains
    is_loss: dict[str, bool] = field(default_factory=dict)  # by term, as training has shown
    events: EventLog | None = None
    tensorboard: QueuedWriter | None = None
    is_quiet: bool = False  # while a restart builds again, and would repeat the same notices
    eval_input: tuple[Any, int] = (None, 1)  # the batch being scored, on the host, and its size

    def set_eval_input(self, batch: Any, samples: int) -> None:
        self.eval_input = batch, samples

    def __getstate__(self) -> dict[str, Any]:
        """A dataset may hold its trainer, and be sent to a worker."""
        left_behind = dict.fromkeys(["model", "optimizer", "on_stop_request", "tensorboard"])
        return {**vars(self), **left_behind, "callbacks": [], "eval_input": (None, 1)}
