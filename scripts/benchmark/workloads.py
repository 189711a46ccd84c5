"""What is trained. The peers take their model, data and loss from these same classes."""

import json
import time
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from robusttrain import Trainer
from robusttrain.distributed.communicator import Communicator
from scripts.benchmark.stamps import Stamper, time_after_device

_CLASSES = 3


class Repeated(torch.utils.data.Dataset[Any]):
    """A few samples in memory, over and over, so that no epoch ends."""

    def __init__(self, inputs: torch.Tensor, targets: torch.Tensor) -> None:
        self.samples = list(zip(inputs, targets, strict=True))

    def __len__(self) -> int:
        return 500_000

    def __getitem__(self, index: int) -> Any:
        return self.samples[index % len(self.samples)]


class Stamped(Trainer):
    @cached_property
    def stamp(self) -> Stamper:
        return Stamper(self.rank)

    def build_scheduler(self, optimizer: Any, total_steps: int | None) -> Any:
        self.stamp(0)  # the last thing that any contender builds
        return super().build_scheduler(optimizer, total_steps)

    def on_step_end(self) -> None:
        self.stamp(self.step)

    def compute_losses(self, model: Any, batch: Any) -> Any:
        return functional.cross_entropy(model(batch[0]), batch[1].long())


class Tiny(Stamped):
    def build_model(self) -> nn.Module:
        return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, _CLASSES))

    def build_dataset(self, split: str) -> Any:
        data = Repeated(torch.randn(64, 32), torch.randint(_CLASSES, (64,)))
        return data if split == "train" else None


class Segmenter(Stamped):
    @dataclass
    class Options:
        side: int = 128

    def build_model(self) -> nn.Module:
        from robusttrain.vision import DeepLabV3Plus

        return DeepLabV3Plus(_CLASSES)

    def build_dataset(self, split: str) -> Any:
        side = self.options.side
        images = torch.randint(256, (64, 3, side, side), dtype=torch.uint8)
        masks = torch.randint(_CLASSES, (64, side, side), dtype=torch.uint8)
        return Repeated(images, masks) if split == "train" else None


class Saving(Segmenter):
    """Times the gap between steps, in which a checkpoint falls, and a plain `torch.save`."""

    def build_optimizer(self, model: Any) -> Any:
        self.optimizer = super().build_optimizer(model)
        self.times: dict[str, list[float]] = {"saving": [], "other": [], "blocking": []}
        return self.optimizer

    def count_items(self, batch: Any) -> dict[str, float]:
        if self.step:
            saved = self.step % (self.config.checkpoint.every_steps or 1) == 0
            self.times["saving" if saved else "other"].append(time_after_device() - self.ended)
        return {}

    def on_step_end(self) -> None:
        if (self.step + 1) % (self.config.checkpoint.every_steps or 1) == 0:
            state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
            file, started = self.run_dir / "plain.pt", time_after_device()
            torch.save(state, file)
            self.times["blocking"].append(time_after_device() - started)
            file.unlink()
        if self.step == self.total_steps:
            (self.run_dir / "times.json").write_text(json.dumps(self.times))
        self.ended = time_after_device()


class Agreeing(Tiny):
    """Counts what rank 0 sends for the agreement, and the processor time that it spends on it."""

    def build_model(self) -> nn.Module:
        self.spent = spent = {"calls": 0.0, "bytes": 0.0, "seconds": 0.0}
        all_reduce = Communicator.all_reduce

        def counted(comm: Communicator, tensor: torch.Tensor, name: str) -> None:
            started = time.thread_time()
            all_reduce(comm, tensor, name)
            if self.step:  # the first step also agrees on the counts' names
                spent["seconds"] += time.thread_time() - started
                spent["calls"] += 1
                spent["bytes"] += tensor.nbytes

        Communicator.all_reduce = counted  # type: ignore[method-assign, assignment]
        return super().build_model()

    def on_step_end(self) -> None:
        super().on_step_end()
        if self.rank == 0 and self.step % 50 == 0:
            per_step = {name: total / (self.step - 1) for name, total in self.spent.items()}
            (self.run_dir / f"agreement-{self.step}.json").write_text(json.dumps(per_step))
