"""A trainer with callbacks, every hook, two optimizers and an mmdetection-style loss dict."""

import os
import signal
from dataclasses import dataclass, field
from pathlib import Path

import torch
from subjects import strike
from torch import nn
from torch.nn import functional as F

from robusttrain import Callback, Trainer

CONFIG = """\
trainer: with_hooks:Project
run: {dir: run, devices: 2}
train: {steps: 12, batch_size: 8, precision: fp32}
optim: {clip_norm: 0.5, ema_decay: 0.5}
eval: {every_steps: 4}
data: {workers: 0, shuffle: false}
log: {every_steps: 1, tensorboard: false, report: false}
"""
LAST_STEP = 10  # the step before it asks to stop


def new_model():
    torch.manual_seed(0)
    model = nn.Sequential()
    model.body, model.act, model.head = nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)
    model.register_buffer("revisions", torch.zeros((), dtype=torch.int64))
    return model.double()


def new_data(size):
    x = torch.randn(size, 4, generator=torch.Generator().manual_seed(size), dtype=torch.float64)
    return torch.utils.data.TensorDataset(x, (x.sum(1) > 0).long(), torch.arange(size))


def new_optimizers(model):
    return {
        "body": torch.optim.SGD(model.body.parameters(), lr=0.1, momentum=0.9),
        "head": torch.optim.Adam(model.head.parameters(), lr=0.01),
    }


def new_schedulers(optimizers):
    return [
        torch.optim.lr_scheduler.LinearLR(optimizers["body"], 1.0, 0.1, 12),
        torch.optim.lr_scheduler.CosineAnnealingLR(optimizers["head"], 12),
    ]


def entries(model, batch):
    x, labels, indices = batch
    logits, is_rare = model(x), indices % 8 == 0
    return {
        "loss_cls": F.cross_entropy(logits, labels, reduction="none"),
        "loss_levels": [logits.square() / 10, logits.abs().mean() / 10],
        # A constant on a rank without such a sample.
        "kl": (logits[:, 0].exp() * is_rare).mean() if is_rare.any() else torch.zeros(()),
        "decode.acc_seg": (logits.argmax(1) == labels).double().mean().reshape(1) * 100,
        "positives": labels.double().mean(),
    }


class Count(Callback):
    """Counts the calls of each hook, `by` at a time."""

    def __init__(self, by):
        self.by, self.calls = by, {}

    def add(self, hook):
        self.calls[hook] = self.calls.get(hook, 0) + self.by

    def on_train_start(self, trainer):
        self.add("train_start")

    def on_epoch_start(self, trainer, epoch):
        self.add("epoch_start")

    def on_before_optimizer_step(self, trainer):
        self.add("before_optimizer_step")

    def on_step_end(self, trainer):
        self.add("step_end")

    def on_eval_start(self, trainer):
        self.add("eval_start")

    def on_eval_end(self, trainer, metrics):
        self.add("eval_end")

    def on_train_end(self, trainer):
        self.add("train_end")


class Hidden(Callback):
    """Its state is out of reach in a closure, and exists only once training has started."""

    def __init__(self, by):
        self.by = by

    def on_train_start(self, trainer):
        self.file = open(f"steps-{trainer.rank}.txt", "a")  # noqa: SIM115
        box = {}
        self.box = lambda: box

    def on_step_end(self, trainer):
        self.box()["sum"] = self.box().get("sum", 0) + self.by * (trainer.rank + 1)
        print(trainer.step, file=self.file, flush=True)

    def on_save_state(self, trainer):
        return self.box()

    def on_load_state(self, trainer, state):
        self.box().update(state)


class Surgery(Callback):
    """Changes the model in every hook that may."""

    def on_train_start(self, trainer):
        trainer.model.head.weight.data /= 2
        trainer.model.act.register_forward_hook(lambda module, inputs, output: output + 0.25)
        self.group = trainer.optimizer["head"].param_groups[0]  # a resume must not replace it

    def on_before_optimizer_step(self, trainer):
        trainer.model.body.weight.grad[0] = 0
        trainer.model.head.weight.grad *= 3
        trainer.model.revisions += 1
        self.group["eps"] *= 2

    def on_eval_start(self, trainer):
        trainer.model.body.weight.data *= 2

    def on_eval_end(self, trainer, metrics):
        trainer.model.body.weight.data /= 2

    def on_train_end(self, trainer):
        trainer.model.head.bias.data += 1


class Faults(Callback):
    """The last callback, so that the others have had their effects."""

    def due(self, trainer, where):
        for action in strike(trainer.options.faults, where, trainer.step, trainer.rank):
            if action == "nan":
                trainer.model.head.bias.grad[0] = float("nan")
            elif action == "drift":
                trainer.model.head.bias.grad += 1
            elif action == "stop":
                trainer.request_stop("enough")
            elif action == "stop_and_die":
                trainer.request_stop("enough")
                os.kill(os.getpid(), signal.SIGKILL)

    def on_train_start(self, trainer):
        self.due(trainer, "train_start")

    def on_epoch_start(self, trainer, epoch):
        self.due(trainer, "epoch_start")

    def on_before_optimizer_step(self, trainer):
        self.due(trainer, "gradients")

    def on_step_end(self, trainer):
        self.due(trainer, "step_end")

    def on_eval_start(self, trainer):
        self.due(trainer, "eval_start")

    def on_eval_end(self, trainer, metrics):
        self.due(trainer, "eval_end")

    def on_train_end(self, trainer):
        self.due(trainer, "train_end")
        counts = [one.calls for one in trainer.callbacks if isinstance(one, Count)]
        sums = [one.box() for one in trainer.callbacks if isinstance(one, Hidden)]
        Path(f"state-{trainer.rank}.txt").write_text(repr([counts, sums]))


class Project(Trainer):
    @dataclass
    class Options:
        faults: list[str] = field(default_factory=list)

    def build_model(self):
        return new_model()

    def build_dataset(self, split):
        return new_data(32 if split == "train" else 16)

    def build_optimizer(self, model):
        return new_optimizers(model)

    def build_scheduler(self, optimizer, total_steps):
        return new_schedulers(optimizer)

    def build_callbacks(self):
        self.callbacks = [Count(1), Count(100), Hidden(1), Hidden(100), Surgery(), Faults()]
        return self.callbacks

    def compute_losses(self, model, batch):
        self.callbacks[-1].due(self, "step" if model.training else "eval")
        return entries(model, batch)


class OnlyOnRankZero(Project):
    def build_callbacks(self):
        return [Count(1)] * (self.rank == 0)
