"""The methods that users fill in, and the properties that they read. `Trainer` adds launching."""

import copy
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import default_collate

from robusttrain.config.loading import load_config, with_options
from robusttrain.config.schema import Config
from robusttrain.engine import carry, set_labels, subclass_checks, validation_losses
from robusttrain.engine.callback import Callback, defines
from robusttrain.engine.losses import SAMPLES, checked_counts
from robusttrain.engine.runtime import Runtime
from robusttrain.optim import defaults
from robusttrain.rundir import console, reading_rules


@dataclass(frozen=True)
class _Built:
    """Not a property, so that a subclass may assign a `self.model` of its own."""

    name: str
    advice: str

    def __get__(self, trainer: "BaseTrainer | None", owner: type) -> Any:
        if trainer is None:
            return self
        if (built := getattr(trainer._runtime, self.name)) is None:
            advice = self.advice.format(weights=trainer.run_dir / "model.safetensors")
            raise AttributeError(
                f"self.{self.name} exists once build_{self.name} has run in this process{advice}"
            )
        return built


class BaseTrainer:
    @dataclass
    class Options:
        """The config's `options` section. A subclass declares its own."""

    model = _Built("model", ". After a fit() on several devices, load {weights} instead.")
    optimizer = _Built("optimizer", ", so in the hooks of a fit(). An evaluate() has none.")
    eval_set = set_labels.CurrentLabel()  # "val", "val/NAME" or "test", while that is scored

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        subclass_checks.check_names(cls, BaseTrainer)
        subclass_checks.yield_newer_names(cls, BaseTrainer)

    def __init__(self, config: Config | Mapping[str, Any] | str | Path | None = None) -> None:
        subclass_checks.check_complete(self, BaseTrainer)
        loaded = config if isinstance(config, Config) else load_config(config)
        self._config = with_options(loaded, self.Options, _name_of(type(self)))
        self._runtime = Runtime()
        reading_rules.follow(self._config)  # a subclass may read its data in __init__

    # What a subclass must write

    def build_model(self) -> nn.Module:
        """The model, on any device. Built after the datasets, with the same seed everywhere."""
        raise NotImplementedError

    def build_dataset(self, split: str) -> Any:
        """A Dataset or IterableDataset for "train", "val" or `eval.split`.

        For "val", None means no validation, and {name: dataset} gives several sets.
        """
        raise NotImplementedError

    def compute_losses(self, model: Any, batch: Any) -> Any:
        """A tensor, or a mapping of tensors, `Summed` and `Logged`. Keys may differ by batch."""
        raise NotImplementedError

    # What it may write

    def count_items(self, batch: Any) -> Mapping[str, float]:
        """The denominators of `Summed` terms, counted on the host before any forward pass."""
        return {}

    def eval_batch(self, model: Any, batch: Any) -> Mapping[str, Any]:
        """Sums, which are added over batches and ranks, and lists, which are joined in order."""
        on_host, samples = self._runtime.eval_input
        counts = {SAMPLES: samples, **checked_counts(self.count_items(on_host))}
        return validation_losses.totals(self.compute_losses(model, batch), counts, samples)

    def summarize(self, totals: Any) -> Mapping[str, float]:
        """The metrics, from what `eval_batch` added up to. Runs on rank 0."""
        return validation_losses.summarize(totals, self._runtime.is_loss)

    @staticmethod
    def collate(samples: list[Any], split: str) -> Any:
        """One batch from its samples. Runs in the loader workers, and may take `epoch` too."""
        return default_collate(samples)

    def build_sampler(self, dataset: Any) -> Any:
        """A torch sampler or batch sampler, written as for one device. None shuffles as usual."""
        return None

    def build_optimizer(self, model: Any) -> Any:
        """One optimizer, or a list or dict of them over separate parameters, stepped together."""
        return defaults.default_optimizer(model, self.config.optim)

    def build_scheduler(self, optimizer: Any, total_steps: int | None) -> Any:
        """Stepped once for each training step. None keeps the rate constant.

        For several optimizers: one scheduler for them all, or a list or dict with one for each.
        """
        return defaults.default_scheduler(optimizer, self.config.optim, total_steps)

    def build_writers(self) -> Sequence[Callable[[dict[str, Any]], object]]:
        """More places for metrics. On rank 0, each is called with every row, on its own thread."""
        return []

    def build_callbacks(self) -> Sequence[Callback]:
        """Their hooks run after the trainer's own, in this order."""
        return []

    def describe(self) -> Mapping[str, Any]:
        """Facts to store in the weights files, as JSON: classes, preprocessing."""
        return {}

    def on_train_start(self) -> None:
        """Before the first step. A resume calls it again; its effects count once."""

    def on_epoch_start(self, epoch: int) -> None:
        """Before an epoch's first step. A resume may call it again; its effects count once."""

    def on_before_optimizer_step(self) -> None:
        """It may change the gradients, which are the global batch's. Not for a skipped step."""

    def on_step_end(self) -> None:
        """After each step, skipped ones included."""

    def on_eval_start(self) -> None:
        """Before each evaluation."""

    def on_eval_end(self, metrics: dict[str, float]) -> None:
        """After each evaluation, with its `val/` metrics."""

    def on_train_end(self) -> None:
        """When the run has finished. The model is then written as the final weights."""

    def on_save_state(self) -> Mapping[str, Any]:
        """Extra state for checkpoints: tensors and plain values. Each rank gets its own back."""
        return {}

    def on_load_state(self, state: dict[str, Any]) -> None:
        """Restore what `on_save_state` returned."""

    # What it can call

    def request_stop(self, reason: str = "no reason was given") -> None:
        """Finish the run after the step that is under way, if one is. Any one rank may ask."""
        if self._runtime.on_stop_request:
            self._runtime.on_stop_request(str(reason))
        else:
            message = "request_stop has no effect here. Call it during a fit(), from a hook, "
            warnings.warn(f"{message}compute_losses or eval_batch.", stacklevel=2)

    def notify(self, message: str, kind: str = "notice", every_rank: bool = False) -> None:
        """Print a line, and record it in events.jsonl."""
        runtime = self._runtime
        if (self.rank == 0 or every_rank) and not runtime.is_quiet:
            if runtime.events:
                runtime.events.record(kind, self.step, message)
            if kind == "data":
                console.say(f"  {'data':<10} {message}".replace("\n", "\n" + " " * 13))
            else:
                console.warn(message)

    def carried(self) -> list[Any]:
        """For each frame of the batch: its sequence's last `carry`, or None at its beginning."""
        return carry.carried()

    def carry(self, states: list[Any] | torch.Tensor) -> None:
        """Hand one state for each frame of the batch to that sequence's next frame."""
        carry.carry(states)

    def log_image(self, name: str, image: Any) -> None:
        """Send a height x width x 3 uint8 array to TensorBoard, from rank 0. It never blocks."""
        if self._runtime.tensorboard:
            self._runtime.tensorboard.put({"step": self.step, name: image})

    @property
    def config(self) -> Config:
        return self._config

    @property
    def options(self) -> Any:
        return self._config.options

    @property
    def run_dir(self) -> Path:
        return Path(self._config.run.dir or "")

    @property
    def device(self) -> torch.device:
        return self._runtime.device

    @property
    def rank(self) -> int:
        return self._runtime.rank_info.rank

    @property
    def world_size(self) -> int:
        return self._runtime.rank_info.world_size

    @property
    def step(self) -> int:
        """Finished steps, skipped ones included: 0 during the first."""
        return self._runtime.progress.step

    @property
    def epoch(self) -> int:
        return self._runtime.progress.epoch

    @property
    def total_steps(self) -> int | None:
        """None until the data is built, and for a stream that is trained by epochs."""
        return self._runtime.total_steps

    @property
    def resuming(self) -> bool:
        """Whether stored weights are about to replace the ones that `build_model` makes."""
        return self._runtime.resuming


def attach(trainer: BaseTrainer, runtime: Runtime) -> None:
    """Make the trainer's properties show `runtime`. Not a method: a subclass may use the name."""
    trainer._runtime = runtime


def overrides(trainer: BaseTrainer, method: str) -> bool:
    """Whether the user has written this method: in the trainer or, if a hook, in a callback."""
    if getattr(type(trainer), method) is not getattr(BaseTrainer, method):
        return True
    return method in vars(Callback) and any(defines(one, method) for one in callbacks_of(trainer))


def call_hook(trainer: BaseTrainer, name: str, *arguments: Any) -> None:
    """The trainer's, then each callback's. Each gets its own copy of the metrics."""
    getattr(trainer, name)(*map(copy.copy, arguments))
    for callback in callbacks_of(trainer):
        getattr(callback, name)(trainer, *map(copy.copy, arguments))


def callbacks_of(trainer: BaseTrainer) -> list[Callback]:
    return trainer._runtime.callbacks


def in_use(trainer: BaseTrainer) -> set[str]:
    """Which of `model` and `optimizer` have not been assigned something else than the engine's."""
    parts = {"model": trainer._runtime.model, "optimizer": trainer._runtime.optimizer}
    return {name for name, part in parts.items() if vars(trainer).get(name, part) is part}


def _name_of(trainer_class: type) -> str:
    module = trainer_class.__module__
    if module in ("__main__", "__mp_main__"):
        module = Path(getattr(sys.modules[module], "__file__", None) or "__main__").stem
    return f"{module}:{trainer_class.__qualname__}"


def optimizer_of(trainer: BaseTrainer) -> Any:
    """The engine's, even if the subclass has a `self.optimizer` of its own."""
    return trainer._runtime.optimizer
