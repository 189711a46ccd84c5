"""Trainers for `verify`: healthy ones that are easy to blame, and faults that are easy to miss."""

import copy
import itertools
import os
import time
from dataclasses import dataclass
from pathlib import Path

import cases
import numpy as np
import torch
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
from cases import Base, Images
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import IterableDataset, get_worker_info

from robusttrain import Logged, Summed


def unseeded():
    return int.from_bytes(os.urandom(4), "big") / 2**32


class Huge(Images):
    def __init__(self):
        super().__init__(10**7)


class Observed(Base):
    """Healthy, with a huge dataset, a writer, and code that prints and writes files."""

    @dataclass
    class Options:
        notes: str = "notes.txt"

    def training_set(self):
        return Huge()

    def build_writers(self):
        return [lambda row: Path("written").touch()]

    def on_epoch_start(self, epoch):
        print("epoch", epoch)
        Path(self.options.notes).write_text("begun")
        self.began = time.time()


class DropPath(nn.Module):
    def forward(self, x):
        return x * x.new_empty(len(x), 1, 1, 1).bernoulli_(0.8) if self.training else x


class Recomputed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class Single(Base):
    """In float32, and deep enough for rounding to flip ReLUs."""

    def layers(self):
        block = [nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()]
        deep = [copy.deepcopy(layer) for _ in range(4) for layer in block]
        return [nn.Conv2d(3, 16, 1), *deep, nn.Conv2d(16, 2, 1)]

    def build_model(self):
        return nn.Sequential(*self.layers())

    def compute_losses(self, model, batch):
        return self.losses(model, batch[0].float(), batch[1])

    def eval_batch(self, model, batch):
        return super().eval_batch(model, (batch[0].float(), batch[1]))


class Random(Single):
    """Healthy: each rank draws its own numbers, in several ways."""

    def layers(self):
        *body, head = super().layers()
        return [*body, nn.Dropout(0.3), DropPath(), Recomputed(nn.Dropout2d(0.2), nn.Tanh()), head]

    def losses(self, model, images, masks):
        noisy = images + 0.1 * np.random.rand() * torch.randn_like(images)
        return {"ce": F.cross_entropy(model(noisy), masks), "clock": Logged(time.time() % 1)}


class RandomByNumpy(Base):
    """Healthy, with random numbers that `verify` cannot replace."""

    def losses(self, model, images, masks):
        noise = torch.from_numpy(np.random.normal(size=images.shape))
        return super().losses(model, images + noise, masks)


class OwnPixels(Random):
    """`own` is a mean over each rank's valid pixels. `shared` is written as it should be."""

    def valid(self, images):
        return images[:, 1] > images[:, 2, :1, :1]

    def count_items(self, batch):
        return {"pixels": int(self.valid(batch[0]).sum())}

    def losses(self, model, images, masks):
        each = F.cross_entropy(model(images), masks, reduction="none")[self.valid(images)]
        return {"shared": Summed(each.sum(), per="pixels"), "own": each.mean()}


class Halves(Single):
    """Healthy, in bf16 by its own choice, with kernels that are not deterministic."""

    def losses(self, model, images, masks):
        with torch.autocast("cpu", torch.bfloat16):
            return F.cross_entropy(model(images).float() * (1 + 1e-6 * unseeded()), masks)


class Contrastive(Base):
    def gathered(self, features):
        return features

    def losses(self, model, images, masks):
        first, second = (self.gathered(model(x).flatten(1)) for x in (images, images.flip(3)))
        return {"nce": F.cross_entropy(first @ second.T / 50, torch.arange(len(first)))}


class Gathered(Contrastive):
    """Healthy: the fix that `verify` gives."""

    def gathered(self, features):
        return torch.cat(differentiable.all_gather(features)) if self.world_size > 1 else features


class ScaledByRanks(Base):
    def losses(self, model, images, masks):
        return {"ce": super().losses(model, images, masks) / self.world_size}


class OnlyFirstRank(Base):
    def losses(self, model, images, masks):
        decay = {"decay": model[0].weight.square().sum()} if self.rank == 0 else {}
        return {"ce": super().losses(model, images, masks), **decay}


class MeanOfBatches(Base):
    def eval_batch(self, model, batch):
        return {"sum": F.cross_entropy(model(batch[0]), batch[1]), "batches": 1}

    def summarize(self, totals):
        return {"loss": totals["sum"] / totals["batches"]}


class Urandom(Images):
    def augment(self, image, index):
        return image + unseeded() * (index == 6)


class Unseeded(Base):
    def training_set(self):
        return Urandom(32)


class SetOrder(Base):
    def losses(self, model, images, masks):
        order = torch.tensor([int(name) for name in {str(column) for column in range(8)}])
        return super().losses(model, images[..., order], masks)


class ByWorker(Images):
    def augment(self, image, index):
        return image + (get_worker_info() is not None)


def counter():
    steps = itertools.count()
    return lambda: next(steps)


class ThreeFaults(Base):
    """A rate that follows the ranks, samples that follow the worker, and state in a closure."""

    def training_set(self):
        self.ramp = counter()
        return ByWorker(32)

    def build_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), 0.01 * self.world_size)

    def losses(self, model, images, masks):
        return super().losses(model, images, masks) * (1 + 0.1 * self.ramp())


class Stream(IterableDataset):
    """Endless, and each rank has its own part."""

    def __init__(self, start):
        self.start = start

    def __iter__(self):
        return (cases.Noisy(0)[self.start + index] for index in itertools.count())


class Streamed(Base):
    def build_dataset(self, split):
        return Stream(1000 * self.rank + 500 * (split == "val"))


class Unsharded(Base):
    def training_set(self):
        return Cycle()


class Cycle(IterableDataset):
    def __iter__(self):
        return (Images(0)[index] for index in itertools.count())


class Crashes(Base):
    def losses(self, model, images, masks):
        return super().losses(model, images, masks) * [1][self.step]  # crashes


class HangsOnSecondRank(Base):
    def on_step_end(self):
        if self.rank == 1:
            time.sleep(1000)  # hangs


class Waits(Base):
    def on_step_end(self):
        Path("at-gate").touch()
        time.sleep(1000)


class Standardised(Images):
    def augment(self, image, index):
        large = image.repeat(1, 40, 40).float() + index
        return image - large.mean().double()


class Delicate(Base):
    """Healthy. It sums on several threads, divides by a rare class, and reads train.epochs."""

    def training_set(self):
        return Standardised(32)

    def build_scheduler(self, optimizer, total_steps):
        share = 5 / self.config.train.epochs
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps, pct_start=share)

    def summarize(self, totals):
        return {"recall": 1 / (totals["all"] // 10_000)}
