"""Random changes to a training image and its boxes, all in uint8."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional

from robusttrain.vision.boxes import Boxes
from robusttrain.vision.detection.sizing import PADDING_COLOR, Sizing, as_tensor

JITTER = {"brightness": 0.2, "contrast": 0.2, "saturation": 0.3, "hue": 0.02}
_LEAST_VISIBLE_SHARE = 0.25


@dataclass
class BoxAugmentation:
    """`flip`, `vertical_flip`, `color`, `zoom_out` and `iou_crop` are probabilities.

    All except the flips stop after the fraction `strong_until` of the run, so that training ends
    on images like those that the model will see later.
    """

    flip: float = 0.5
    vertical_flip: float = 0.0
    color: float = 0.5
    zoom_out: float = 0.2
    iou_crop: float = 0.2
    scales: tuple[float, ...] = (0.8, 0.9, 1.0, 1.1, 1.2)
    strong_until: float = 0.75

    def __post_init__(self) -> None:
        self._flips = v2.Compose(
            [v2.RandomHorizontalFlip(self.flip), v2.RandomVerticalFlip(self.vertical_flip)]
        )
        self._recolor = v2.ColorJitter(**JITTER)
        self._zoom_out = v2.RandomZoomOut(list(PADDING_COLOR), (1.0, 1.6), p=self.zoom_out)
        # Small objects never reach the larger overlaps, so many trials would only cost time.
        self._crop = v2.RandomIoUCrop(0.6, sampler_options=[0.0, 0.1, 0.3, 0.5, 1.0], trials=8)

    def __call__(
        self,
        picture: np.ndarray,
        objects: Boxes,
        sizing: Sizing,
        canvas: tuple[int, int],
        progress: float = 0.0,
    ) -> tuple[torch.Tensor, Boxes]:
        """A 3xHxW image no larger than `canvas`, and the boxes that can still be seen in it."""
        image = as_tensor(picture)
        boxes = _on(image, torch.from_numpy(objects.xyxy))
        strong = progress < self.strong_until
        scale = 1.0
        if strong:
            image, boxes = self._reframe(image, boxes, sizing)
            scale = self.scales[int(torch.randint(len(self.scales), ()))] if self.scales else 1.0
        height, width = sizing.resized(*image.shape[-2:])
        scale *= min(1, canvas[0] / height, canvas[1] / width)  # a crop may have another shape
        image, boxes = _resize(image, boxes, height * scale, width * scale)
        image, boxes, visible = _cut_to_fit(image, boxes, canvas)
        if strong and _chance(self.color):
            image = self._recolor(image)
        image, boxes = self._flips(image, boxes)
        return image, Boxes(boxes.as_subclass(torch.Tensor), objects.labels)[visible.numpy()]

    def _reframe(
        self, image: torch.Tensor, boxes: tv_tensors.BoundingBoxes, sizing: Sizing
    ) -> tuple[torch.Tensor, tv_tensors.BoundingBoxes]:
        height, width = image.shape[-2:]
        # Shrink first: no crop needs more detail than this, and padding a huge image is slow.
        shrink = 2 * sizing.longer_side / (min if sizing.stretch else max)(height, width)
        if shrink < 1:
            image, boxes = _resize(image, boxes, height * shrink, width * shrink)
        image, boxes = self._zoom_out(image, boxes)
        if _chance(self.iou_crop) and len(boxes) and min(image.shape[-2:]) >= 4:
            image, boxes = self._crop(image, boxes)
        return image, boxes


def _chance(probability: float) -> bool:
    return bool(torch.rand(()) < probability)


def _on(image: torch.Tensor, corners: torch.Tensor) -> tv_tensors.BoundingBoxes:
    size = image.shape[-2], image.shape[-1]
    return tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=size)


def _resize(
    image: torch.Tensor, boxes: tv_tensors.BoundingBoxes, height: float, width: float
) -> tuple[torch.Tensor, tv_tensors.BoundingBoxes]:
    size = [max(1, round(height)), max(1, round(width))]
    return functional.resize(image, size, antialias=True), functional.resize(boxes, size)


def _cut_to_fit(
    image: torch.Tensor, boxes: tv_tensors.BoundingBoxes, canvas: tuple[int, int]
) -> tuple[torch.Tensor, tv_tensors.BoundingBoxes, torch.Tensor]:
    """Crop an image that is larger than the canvas at random, and say which boxes remain."""
    height, width = min(image.shape[-2], canvas[0]), min(image.shape[-1], canvas[1])
    top = int(torch.randint(image.shape[-2] - height + 1, ()))
    left = int(torch.randint(image.shape[-1] - width + 1, ()))
    image = image[:, top : top + height, left : left + width]
    whole = boxes.as_subclass(torch.Tensor) - torch.tensor([left, top] * 2)
    cut = whole.clamp(min=0).minimum(torch.tensor([width, height] * 2))
    return image, _on(image, cut), still_visible(cut, whole)


def still_visible(cut: Any, whole: Any) -> Any:
    """Which boxes keep enough of their area after a crop. Takes tensors or NumPy arrays."""
    sides, whole_sides = cut[:, 2:] - cut[:, :2], whole[:, 2:] - whole[:, :2]
    visible = sides.prod(1) >= _LEAST_VISIBLE_SHARE * whole_sides.prod(1)
    return visible & (sides > 0.5).all(1)
