"""Samples, and the batches that they are joined into."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from robusttrain.vision.boxes import Boxes
from robusttrain.vision.detection.sizing import blank_images

Size = tuple[int, int]
Found = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # corners, scores and class indices


@dataclass
class BoxSample:
    image: torch.Tensor
    """3xHxW uint8, resized and not yet padded."""
    objects: Boxes
    """In the pixels of `image`."""
    canvas: Size
    """The height and width to pad to."""
    original_size: Size
    index: int


@dataclass
class BoxBatch:
    """Only `images` goes to the device, so that counting and matching need no host sync."""

    images: torch.Tensor
    """[B, 3, H, W] uint8, padded right and below."""
    sizes: np.ndarray
    """Each image's height and width without the padding."""
    original_sizes: np.ndarray
    indices: np.ndarray
    boxes: np.ndarray
    """The corners of all the batch's boxes, image after image."""
    labels: np.ndarray
    box_counts: np.ndarray


def collate_boxes(samples: Sequence[BoxSample], split: str = "train") -> BoxBatch:
    images = blank_images(len(samples), *np.max([sample.canvas for sample in samples], axis=0))
    for slot, sample in zip(images, samples, strict=True):
        slot[:, : sample.image.shape[1], : sample.image.shape[2]] = sample.image
    return BoxBatch(
        images,
        sizes=np.array([sample.image.shape[1:] for sample in samples]),
        original_sizes=np.array([sample.original_size for sample in samples]),
        indices=np.array([sample.index for sample in samples]),
        boxes=np.concatenate([sample.objects.xyxy for sample in samples]),
        labels=np.concatenate([sample.objects.labels for sample in samples]),
        box_counts=np.array([len(sample.objects) for sample in samples]),
    )
