"""bf16 gradients on narrow feature maps, against float64. torch was seen to err on AVX-512 bf16."""

import random

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from robusttrain import Trainer
from robusttrain.optim.cpu_convolutions import guard_narrow_maps


def poison_free_memory():
    """So that a kernel that reads stray memory finds NaN there."""
    blocks = [torch.full((2**power,), torch.nan) for power in range(6, 17) for _ in range(4)]
    blocks.clear()


class OnePixel(Trainer):
    def build_model(self):
        layer = nn.Conv2d(32, 32, 3, stride=2, padding=1)
        nn.init.zeros_(layer.weight)
        return layer

    def build_dataset(self, split):
        return TensorDataset(torch.ones(2, 32, 1, 1)) if split == "train" else None

    def compute_losses(self, model, batch):
        loss = model(batch[0]).float().mean()
        poison_free_memory()
        return loss


def test_a_run_moves_only_the_weights_that_see_the_pixel(tmp_path):
    config = {
        "run": {"dir": str(tmp_path / "run"), "devices": 1},
        "train": {"steps": 3, "batch_size": 2, "precision": "bf16"},
        "optim": {"name": "sgd", "ema_decay": None, "warmup_steps": 0},
        "data": {"workers": 0},
        "log": {"tensorboard": False},
    }
    trainer = OnePixel(config)
    trainer.fit()
    moved = trainer.model.weight != 0
    assert moved[..., 1, 1].all()
    assert moved.sum() == 32 * 32


@pytest.mark.parametrize("dimensions", [1, 2, 3])
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
def test_gradients_are_those_of_float64(kind, dimensions):
    guard_narrow_maps()
    draw = random.Random(0)
    torch.manual_seed(0)
    for _ in range(25):
        sides = [draw.choice([1, 2, 3, 5]) for _ in range(dimensions)]
        layer = getattr(nn, f"{kind}{dimensions}d")(16, 16, 3, draw.randint(1, 3), padding=1)
        features = torch.randn(2, 16, *sides)
        gradients = []
        for dtype in (torch.bfloat16, torch.float64):
            inputs = features.bfloat16().to(dtype).requires_grad_()
            loss = layer.to(dtype)(inputs).square().sum()
            poison_free_memory()
            gradients.append(torch.autograd.grad(loss, [inputs, *layer.parameters()]))
        for found, wanted in zip(*gradients, strict=True):
            assert (found - wanted).abs().max() <= 0.03 * wanted.abs().max(), (sides, layer)
