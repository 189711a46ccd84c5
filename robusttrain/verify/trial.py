"""The settings of one short run, and the config that it gets. No torch."""

import copy
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from robusttrain.config.schema import DEFAULT_BATCH_SIZE, DEFAULT_EPOCHS, Config, GuardsConfig

STEPS_PER_EPOCH = 2
_HANG_SECONDS = 60.0
_MOST_SHARING_RANKS = 4
_CPU_SECONDS = 10.0  # for the steps of one trial
_EXTRA_FOR_VALIDATION = 3  # so that the last batch is short, and the ranks get unequal shares


@dataclass(frozen=True)
class Trial:
    config: Config  # the user's
    scratch: Path
    ranks: int
    batch: int
    epochs: int
    workers: int = 0
    precision: str = "fp32"
    kill_at: int | None = None
    resumes_alone: bool = False  # after the kill, on one rank
    is_probe: bool = False  # only times the first step
    is_fresh: bool = False  # in another interpreter, where sets have another order
    replays: bool = False  # reads the samples that the ranks of another trial drew from a stream
    jitter: float = 0.0  # changes each layer's output by this part, as rounding does
    seed: int = 0  # of the random numbers that `randomness.Levelled` cannot replace

    @property
    def records(self) -> Path:
        return self.scratch / "trial" / "records"

    @property
    def kill_mark(self) -> Path:
        return self.records / "killed"

    @property
    def replay_file(self) -> Path:
        return self.scratch / "stream.pickle"

    @property
    def validation_size(self) -> int:
        return max(self.batch, self.config.eval.batch_size or 0) + _EXTRA_FOR_VALIDATION

    def shortened(self) -> Config:
        """Of two alternative keys, the user's is kept: their code may read it."""
        config = copy.deepcopy(self.config)
        train, guards = config.train, config.guards
        config.run.devices, config.run.max_restarts = self.ranks, int(self.kill_at is not None)
        if self.resumes_alone:  # the runner starts it a second time
            config.run.devices = 1 if self.kill_mark.exists() else self.ranks
            config.run.max_restarts = 0
        if train.steps:
            train.steps = self.epochs * STEPS_PER_EPOCH
        else:
            train.epochs = self.epochs
        if train.batch_size_per_device:
            train.batch_size_per_device = self.batch // self.ranks
        else:
            train.batch_size = self.batch
        train.precision, train.compile = self.precision, False  # type: ignore[assignment]
        config.optim.lr_scaling = "none"
        config.data.workers, config.data.overfit_samples = self.workers, None
        train.continue_from = None
        config.eval.every_epochs, config.eval.every_steps, config.eval.patience = 1, None, None
        config.checkpoint.every_steps, config.checkpoint.every_seconds = self.kill_at, 1e9
        config.log.every_steps, config.log.tensorboard, config.log.report = 1, False, False
        if guards.hang_timeout == GuardsConfig().hang_timeout:
            guards.hang_timeout = _HANG_SECONDS
        return config

    def affordable(self, seconds_per_sample: float, fixed: Collection[str]) -> "Trial":
        """Cut to what a CPU does in a short time. The fields named in `fixed` stay."""
        trial = self
        for name, least in (("batch", 2 * self.ranks), ("epochs", 2), ("batch", self.ranks)):
            while name not in fixed and getattr(trial, name) > least:
                samples = trial.batch * trial.epochs * STEPS_PER_EPOCH
                if samples * seconds_per_sample <= _CPU_SECONDS:
                    return trial
                trial = trial.halved() if name == "batch" else replace(trial, epochs=least)
        return trial

    def halved(self) -> "Trial":
        return replace(self, batch=-(-self.batch // (2 * self.ranks)) * self.ranks)

    def full_steps(self, samples: int) -> int:
        """The length of the user's real run, with this batch."""
        train = self.config.train
        per_epoch = max(samples // self.batch, 1)
        return train.steps or (train.epochs or DEFAULT_EPOCHS) * per_epoch


def several_ranks(config: Config, gpus: int) -> int:
    """The user's GPUs if there are several, else a few ranks that share what there is."""
    wanted = config.run.devices if config.run.devices not in ("auto", 1) else max(gpus, 2)
    assert isinstance(wanted, int)
    ranks = min(wanted, gpus if gpus > 1 else _MOST_SHARING_RANKS)
    if config.train.batch_size_per_device:
        return ranks
    return max(min(ranks, config.train.batch_size or DEFAULT_BATCH_SIZE), 2)


def full_batch(config: Config, ranks: int) -> int:
    if per_device := config.train.batch_size_per_device:
        return per_device * ranks
    return config.train.batch_size or DEFAULT_BATCH_SIZE
