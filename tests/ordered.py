"""Trainers with samplers and sequences, written as a user would."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import torch
from subjects import Faulty, strike
from torch import nn
from torch.utils import data

from robusttrain import Callback, Sequences, Trainer

LENGTHS = (5, 1, 3, 7, 2, 4, 6)


class Grouped(data.Sampler):
    """Batches of one parity, with short ones. It shuffles in place, and counts its own epochs."""

    def __init__(self, size, batch_size):
        self.indices, self.batch_size = list(range(size)), batch_size
        self.rng, self.epochs = random.Random(), 0

    def __iter__(self):
        self.rng.shuffle(self.indices)
        self.epochs += 1
        yield [self.epochs]  # fewer samples than ranks
        for parity in (0, 1):
            group = [index for index in self.indices if index % 2 == parity]
            yield from (
                group[i : i + self.batch_size] for i in range(0, len(group), self.batch_size)
            )


class Sampled(Faulty):
    @dataclass
    class Options(Faulty.Options):
        sampler: str = "grouped"

    def build_model(self):
        model = super().build_model()
        model.pooled[2] = nn.Identity()  # torch cannot normalise one value
        return model

    def build_sampler(self, dataset):
        if self.options.sampler == "grouped":
            return Grouped(len(dataset), self.config.train.batch_size)
        self.weighted = data.WeightedRandomSampler([1.0] * len(dataset), 32)
        return self.weighted

    @staticmethod
    def collate(samples, split, epoch):
        images, masks, indices = data.default_collate(samples)
        gain = 1 + epoch / 10 + random.random() / 10 if split == "train" else 1
        return images * gain, masks, indices

    def on_step_end(self):
        super().on_step_end()
        if self.step == 5 and self.options.sampler == "weighted":  # in mid-epoch
            self.weighted.weights = torch.tensor([1.0] * 3 + [0.0] * 23)

    def compute_losses(self, model, batch):
        with Path(f"seen-{self.rank}.jsonl").open("a") as file:
            print(json.dumps([self.step, batch[2].tolist()]), file=file)
        return super().compute_losses(model, batch)


class Frames(data.Dataset):
    """The clips' frames are interleaved. A frame is [clip, time, a random number]."""

    def __init__(self, faults=(), split="train"):
        self.frames = [(c, t) for t in range(max(LENGTHS)) for c, n in enumerate(LENGTHS) if t < n]
        self.faults, self.split = faults, split

    def __len__(self):
        return len(self.frames)

    def __getitem__(self, index):
        list(strike(self.faults, "sample" if self.split == "train" else "val", index))
        return torch.tensor([*self.frames[index], random.random()], dtype=torch.float64)


class Cell(nn.Module):
    def __init__(self, norm):
        super().__init__()
        torch.manual_seed(0)
        self.read = nn.Linear(3, 4)
        self.norm = nn.BatchNorm1d(2) if norm else nn.Identity()
        self.cell, self.head = nn.Linear(4, 4), nn.Linear(4, 1)
        self.double()

    def forward(self, frames, memory):
        memory = (self.norm(self.read(frames).view(-1, 2, 2)).flatten(1) + self.cell(memory)).tanh()
        return (self.head(memory)[:, 0] - frames[:, 1]).square().mean(), memory


class Recurrent(Trainer):
    """Beside its memory, each slot carries the frames that it has seen, and checks them."""

    @dataclass
    class Options(Faulty.Options):
        norm: bool = False
        ballast: int = 0

    def build_model(self):
        return Cell(self.options.norm)

    def build_dataset(self, split):
        frames = Frames(self.options.faults, split)
        return Sequences(frames, [f"clip {clip}" for clip, _ in frames.frames])

    def run(self, model, frames):
        blank = {"memory": frames.new_zeros(4), "seen": []}
        states = [state or blank for state in self.carried()]
        loss, memory = model(frames, torch.stack([state["memory"] for state in states]))
        seen = [[*state["seen"], f] for state, f in zip(states, frames.tolist(), strict=True)]
        ballast = torch.full((self.options.ballast,), self.rank)
        self.carry(
            [{"memory": m, "seen": s, "more": ballast} for m, s in zip(memory, seen, strict=True)]
        )
        return loss, seen

    def compute_losses(self, model, frames):
        loss, seen = self.run(model, frames)
        with Path(f"seen-{self.rank}.jsonl").open("a") as file:
            print(json.dumps([self.step, seen]), file=file)
        is_nan = "nan" in list(strike(self.options.faults, "step", self.step, self.rank))
        return loss * float("nan") if is_nan else loss

    def eval_batch(self, model, frames):
        loss, seen = self.run(model, frames)
        return {"loss": loss * len(frames), "seen": [[frame[:2] for frame in s] for s in seen]}

    def summarize(self, totals):
        Path("scored.json").write_text(json.dumps(totals["seen"]))
        return {"loss": totals["loss"] / len(totals["seen"])}


class Misplaced(Recurrent):
    """It keeps the memory in the model, by the place in the rank's batch."""

    def build_dataset(self, split):
        return super().build_dataset(split) if split == "train" else None

    def compute_losses(self, model, frames):
        memory = getattr(model, "memory", ())
        memory = memory if len(memory) == len(frames) else frames.new_zeros(len(frames), 4)
        loss, memory = model(frames, memory * (frames[:, 1:2] > 0))
        model.memory = memory.detach()
        return loss


def seen_by_step(space):
    """What all ranks were given at each step, in the order of the slots."""
    steps = {}
    for file in sorted(space.folder.glob("seen-*.jsonl")):
        for step, seen in map(json.loads, file.read_text().splitlines()):
            steps.setdefault(step, []).extend(seen)
    return [steps.get(step, []) for step in range(max(steps) + 1)]


class Damping(Callback):
    factor = 1.0

    def on_before_optimizer_step(self, trainer):
        self.factor *= 0.9 + random.random() / 10
        trainer.model.head.weight.grad *= self.factor


class Everyday(Sampled):
    """For tests/project/everyday-1, whose stored run needs it as it is."""

    def build_optimizer(self, model):
        first = torch.optim.SGD(model.backbone.parameters(), lr=0.01, momentum=0.9)
        return {"backbone": first, "head": torch.optim.AdamW(model.head.parameters(), lr=0.01)}

    def build_callbacks(self):
        return [Damping()]
