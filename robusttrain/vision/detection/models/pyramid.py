"""Any timm backbone's features at strides 8, 16 and 32, and a feature pyramid on them."""

from functools import partial

import torch
from timm import create_model, is_model
from torch import nn
from torchvision.ops import FeaturePyramidNetwork
from torchvision.ops.feature_pyramid_network import ExtraFPNBlock

from robusttrain.errors import ConfigError
from robusttrain.vision.detection.models.anchors import STRIDES


class TimmFeatures(nn.Module):
    def __init__(self, architecture: str) -> None:
        super().__init__()
        self.body, self._levels, self.channels = _feature_extractor(architecture)

    def forward(self, pixels: torch.Tensor) -> list[torch.Tensor]:
        features = self.body(pixels)
        return [features[level] for level in self._levels]


class TimmPyramid(nn.Module):
    def __init__(self, architecture: str, width: int, extra_levels: ExtraFPNBlock) -> None:
        super().__init__()
        self.body, self._levels, channels = _feature_extractor(architecture)
        # Without the norm, the level with the largest activations dominates early training.
        self.fpn = FeaturePyramidNetwork(channels, width, extra_levels, partial(nn.GroupNorm, 16))
        self.out_channels = width

    def forward(self, pixels: torch.Tensor) -> dict[str, torch.Tensor]:
        features = self.body(pixels)
        return self.fpn({str(place): features[level] for place, level in enumerate(self._levels)})


def _feature_extractor(architecture: str) -> tuple[nn.Module, list[int], list[int]]:
    advice = "Choose a convolutional one, such as resnet18, resnet50 or convnext_tiny."
    if ":" in architecture or not is_model(architecture):
        raise ConfigError(f"options.backbone: timm has no model {architecture!r}. {advice}")
    height, width = 64, 96
    try:
        body = create_model(architecture, features_only=True)
        with torch.no_grad():
            features = body.eval()(torch.zeros(1, 3, height, width))
    except (RuntimeError, AssertionError, AttributeError, TypeError, ValueError) as error:
        raise ConfigError(
            f"options.backbone: {architecture} gives no feature maps for images of any size "
            f"({error}). {advice}"
        ) from None
    last_of_size = {tuple(level.shape[2:]): index for index, level in enumerate(features)}
    wanted = [(height // stride, width // stride) for stride in STRIDES[:3]]
    if not all(size in last_of_size for size in wanted):
        raise ConfigError(
            f"options.backbone: {architecture} has no features at strides 8, 16 and 32. {advice}"
        )
    levels = [last_of_size[size] for size in wanted]
    return body.train(), levels, [features[level].shape[1] for level in levels]
