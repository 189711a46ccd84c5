"""DeepLabV3+ (Chen et al., 2018) with separable convolutions, on a dilated timm backbone."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from robusttrain.checkpoint.class_heads import Heads, KnowsHeads, Rows, rows_of
from robusttrain.vision.segmentation.backbone import build_backbone

_WIDTH = 256
_SKIP_WIDTH = 48
_ATROUS_RATES = {16: (6, 12, 18), 8: (12, 24, 36)}


class DeepLabV3Plus(nn.Module, KnowsHeads):
    """From RGB images [N, 3, H, W] in 0 to 255, of any size, to logits [N, classes, H, W].

    `pretrained` is true for the hub's backbone weights, or a file. `decoder=False` is DeepLabV3.
    There is no dropout, whose masks would depend on how a batch is split over devices.
    """

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(
        self,
        num_classes: int,
        backbone: str = "resnet18",
        output_stride: int = 16,
        decoder: bool = True,
        pretrained: bool | str = False,
    ) -> None:
        super().__init__()
        self.output_stride = output_stride
        self.backbone = build_backbone(backbone, output_stride, pretrained)
        features = self.backbone.feature_info
        self._skip_level = max(at for at, stride in enumerate(features.reduction()) if stride == 4)
        channels = features.channels()
        self.aspp = _ASPP(channels[-1], _ATROUS_RATES[output_stride])
        self.decoder = _Decoder(channels[self._skip_level]) if decoder else None
        self.classifier = nn.Conv2d(_WIDTH, num_classes, 1)
        statistics = {key: list(self.backbone.pretrained_cfg[key]) for key in ("mean", "std")}
        self.normalise_with(**statistics)
        self._arguments = {"backbone": backbone, "output_stride": output_stride, "decoder": decoder}

    def normalise_with(self, mean: list[float], std: list[float]) -> None:
        self._statistics = {"mean": mean, "std": std}
        for name, values in self._statistics.items():
            self.register_buffer(name, 255 * torch.tensor(values).view(3, 1, 1), persistent=False)

    def describe(self) -> dict[str, Any]:
        return {"model": self._arguments, **self._statistics}

    def class_heads(self) -> Heads | None:
        if not isinstance(self.classifier, nn.Conv2d):  # the user has replaced it
            return None
        size = self.classifier.out_channels
        return Heads(rows_of(self, {"classifier": Rows()}), size, range(size))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        height, width = images.shape[-2:]
        pixels = (images.to(self.mean.dtype) - self.mean) / self.std
        # Pad to a multiple of the stride, so that upsampling keeps the pixels aligned.
        pixels = F.pad(pixels, (0, -width % self.output_stride, 0, -height % self.output_stride))
        features = self.backbone(pixels)
        context = self.aspp(features[-1])
        if self.decoder is not None:
            context = self.decoder(context, features[self._skip_level])
        return _resized(self.classifier(context), pixels)[..., :height, :width]


class _ASPP(nn.Module):
    def __init__(self, channels: int, rates: tuple[int, ...]) -> None:
        super().__init__()
        atrous = [_separable(channels, _WIDTH, rate) for rate in rates]
        for branch in atrous:
            # On small crops the kernel's outer weights see only padding and never train. They
            # start at zero, so that they add no noise on a larger image.
            nn.init.dirac_(branch.get_parameter("0.weight"), groups=channels)
        self.branches = nn.ModuleList([_pointwise(channels, _WIDTH), *atrous])
        # No BatchNorm here: it would see one value per image, and fail on a batch of one.
        self.image_pooling = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(channels, _WIDTH, 1), nn.ReLU()
        )
        self.project = _pointwise(_WIDTH * (len(rates) + 2), _WIDTH)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        views = [branch(features) for branch in self.branches]
        pooled = torch.zeros_like(views[0]) + self.image_pooling(features)  # keeps the layout
        return self.project(torch.cat([*views, pooled], dim=1))


class _Decoder(nn.Module):
    def __init__(self, skip_channels: int) -> None:
        super().__init__()
        self.skip = _pointwise(skip_channels, _SKIP_WIDTH)
        self.refine = nn.Sequential(
            _separable(_WIDTH + _SKIP_WIDTH, _WIDTH), _separable(_WIDTH, _WIDTH)
        )

    def forward(self, context: torch.Tensor, detail: torch.Tensor) -> torch.Tensor:
        return self.refine(torch.cat([_resized(context, detail), self.skip(detail)], dim=1))


class _Depthwise(nn.Conv2d):
    def forward(self, features: torch.Tensor) -> torch.Tensor:
        if self.training and self.dilation[0] >= max(features.shape[-2:]):
            # Only the kernel's centre is inside the image. On a CPU, this is much faster.
            return features * self.weight[:, :, 1, 1, None].to(features.dtype)
        return super().forward(features)


def _pointwise(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)
    )


def _separable(inputs: int, outputs: int, rate: int = 1) -> nn.Sequential:
    depthwise = _Depthwise(
        inputs, inputs, 3, padding=rate, dilation=rate, groups=inputs, bias=False
    )
    return nn.Sequential(depthwise, *_pointwise(inputs, outputs))


def _resized(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return F.interpolate(tensor, like.shape[-2:], mode="bilinear", align_corners=False)
