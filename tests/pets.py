"""A tiny classifier whose hidden layer has as many units as it has classes."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Literal

import torch
from subjects import strike
from torch import nn
from torch.nn import functional as F

from robusttrain import Trainer, vision

NAMES = ["cat", "dog", "eel", "fox", "gnu", "hen"]
CONFIG = """\
trainer: pets:Pets
run: {dir: run, devices: 1}
train: {steps: 4, batch_size: 8, precision: fp32}
optim: {lr: 0.05, ema_decay: 0.5}
data: {workers: 0}
log: {every_steps: 1, report: false, tensorboard: false}
"""


def network(classes=3, seed=1):
    torch.manual_seed(seed)
    body = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 8))
    return nn.Sequential(OrderedDict(body=body, head=nn.Linear(8, classes))).double()


def samples(count, gain):
    inputs = torch.randn(count, 3, generator=torch.Generator().manual_seed(count)).double()
    return inputs * gain, inputs.argmax(1)


class Pets(Trainer):
    @dataclass
    class Options:
        classes: list[str] = field(default_factory=lambda: NAMES[:3])
        gain: float = 1.0
        input_scale: float = 1.0
        interpolation: Literal["near", "far"] = "near"
        normalizer: str = "none"
        trust_remote_code: bool = False
        val_size: int = 12
        class_layers: list[str] | None = None
        faults: list[str] = field(default_factory=list)

    def build_model(self):
        return network(len(self.options.classes), seed=0)

    def build_dataset(self, split):
        options = self.options
        count = 32 if split == "train" else options.val_size
        gain = options.gain * options.input_scale
        return torch.utils.data.TensorDataset(*samples(count, gain))

    def compute_losses(self, model, batch):
        list(strike(self.options.faults, "step", self.step, self.rank))
        return F.cross_entropy(model(batch[0]), batch[1])

    def describe(self):
        options = self.options
        return {"classes": options.classes, "g": options.gain, "class_layers": options.class_layers}

    class Predictor(vision.Predictor):
        def prepare(self, image):
            return torch.tensor(image.mean((0, 1)) / 255 * self.description["g"])[None]


def loss_of(model, gain=1.0, count=12):
    """What `evaluate` must give."""
    inputs, labels = samples(count, gain)
    return F.cross_entropy(model.eval()(inputs), labels).item()
