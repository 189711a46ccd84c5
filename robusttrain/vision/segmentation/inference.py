"""Predict a mask at the image's own size. Evaluation and `predict` both use this code."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

from robusttrain.vision.tiling import blend_tiles

_LONGEST_SIDE_IN_IMAGE_SIZES = 4
_TILE_OVERLAP = 0.25
_UPSAMPLED_SCORES_AT_ONCE = 2**26


@dataclass(frozen=True)
class Scaling:
    """The scale at which the network sees an image, and the largest tile that it gets."""

    image_size: int
    resize: bool
    tile_size: int

    def scale_for(self, width: int, height: int) -> float:
        if not self.resize:
            return 1.0
        longest = max(width, height) / _LONGEST_SIDE_IN_IMAGE_SIZES
        return self.image_size / max(min(width, height), longest)

    def to_working_size(self, image: Image.Image) -> Image.Image:
        scale = self.scale_for(*image.size)
        width, height = (max(1, round(side * scale)) for side in image.size)
        return image.resize((width, height), Image.Resampling.BILINEAR)

    def describe(self) -> str:
        size = self.image_size
        scale = f"scaled to {size} px on the shorter side" if self.resize else "at their own scale"
        return f"images are used {scale} (options.resize), in crops of {size}x{size} for training"


def class_scores(model: nn.Module, image: torch.Tensor, tile_size: int) -> torch.Tensor:
    """Logits [C, h, w] for one image [3, h, w] at the working size, in tiles when it is large."""

    def score(pixels: torch.Tensor) -> torch.Tensor:
        with torch.autocast(pixels.device.type, enabled=False):  # in fp32, as when deployed
            return model(pixels.contiguous().permute(2, 0, 1)[None])[0].float()

    pixels = image.permute(1, 2, 0)
    if max(image.shape[1:]) <= tile_size:
        return score(pixels)
    return blend_tiles(score, pixels, tile_size, _TILE_OVERLAP)  # type: ignore[arg-type]


def upsample(scores: torch.Tensor, size: tuple[int, ...]) -> torch.Tensor:
    if scores.shape[1:] == size:
        return scores
    return F.interpolate(scores[None], size, mode="bilinear", align_corners=False)[0]


def best_classes(scores: torch.Tensor, size: tuple[int, ...]) -> torch.Tensor:
    """The uint8 mask of that size. A large one is scaled up a few classes at a time."""
    step = max(1, _UPSAMPLED_SCORES_AT_ONCE // (size[0] * size[1]))
    best, classes = upsample(scores[:step], size).max(dim=0)
    classes = classes.to(torch.uint8)
    for first in range(step, len(scores), step):
        rival, places = upsample(scores[first : first + step], size).max(dim=0)
        classes = torch.where(rival > best, places.to(torch.uint8) + first, classes)
        best = torch.maximum(best, rival)
    return classes
