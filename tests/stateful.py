"""Trainers with more kinds of state than tests/cases.py has. Each must resume exactly."""

import copy
import enum
import io
import itertools
import random
import statistics
from collections import defaultdict, deque
from dataclasses import dataclass

import cases
import numpy as np
import torch
from cases import Base, Images
from subjects import strike
from torch import nn
from torch.utils.data import Subset


class Scale:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, image):
        return image * self.factor


class Transformed(Images):
    def __init__(self, size):
        super().__init__(size)
        self.transforms = [Scale(2.0), Scale(0.75)]
        self.order = list(range(size))
        self.weights = np.ones((size, 4096))

    def augment(self, image, index):
        for transform in self.transforms:
            image = transform(image)
        return image * self.weights[index, 0] + self.order[index] / 50


class OnTransformed(Base):
    def training_set(self):
        return Transformed(32)


class Modes(Base):
    def layers(self):
        return [*super().layers(), nn.Dropout(0.1)]

    def on_step_end(self):
        if self.step == 3:
            self.model[1].eval()
            self.model[4].p = 0.4


class Stage(enum.Enum):
    EARLY, LATE = 1, 3


@dataclass(slots=True)
class Slotted:
    weight: float = 1.0


class Containers(Base):
    def build_model(self):
        self.recent, self.counts, self.seen = deque(maxlen=3), defaultdict(int), set()
        self.history, self.stage, self.slotted, self.gone = [0.0] * 70, Stage.EARLY, Slotted(), 2
        return super().build_model()

    def losses(self, model, images, masks):
        loss = super().losses(model, images, masks)
        self.recent.append(loss.detach())
        self.history.append(np.float32(loss.item()))
        self.counts[self.step % 3] += 1
        self.seen.add(self.step % 7)
        numbers = sum(self.recent) + float(sum(self.history)) + self.counts[0] + len(self.seen)
        return loss * (numbers + self.stage.value + self.slotted.weight + vars(self).get("gone", 0))

    def on_eval_end(self, metrics):
        self.stage, self.slotted.weight = Stage.LATE, metrics["val/accuracy"]
        vars(self).pop("gone", None)


class Generators(Base):
    def build_model(self):
        self.generators = np.random.default_rng(1), np.random.RandomState(2), random.Random(3)
        self.noise = torch.Generator().manual_seed(4)
        return super().build_model()

    def losses(self, model, images, masks):
        shift = sum(one.random() for one in self.generators) + torch.rand((), generator=self.noise)
        return super().losses(model, images + shift, masks)


class TeacherByData(cases.Teacher):
    def on_step_end(self):
        for slow, fast in zip(self.teacher.parameters(), self.model.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.1)


class TeacherOfEachEpoch(cases.Teacher):
    def on_epoch_start(self, epoch):
        if epoch in (1, 2):
            self.teacher = copy.deepcopy(self.model).eval().requires_grad_(False)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()), persistent=False)
        self.mean = 0.0

    def forward(self, x):
        if self.training:
            self.calls += 1
            self.mean = 0.9 * self.mean + x.mean().item()
            if not hasattr(self, "first") and self.calls == 2:
                self.register_buffer("first", x.detach().mean())
        return x + self.calls / 20 + self.mean + getattr(self, "first", 0)


class InModules(Base):
    def layers(self):
        return [Counter(), *super().layers()]


class NewTransform(OnTransformed):
    switched = False

    def on_epoch_start(self, epoch):
        if epoch >= 1 and not self.switched:
            self.switched = True
            self.data.transforms = [Scale(0.5), lambda image: image + 1]
        if epoch == 2:
            self.data.transforms.append(Scale(1.5))


class FromTheStateOfThen(OnTransformed):
    strength = 1.0

    def on_epoch_start(self, epoch):
        if epoch == 1:
            strength = self.strength
            self.data.transforms = [lambda image: image * strength]
            self.model[0].weight.register_hook(lambda gradient: gradient.clamp(min=0))

    def on_step_end(self):
        self.strength += 0.125
        self.config.optim.clip_norm = 0.1 if self.step == 2 else self.config.optim.clip_norm


class ChosenTransform(OnTransformed):
    def build_model(self):
        self.weak = Scale(1.0)
        return super().build_model()

    def on_eval_end(self, metrics):
        self.data.transforms[0] = self.weak
        self.data.transforms[1].factor += 0.25


class Reweighted(OnTransformed):
    def on_epoch_start(self, epoch):
        random.shuffle(self.data.order)

    def on_step_end(self):
        if self.step > 4:
            self.data.weights[self.step] *= 2


class Aliased(OnTransformed):
    def build_model(self):
        self.order = list(range(32, 64))
        return super().build_model()

    def on_step_end(self):
        if self.step == 1:
            self.data.order = self.order
        self.order.reverse()


class NewGroup(Base):
    def build_optimizer(self, model):
        self.optimizer = torch.optim.Adam(model[3].parameters(), self.config.optim.lr)
        self.plan = [0, 1, 1]
        return self.optimizer

    def build_scheduler(self, optimizer, total_steps):
        return None

    def on_epoch_start(self, epoch):
        if self.plan and self.plan.pop(0):
            self.model.append(nn.Conv2d(2, 2, 1).double())
            self.optimizer.add_param_group({"params": self.model[-1].parameters()})
        self.optimizer.param_groups[0]["lr"] *= 0.5


class ForwardHook(Base):
    def on_epoch_start(self, epoch):
        if epoch == 1:
            self.model[2].register_forward_hook(lambda module, inputs, output: output * 2)


class InBackward(Base):
    total = 1.0

    def losses(self, model, images, masks):
        logits = model(images)
        logits.register_hook(self.note)
        return nn.functional.cross_entropy(logits * self.total, masks)

    def note(self, gradient):
        self.total += gradient.abs().sum().item() / 10


class LazySetUp(Base):
    is_ready = has_file = False

    def losses(self, model, images, masks):
        if not self.is_ready:
            self.criterion, self.is_ready = nn.CrossEntropyLoss(label_smoothing=0.1), True
            model[2].register_forward_hook(lambda module, inputs, output: output * 2)
        return self.criterion(model(images), masks)

    def on_step_end(self):
        if not self.has_file:
            self.file, self.has_file = io.StringIO(), True
        self.file.write("step")


class Histories(Base):
    def build_model(self):
        self.rows, self.by_sample = {"train": [], "count": 0}, dict.fromkeys(range(600), 0.0)
        self.meters, self.level = defaultdict(lambda: Scale(1.0)), 1.0
        return super().build_model()

    def losses(self, model, images, masks):
        loss = super().losses(model, images, masks)
        self.rows["train"] += [{"loss": loss.item()} for _ in range(150)]
        self.rows["count"] += 1
        self.by_sample[self.step % 7] += loss.item()
        self.meters[self.step % 2].factor += loss.item()
        numbers = self.rows["count"] + sum(self.by_sample.values()) + self.meters[0].factor
        return loss * (numbers + self.level)

    def on_epoch_start(self, epoch):
        if epoch:
            self.level = statistics.mean(row["loss"] for row in self.rows["train"])
            self.rows["train"].clear()


class Records(Images):
    def __init__(self, size):
        super().__init__(size)
        self.records = [Scale(1.0) for _ in range(600)]
        self.active = Images(size)

    def augment(self, image, index):
        return self.records[index](image) + self.active[index][0]


class Mining(Base):
    """What the hook stores comes from the weights of that time."""

    def training_set(self):
        return Records(32)

    def on_epoch_start(self, epoch):
        weights = self.model[0].weight.flatten()[:32]
        self.data.records[epoch].factor = weights[0].item()
        self.data.active = Subset(Images(32), weights.argsort().tolist())


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("expanded", torch.linspace(0, 1, 8).double().expand(8, 8))
        self.register_buffer("grid", torch.zeros(1))

    def forward(self, x):
        self.sparse = torch.eye(4).to_sparse()
        if not self.training:
            self.grid = torch.linspace(0, 1, 8)
        return x + self.expanded


class OddModules(Base):
    def layers(self):
        return [Awkward(), torch.jit.script(nn.BatchNorm2d(3)), *super().layers()]

    @torch.inference_mode()
    def eval_batch(self, model, batch):
        return super().eval_batch(model, batch)

    def on_step_end(self):
        if self.step == 5:
            self.model[1].eval()


class DeepTeacher(TeacherByData):
    """It has too many tensors to copy at every step."""

    def layers(self):
        return [*super().layers(), *(nn.Conv2d(2, 2, 1) for _ in range(20))]


class Bank(Base):
    def build_model(self):
        self.bank = torch.zeros(5_000_000)
        return super().build_model()

    def losses(self, model, images, masks):
        self.bank[self.step] = images.mean()
        return super().losses(model, images + self.bank[:20].sum(), masks)


class Features(Base):
    def losses(self, model, images, masks):
        self.features = model(images).repeat(100, 1, 1, 1)
        return nn.functional.cross_entropy(self.features[: len(masks)], masks)


class Captured(Base):
    def on_epoch_start(self, epoch):
        scale = self.model[0].weight.norm().item()
        self.scaled = lambda images: images * scale


SHIFT = 0.0


class Shared(Images):
    scale = 1.0

    def augment(self, image, index):
        return image * self.scale + SHIFT


class Globals(Base):
    def training_set(self):
        return Shared(32)

    def on_step_end(self):
        global SHIFT
        if self.step == 6:
            SHIFT, Shared.scale = 0.5, 2.0


class Window(nn.Module):
    """Its buffer has another shape on each rank, and at each step."""

    def __init__(self):
        super().__init__()
        self.register_buffer("kept", torch.zeros(1))

    def forward(self, x):
        means = x.detach().mean((1, 2, 3))
        self.kept = torch.cat([self.kept[-2:], means[means > 0]])
        return x + self.kept.sum()


class Everything(Containers):
    """State of many kinds, some of it each rank's own. `options.faults` strike in hooks too."""

    @dataclass
    class Options:
        faults: tuple[str, ...] = ()

    def layers(self):
        return [Counter(), Window(), *super().layers()]

    def training_set(self):
        return Transformed(32)

    def strike(self, where):
        list(strike(self.options.faults, where, self.step, self.rank))

    def on_epoch_start(self, epoch):
        self.data.transforms = [Scale(1 + epoch / 4), lambda image: image + epoch / 8]
        self.history.append(self.rank)
        self.strike("epoch")

    def on_step_end(self):
        self.slotted.weight += self.rank + 1
        self.strike("hook")

    def eval_batch(self, model, batch):
        self.counts[0] += 1
        self.strike("eval")
        return super().eval_batch(model, batch)

    def on_eval_end(self, metrics):
        super().on_eval_end(metrics)
        self.strike("scored")


class LargeMemory(cases.Memory):
    def losses(self, model, images, masks):
        self.bank = getattr(self, "bank", 0) / 2 + images.repeat(100, 1, 1, 1)
        return super().losses(model, images + self.bank[:4], masks)


class Unsavable(Base):
    def build_model(self):
        self.unlabelled = itertools.cycle([1, 2, 3])
        self.scaler = torch.amp.GradScaler("cpu")
        return super().build_model()

    def losses(self, model, images, masks):
        if not hasattr(self, "meter"):
            self.meter = nn.Dropout()
        self.meter.p = next(self.unlabelled) / 10
        return super().losses(model, images, masks)

    def on_eval_end(self, metrics):
        self.best = copy.deepcopy(self.model)

    def on_step_end(self):
        if self.step == 2:
            self.model[2] = nn.Tanh()


class Tidy(Base):
    """Things that are no state, and must not be named."""

    def build_model(self):
        self.frozen = nn.Conv2d(3, 3, 1).double().requires_grad_(False)
        self.log = open(self.run_dir / "log.txt", "a")  # noqa: SIM115
        model = super().build_model()
        self.weights = list(model.parameters())
        return model

    def losses(self, model, images, masks):
        if not hasattr(self, "criterion"):
            self.criterion = nn.CrossEntropyLoss()
        self.log.write("step\n")
        self.weights = list(self.weights)
        return self.criterion(model(self.frozen(images)), masks)

    def eval_batch(self, model, batch):
        self.evaluator = nn.Softmax(1)
        return super().eval_batch(model, batch)
