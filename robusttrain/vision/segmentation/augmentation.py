"""Scale, crop, flip and colour augmentation of an image with its mask, in uint8."""

import math
import random
from dataclasses import dataclass
from typing import Literal

from PIL import Image, ImageEnhance

from robusttrain.vision.datasets.masks.class_table import IGNORE

_PADDING = (124, 116, 104)  # ImageNet's mean colour, which normalises to zero
_ENHANCERS = (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color)


@dataclass(frozen=True)
class MaskAugmentation:
    """`flip="any"` gives all eight flips and quarter turns, for images with no natural top.

    It draws from `random`, which the trainer seeds for each sample.
    """

    scale_range: tuple[float, float] = (0.5, 2.0)
    flip: Literal["none", "horizontal", "any"] = "horizontal"
    color_jitter: float = 0.3

    def __call__(
        self, image: Image.Image, mask: Image.Image, size: int, base_scale: float = 1.0
    ) -> tuple[Image.Image, Image.Image]:
        """A square crop of both, `size` pixels wide. The padding is ignored in the mask."""
        scale = base_scale * math.exp(random.uniform(*map(math.log, self.scale_range)))
        left, right, width, x = _random_span(image.width, scale, size)
        top, bottom, height, y = _random_span(image.height, scale, size)
        # Only the part that is kept is resampled, so a large image costs little beyond decoding.
        box = (left, top, right, bottom)
        image = image.resize((width, height), Image.Resampling.BILINEAR, box)
        mask = mask.resize((width, height), Image.Resampling.NEAREST, box)
        for enhancer in _ENHANCERS if self.color_jitter else ():
            image = enhancer(image).enhance(1 + random.uniform(-1, 1) * self.color_jitter)
        square_image = Image.new("RGB", (size, size), _PADDING)
        square_mask = Image.new("L", (size, size), IGNORE)
        square_image.paste(image, (x, y))
        square_mask.paste(mask, (x, y))
        turns = {"none": [], "horizontal": [Image.Transpose.FLIP_LEFT_RIGHT]}
        turn = random.choice([None, *turns.get(self.flip, Image.Transpose)])
        if turn is None:
            return square_image, square_mask
        return square_image.transpose(turn), square_mask.transpose(turn)


def _random_span(length: int, scale: float, size: int) -> tuple[float, float, int, int]:
    """The start and end in the source, the length after scaling, and the offset in the crop."""
    scaled = max(1, round(length * scale))
    if scaled <= size:
        return 0, length, scaled, random.randint(0, size - scaled)
    start = random.randint(0, scaled - size)
    return start * length / scaled, min(length, (start + size) * length / scaled), size, 0
