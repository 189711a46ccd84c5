"""A small classifier to start from. Only `build_*` and `compute_losses` are required."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor, nn
from torch.utils.data import Dataset

from robusttrain import Trainer, vision

CLASSES = ["disc", "square", "triangle"]


class Shapes(Dataset):
    """Replace with your data. The trainer shuffles it, shards it and seeds each sample."""

    classes = CLASSES

    def __init__(self, indices: range, size: int) -> None:
        self.indices, self.size = indices, size

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        random = np.random.default_rng(self.indices[index])
        label = int(random.integers(len(CLASSES)))
        x, y, radius = self.size * random.uniform([0.35, 0.35, 0.2], [0.65, 0.65, 0.35])
        image = Image.fromarray(random.integers(64, size=(self.size, self.size, 3), dtype="uint8"))
        color = tuple(random.integers(128, 256, 3).tolist())
        ImageDraw.Draw(image).regular_polygon((x, y, radius), (32, 4, 3)[label], fill=color)
        return as_input(image, self.size), label


def as_input(image: Image.Image, size: int) -> Tensor:
    """Training and prediction share this, so that their inputs always match."""
    return torch.from_numpy(np.array(image.resize((size, size)))).permute(2, 0, 1) / 255


def conv(inputs: int, outputs: int) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU())


class MyTrainer(Trainer):
    @dataclass
    class Options:  # the config's `options:` section, as self.options
        image_size: int = 32
        width: int = 32

    def build_dataset(self, split: str) -> Dataset:
        indices = range(4096) if split == "train" else range(4096, 4352)
        return Shapes(indices, self.options.image_size)

    def build_model(self) -> nn.Module:
        width = self.options.width
        body = conv(3, width), conv(width, width), conv(width, width)
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, len(CLASSES))
        return nn.Sequential(*body, *head)

    def compute_losses(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        images, labels = batch
        return {"ce": F.cross_entropy(model(images), labels)}

    def eval_batch(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        images, labels = batch  # these sums are added up over all batches and ranks
        return {"correct": (model(images).argmax(1) == labels).sum(), "seen": len(labels)}

    def summarize(self, totals: Any) -> dict[str, float]:
        return {"accuracy": float(totals["correct"] / totals["seen"])}

    # The rest is for `robusttrain predict` and `export`.

    def describe(self) -> dict[str, Any]:
        return {"task": "classification", "classes": CLASSES, "size": self.options.image_size}

    class Predictor(vision.Predictor):
        input_note = "RGB from 0 to 1, resized to the input's size."

        def prepare(self, image: np.ndarray) -> Tensor:
            return as_input(Image.fromarray(image), self.description["size"])[None]

        def predict(self, image: np.ndarray) -> str:
            scores = self.model(self.prepare(image).to(self.device))
            return self.classes[int(scores.argmax())]
