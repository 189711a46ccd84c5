"""Run a `MemoryDetector` on one frame after another."""

import numpy as np
from torch import Tensor

from robusttrain.vision.boxes import Boxes
from robusttrain.vision.detection.batch import BoxSample, collate_boxes
from robusttrain.vision.temporal.model import MemoryDetector


def next_frame(
    model: MemoryDetector, picture: np.ndarray, memory: Tensor | None
) -> tuple[Boxes, Tensor]:
    """The detections in one picture, as in evaluation, and the memory for the next."""
    image = model.spec.sizing.resize(picture)
    canvas, size = model.spec.sizing.padded(*image.shape[1:]), (len(picture), picture.shape[1])
    batch = collate_boxes([BoxSample(image, Boxes([], []), canvas, size, 0)])
    batch.images = batch.images.to(model.pixel_mean.device)
    (found,), (kept,) = model.follow(batch, [memory])
    return found, kept
