"""A small segmenter in float64, written as a user would, and a subclass that causes faults."""

import os
import random
import signal
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

from robusttrain import Logged, Summed, Trainer

IGNORE = 255

if "TORCHELASTIC_RUN_ID" in os.environ:
    # torchrun's ranks are unbuffered, so the words of two lines printed at once would mix.
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(line_buffering=True, write_through=False)


class Squares(torch.utils.data.Dataset):
    def __init__(self, size, augment):
        self.files = [f"images/{index:04d}.png" for index in range(size)]
        self.augment = augment

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        own = torch.Generator().manual_seed(index)
        image = torch.randn(3, 6, 6, generator=own, dtype=torch.float64)
        mask = (image[0] > 0).long() + (image[1] > 0).long()
        mask[torch.rand(6, 6, generator=own) < index % 4 / 3] = IGNORE
        if self.augment:
            image = image * (1 + np.random.rand() / 5) + torch.randn_like(image) / 10
            if random.random() < 0.5:
                image, mask = image.flip(-1), mask.flip(-1)
        return image, mask, index


class NormThenSwish(nn.BatchNorm2d):
    def forward(self, images):
        return F.silu(super().forward(images))


class Net(nn.Module):
    def __init__(self, norm=True):
        super().__init__()
        first, second = (NormThenSwish, nn.BatchNorm2d) if norm else (nn.Identity, nn.Identity)
        self.backbone = nn.Sequential(nn.Conv2d(3, 6, 3, padding=1, bias=not norm), first(6))
        self.pooled = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(6, 4, 1, bias=False), second(4)
        )
        self.head = nn.Conv2d(6, 3, 1)
        self.rare = nn.Linear(4, 1)
        self.never = nn.Linear(2, 2)

    def forward(self, images):
        features = self.backbone(images)
        return self.head(features), self.pooled(features).flatten(1)


def new_net(norm=True):
    torch.manual_seed(5)
    return Net(norm).double()


def is_rare(indices):
    return indices % 7 == 0


class Toy(Trainer):
    @dataclass
    class Options:
        size: int = 26
        val_size: int = 7
        norm: bool = True
        record: str | None = None
        faults: list[str] = field(default_factory=list)

    def build_model(self):
        return new_net(self.options.norm)

    def build_dataset(self, split):
        size = self.options.size if split == "train" else self.options.val_size
        return Squares(size, split == "train") if size else None

    def count_items(self, batch):
        counts = {"pixels": int((batch[1] != IGNORE).sum())}
        rare = int(is_rare(batch[2]).sum())
        return {**counts, "rare": rare} if rare else counts

    def compute_losses(self, model, batch):
        images, masks, indices = batch
        if self.options.record:
            torch.save(batch, Path(self.options.record, f"{self.step:04d}.pt"))
        logits, pooled = model(images)
        total = F.cross_entropy(logits, masks, ignore_index=IGNORE, reduction="sum")
        losses = {"ce": Summed(total, per="pixels"), "size": logits.square().mean() / 10}
        if (rare := is_rare(indices)).any():
            losses["rare"] = Summed((model.rare(pooled[rare]) - 1).square().sum(), per="rare")
        losses["brightness"] = Logged(images.mean())
        return dict(reversed(losses.items())) if self.rank % 2 else losses

    def eval_batch(self, model, batch):
        images, masks, indices = batch
        hits = model(images)[0].argmax(1) == masks
        return {
            "hits": hits.sum(),
            "pixels": int((masks != IGNORE).sum()),
            "seen": indices.tolist(),
        }

    def summarize(self, totals):
        seen = totals["seen"]
        accuracy = totals["hits"] / totals["pixels"]
        return {"accuracy": accuracy, "seen": len(seen), "in_order": seen == sorted(set(seen))}


def strike(faults, where, number, rank=None):
    """Inject the faults that are due here. A fault is `action@where:number[:rank][:always]`."""
    for fault in faults:
        action, _, place = fault.partition("@")
        name, at, *rest = place.split(":")
        ranks = [part for part in rest if part.isdigit()]
        from_then_on = at.endswith("+") and number >= int(at[:-1])
        if name != where or not (from_then_on or at == str(number)):
            continue
        if ranks and rank is not None and str(rank) not in ranks:
            continue
        spent = Path(f"spent-{fault}-{number}")
        if "always" in rest or not spent.exists():
            spent.touch()
            yield from act(action)


def act(action):
    if action == "hang":
        time.sleep(3600)  # the line that hangs
    elif action == "spin":
        sum(range(2**62))  # stuck in C, holding the GIL
    elif action.startswith("sleep"):
        time.sleep(float(action.removeprefix("sleep")))
    elif action.startswith("SIG"):
        os.kill(os.getpid(), getattr(signal, action))
    elif action == "raise":
        raise KeyError("the user's own mistake")
    elif action == "gate":
        Path("at-gate").touch()
        while not Path("open-gate").exists():
            time.sleep(0.02)
    elif action == "stray":
        dist.all_reduce(torch.ones(1))  # the stray collective
    elif action == "debug":
        breakpoint()
    else:
        yield action


class FaultySquares(Squares):
    def __init__(self, size, augment, faults):
        super().__init__(size, augment)
        self.faults = faults

    def __getitem__(self, index):
        image, mask, index = super().__getitem__(index)
        if "nan" in list(strike(self.faults, "sample" if self.augment else "val", index)):
            image[0, 0, 0] = float("nan")
        return image, mask, index


class Faulty(Toy):
    def due(self, where):
        return list(strike(self.options.faults, where, self.step, self.rank))

    def build_model(self):
        self.due("build")
        return super().build_model()

    def build_dataset(self, split):
        size = self.options.size if split == "train" else self.options.val_size
        return FaultySquares(size, split == "train", self.options.faults) if size else None

    def compute_losses(self, model, batch):
        losses = super().compute_losses(model, batch)
        for action in self.due("step"):
            if action == "nan":
                losses["size"] = losses["size"] * float("nan")
            elif action == "nan_gradient":
                losses["root"] = (model.head.bias.sum() * 0).abs().sqrt()
            elif action == "matcher":
                raise ValueError("matrix contains invalid numeric entries")
            elif action == "oom" and len(batch[0]) > 2:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
            elif action == "extra_norm":
                model.backbone(batch[0])  # the pass that only one rank makes
            elif action == "drift":
                model.head.bias.data += 1
            elif action == "print":
                print("a line of the user's own", flush=True)
        return losses

    def eval_batch(self, model, batch):
        self.due("eval")
        return super().eval_batch(model, batch)

    def summarize(self, totals):
        self.due("score")
        return super().summarize(totals)

    def on_step_end(self):
        self.due("hook")
