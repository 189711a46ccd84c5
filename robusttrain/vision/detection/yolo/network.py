"""The layers: a CSP backbone, a PAN neck, and a head that all levels share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

STRIDES = (8, 16, 32)
_INITIAL_SCORE = 0.01  # of all classes together


@dataclass(frozen=True)
class Dimensions:
    """Weights files store these numbers, so a size can be changed without breaking them."""

    channels: Sequence[int]  # at strides 2 to 32
    blocks: Sequence[int]  # at strides 4 to 32
    neck_blocks: int
    head_width: int


SIZES = {
    "nano": Dimensions((16, 32, 64, 128, 256), (1, 2, 2, 1), 1, 64),
    "tiny": Dimensions((24, 48, 96, 192, 384), (1, 2, 2, 1), 1, 96),
    "small": Dimensions((32, 64, 128, 256, 512), (1, 2, 2, 1), 1, 128),
    "medium": Dimensions((48, 96, 192, 384, 640), (2, 4, 4, 2), 2, 192),
    "large": Dimensions((64, 128, 256, 512, 768), (3, 6, 6, 3), 3, 256),
}


class ConvBlock(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        self.norm = nn.BatchNorm2d(outputs, eps=1e-3)
        self.act = nn.SiLU()  # in place, it would copy its input for the backward pass
        # Nearer to what a new convolution gives than the usual 1, with which the signal would fade
        # away in the first evaluations, and all cells would tie.
        self.norm.running_var = torch.full((outputs,), 0.25)


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.second = ConvBlock(channels, channels, 3), ConvBlock(channels, channels, 3)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.second(self.first(features))


class CSPLayer(nn.Module):
    """Half of the channels pass through the blocks, and the other half go around them."""

    def __init__(self, inputs: int, outputs: int, blocks: int) -> None:
        super().__init__()
        self.split = ConvBlock(inputs, outputs)
        self.blocks = nn.Sequential(*(Residual(outputs // 2) for _ in range(blocks)))
        self.merge = ConvBlock(outputs, outputs)

    def forward(self, features: Tensor) -> Tensor:
        around, through = self.split(features).chunk(2, 1)
        return self.merge(torch.cat([around, self.blocks(through)], 1))


class PyramidPooling(nn.Module):
    """Spatial pyramid pooling over 5, 9 and 13 cells, as three pools of 5."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.reduce = ConvBlock(channels, channels // 2)
        self.merge = ConvBlock(2 * channels, channels)

    def forward(self, features: Tensor) -> Tensor:
        pooled = [self.reduce(features)]
        for _ in range(3):
            pooled.append(functional.max_pool2d(pooled[-1], 5, 1, 2))
        return self.merge(torch.cat(pooled, 1))


class CSPBackbone(nn.Module):
    def __init__(self, size: Dimensions) -> None:
        super().__init__()
        self.stem = ConvBlock(3, size.channels[0], 3, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(ConvBlock(inputs, outputs, 3, 2), CSPLayer(outputs, outputs, blocks))
            for inputs, outputs, blocks in zip(
                size.channels[:-1], size.channels[1:], size.blocks, strict=True
            )
        )
        self.channels = list(size.channels[2:])

    def forward(self, pixels: Tensor) -> list[Tensor]:
        levels = [self.stem(pixels)]
        for stage in self.stages:
            levels.append(stage(levels[-1]))
        return levels[2:]


class PANNeck(nn.Module):
    """Context flows from the coarsest level to the finest, and then detail flows back."""

    def __init__(self, inputs: Sequence[int], size: Dimensions) -> None:
        super().__init__()
        (fine, middle, coarse), blocks = size.channels[2:], size.neck_blocks
        self.adapt = nn.Identity() if inputs[2] == coarse else ConvBlock(inputs[2], coarse)
        self.pooling = PyramidPooling(coarse)
        self.top_down = nn.ModuleList(
            [
                CSPLayer(coarse + inputs[1], middle, blocks),
                CSPLayer(middle + inputs[0], fine, blocks),
            ]
        )
        self.downsample = nn.ModuleList(ConvBlock(each, each, 3, 2) for each in (fine, middle))
        self.bottom_up = nn.ModuleList(
            [CSPLayer(fine + middle, middle, blocks), CSPLayer(middle + coarse, coarse, blocks)]
        )

    def forward(self, levels: Sequence[Tensor]) -> list[Tensor]:
        downward = [self.pooling(self.adapt(levels[2]))]
        for layer, level in zip(self.top_down, (levels[1], levels[0]), strict=True):
            enlarged = functional.interpolate(downward[-1], scale_factor=2.0)
            downward.append(layer(torch.cat([enlarged, level], 1)))
        upward = [downward.pop()]
        for shrink, layer in zip(self.downsample, self.bottom_up, strict=True):
            upward.append(layer(torch.cat([shrink(upward[-1]), downward.pop()], 1)))
        return upward


class Head(nn.Module):
    """As in RTMDet, the levels share their convolutions and keep their own BatchNorm. So objects
    of one size teach the levels for the other sizes too."""

    def __init__(self, size: Dimensions, classes: int) -> None:
        super().__init__()
        width = size.head_width
        self.inputs = nn.ModuleList(ConvBlock(each, width) for each in size.channels[2:])
        self.class_towers, self.box_towers = _shared_towers(width), _shared_towers(width)
        self.classes, self.boxes = nn.Conv2d(width, classes, 1), nn.Conv2d(width, 4, 1)
        for layer in (self.classes, self.boxes):
            nn.init.normal_(layer.weight, std=0.01)
        assert self.classes.bias is not None and self.boxes.bias is not None
        nn.init.constant_(self.classes.bias, -math.log(classes / _INITIAL_SCORE - 1))
        nn.init.zeros_(self.boxes.bias)

    def forward(self, levels: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Each level's class logits and raw boxes, both [images, channels, rows, columns]."""
        parts = zip(levels, self.inputs, self.class_towers, self.box_towers, strict=True)
        outputs = []
        for level, project, class_tower, box_tower in parts:
            features = project(level)
            outputs.append((self.classes(class_tower(features)), self.boxes(box_tower(features))))
        return outputs


def _shared_towers(width: int) -> nn.ModuleList:
    towers = [[ConvBlock(width, width, 3) for _ in range(2)] for _ in STRIDES]
    for tower in towers[1:]:
        for block, first in zip(tower, towers[0], strict=True):
            block.conv.weight = first.conv.weight
    return nn.ModuleList(nn.Sequential(*tower) for tower in towers)
