"""The soak's trainer: the DeepLab recipe with state of many kinds.

It hangs when its run folder has a stall-* file.
"""

import copy
import dataclasses
import time
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robusttrain.recipes.deeplab import DeepLab


class Noisy(torch.utils.data.Dataset[Any]):
    """A wrapper with a generator of its own, and a flag that a hook sets."""

    def __init__(self, inner: Any) -> None:
        self.inner, self.generator, self.strength = inner, np.random.default_rng(7), 8

    def __len__(self) -> int:
        return len(self.inner)

    def __getitem__(self, index: int) -> Any:
        image, mask, _ = self.inner[index]
        return image // 2 + int(self.generator.integers(self.strength)), mask, index


class Stateful(DeepLab):
    memory: Tensor | float = 0.0  # each rank's own, through on_save_state

    def build_dataset(self, split: str) -> Any:
        dataset = super().build_dataset(split)
        if split == "train":
            self.noisy = Noisy(dataset)
        return self.noisy if split == "train" else dataset

    def build_model(self) -> nn.Module:
        self.stall_if_told("start")
        model = super().build_model()
        model.register_buffer("late", None)
        self.first, *_, self.last = (m for m in model.modules() if isinstance(m, nn.Conv2d))
        self.first.requires_grad_(False)
        self.teacher = copy.deepcopy(self.last).requires_grad_(False)
        self.recent: deque[float] = deque(maxlen=5)  # each rank's own, and saved by nobody
        self.weight = 1.0
        return model

    def compute_losses(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        images, masks, _ = batch
        logits = model(images)
        self.memory = 0.9 * self.memory + logits.detach().float().mean((0, 2, 3))
        if self.step >= 9:
            model.late = torch.linspace(0, 0.1, 1 + self.step // 50)
        self.recent.append(float(images.float().mean()) / 255)
        late = 0 if model.late is None else model.late.sum()  # type: ignore[operator]
        logits = logits * (self.weight + sum(self.recent) / 10 + late / 10)
        losses: dict[str, Any] = self.loss(logits - self.memory[:, None, None] / 100, masks)  # type: ignore[index]
        losses["match"] = (self.last.weight - self.teacher.weight).square().mean()
        self.stall_if_told("step")  # after the forward pass, which has changed the state
        return losses

    def on_epoch_start(self, epoch: int) -> None:
        if epoch == 2:
            self.first.requires_grad_(True)
        with torch.no_grad():
            self.last.weight.mul_(0.99)
        if epoch % 3 == 1:
            inner = self.noisy.inner
            jitter = epoch % 4 / 10
            inner.augmentation = dataclasses.replace(inner.augmentation, color_jitter=jitter)

    def on_step_end(self) -> None:
        self.teacher.weight.data.lerp_(self.last.weight.data, 0.1)
        if self.step % 11 == 0:
            self.noisy.strength = 2 + self.step % 13

    def on_eval_end(self, metrics: dict[str, float]) -> None:
        self.weight = 1 + next(iter(metrics.values())) / 10

    def on_save_state(self) -> dict[str, Any]:
        return {"memory": self.memory}

    def on_load_state(self, state: dict[str, Any]) -> None:
        self.memory = state["memory"]

    def stall_if_told(self, when: str) -> None:
        order = self.run_dir / f"stall-{self.rank}-{when}"
        if order.exists():
            order.unlink()
            time.sleep(3600)
