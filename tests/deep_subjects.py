"""Trainers for GPU tests: one deep enough to fill a launch queue, and one with odd layers."""

import contextlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from subjects import Faulty, Net, is_rare
from torch import nn
from torch.utils.checkpoint import checkpoint

from robusttrain import Summed
from robusttrain.distributed import nccl

DEPTH = 10


class Block(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.conv = nn.Conv2d(6, 6, 1, bias=False)
        self.norm = nn.BatchNorm2d(6, **options)

    def forward(self, features):
        return features + self.norm(self.conv(features)).tanh() / 4


class Heavy(nn.Module):
    """Larger than DDP's first bucket (1 MiB), so the next parameters go in a second one."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(6, 1, 1, 22_000))

    def forward(self, features):
        return features + self.weight.mean(-1)


class DeepNet(Net):
    def __init__(self):
        super().__init__()
        self.backbone.extend([*(Block() for _ in range(DEPTH // 2)), Heavy()])
        self.backbone.extend(Block() for _ in range(DEPTH // 2))


class Deep(Faulty):
    """Faults can also be injected before the forward pass, and during the backward pass."""

    def build_model(self):
        torch.manual_seed(5)
        return DeepNet().double()

    def compute_losses(self, model, batch):
        for action in self.due("forward"):
            if action == "extra_norm":
                model.backbone(batch[0])  # the early pass of one rank
            elif action == "own_sum":
                dist.all_reduce(torch.ones(1, device=self.device))  # the stray on the GPU
            elif action == "bad_label":
                nn.functional.cross_entropy(batch[0], batch[1] * 0 + 9)  # the bad label
            elif action == "cublas":  # how a failed kernel shows if cuBLAS is the first to notice
                with contextlib.suppress(RuntimeError):
                    torch.cuda.synchronize()
                raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")
            elif action == "bad_launch":  # raised at once, and the GPU stays usable
                raise RuntimeError("CUDA error: invalid configuration argument")
            elif action == "dead_link":
                os.environ["SIM_LATENCY_MS"] = "3600000"
            elif action == "huge" and len(batch[0]) > 2:
                torch.empty(2**50, dtype=torch.uint8, device=self.device)
        hook = model.backbone[-1].register_forward_hook(self.watch_backward)
        losses = super().compute_losses(model, batch)
        hook.remove()
        return losses

    def watch_backward(self, module, inputs, output):
        output.register_hook(self.in_backward)

    def in_backward(self, gradient):
        if "abort" in self.due("backward"):
            nccl.abort_all()
            self.due("aborted")


class OddNet(Net):
    def __init__(self):
        super().__init__()
        options = {"affine": False}, {"track_running_stats": False}, {"momentum": None}
        self.early = nn.BatchNorm2d(3)
        self.blocks = nn.Sequential(*(Block(**option) for option in options))
        self.heavy = Heavy()
        self.rare_gain = nn.ParameterList([torch.ones(())])
        self.repeated = Block()
        self.of_some = nn.BatchNorm1d(6)
        self.for_some = Block()
        self.for_none = Block()


class Odd(Faulty):
    """Every rank runs the same layers, but the autograd graph of its loss differs."""

    def build_model(self):
        torch.manual_seed(5)
        return OddNet().double()

    def compute_losses(self, model, batch):
        images, _, indices = batch
        rare = is_rare(indices)
        features = model.blocks[:2](model.backbone(model.early(images)))
        # On a rank with a rare sample, this makes the first bucket ready one layer later.
        gain = model.rare_gain[0] * 1 if rare.any() else None
        features = model.heavy(model.blocks[2](features))
        features = checkpoint(model.repeated, features, use_reentrant=False)
        features[:, :2].mul_(2)  # in place on a view, which makes nodes out of order
        pixels = model.of_some(features[rare].movedim(1, -1).flatten(0, 2))  # often empty
        branch = model.for_some(features)
        model.for_none(features)
        losses = {"size": (model.head(features) - images).square().mean()}
        if rare.any():
            total = (pixels.sin().sum() + branch[rare].square().sum()) * gain / 200
            losses["rare"] = Summed(total, per="rare")
        return losses


class Counted(Faulty):
    """Writes the launches and host syncs of step 5. The model is a chain of BatchNorm layers."""

    @dataclass
    class Options(Faulty.Options):
        layers: int = 1

    def build_model(self):
        layers = (nn.BatchNorm2d(3) for _ in range(self.options.layers))
        return nn.Sequential(nn.Conv2d(3, 3, 1), *layers).double()

    def compute_losses(self, model, batch):
        return model(batch[0]).square().mean()

    def on_step_end(self):
        from simulator import device

        if self.step == 5:
            counts = {"launches": device.launches.total(), "syncs": dict(device.syncs)}
            Path(f"counts-{self.rank}.json").write_text(json.dumps(counts))
        device.launches.clear()
        device.syncs.clear()
