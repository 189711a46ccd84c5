"""Pair each object with one query of a DETR-family model, for all decoder layers at once.

The assignment is solved on the host, which must first wait for the device. That happens once in a
step, whatever the number of layers and images.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from robusttrain.vision.detection.models.base import upload


class Objects:
    """The labelled objects of a batch, image after image, from transformers' `labels`."""

    def __init__(self, labels: Sequence[Mapping[str, Tensor]]) -> None:
        self.classes = torch.cat([each["class_labels"] for each in labels])
        self.boxes = torch.cat([each["boxes"] for each in labels])
        counts = [len(each["boxes"]) for each in labels]
        self.by_image = np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1])
        self.images = upload(np.repeat(np.arange(len(counts)), counts), self.boxes.device)

    def __len__(self) -> int:
        return len(self.boxes)


@dataclass
class Pairs:
    """Indices on the device. Both are [pairs, layers], or [pairs, 1] if all layers agree."""

    objects: Tensor
    queries: Tensor


@torch.no_grad()
def match(
    class_cost: Tensor, boxes: Tensor, objects: Objects, l1_weight: float, giou_weight: float
) -> Pairs:
    """The cheapest pairs in each image and layer.

    `class_cost` is [objects, layers, queries], for the queries of the object's own image. `boxes`
    is [images, layers, queries, 4].
    """
    from scipy.optimize import linear_sum_assignment  # optional; `import_transformers` checks it

    predicted, wanted = boxes[objects.images], objects.boxes[:, None, None]
    distance, (_, giou) = (predicted - wanted).abs().sum(-1), overlaps(predicted, wanted)
    cost = l1_weight * distance + class_cost - giou_weight * giou
    # scipy rejects NaN. A query with a NaN cost is chosen last, and the trainer skips the step if
    # the loss or a gradient is then not finite.
    worst = torch.finfo(cost.dtype).max
    on_host = cost.nan_to_num(worst, worst, worst).cpu().numpy()
    found = []
    for rows in objects.by_image:
        solved = [linear_sum_assignment(layer) for layer in on_host[rows].transpose(1, 2, 0)]
        queries, places = np.stack(solved, axis=2)
        found.append((rows[places], queries))
    return Pairs(*upload(np.concatenate(found, axis=1), boxes.device))


def overlaps(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """IoU and generalised IoU of (centre, size) boxes, whose leading dimensions broadcast.

    torchvision's functions either compare all with all, or use boolean indices, which sync.
    """
    (first_low, first_high), (second_low, second_high) = _corners(first), _corners(second)
    shared = _area(first_high.minimum(second_high) - first_low.maximum(second_low))
    hull = _area(first_high.maximum(second_high) - first_low.minimum(second_low))
    union = _area(first_high - first_low) + _area(second_high - second_low) - shared
    iou = shared / union
    return iou, iou - (hull - union) / hull


def _corners(boxes: Tensor) -> tuple[Tensor, Tensor]:
    center, size = boxes.chunk(2, dim=-1)
    half = size / 2
    return center - half, center + half


def _area(sides: Tensor) -> Tensor:
    width, height = sides.clamp(min=0).unbind(-1)  # not `prod`, whose backward pass syncs
    return width * height
