"""The losses of proposals and instances. They are matched on the device, with no host sync."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from robusttrain.vision.detection.models.detr_matching import overlaps
from robusttrain.vision.temporal.bank import is_first_best

_MATCH_IOU = 0.2
_BOX_WEIGHT = 1.0


class Truth(NamedTuple):
    """Each image's objects, padded to one number: [images, objects, columns]."""

    boxes: Tensor
    classes: Tensor
    """One-hot, and all zero for the padding."""


def proposal_losses(
    logits: Tensor, boxes: Tensor, cells: Tensor, truth: Truth
) -> tuple[Tensor, Tensor]:
    """The sums for classes and boxes. The cells around an object's centre learn to propose it."""
    centers, sizes = truth.boxes[:, None].chunk(2, -1)
    distance = ((cells[:, None] - centers) / (sizes / 6).clamp(min=0.5)).square().sum(-1)
    nearness = ((distance.amin(1, keepdim=True) - distance) / 2).exp()
    nearness = nearness * truth.classes.sum(-1)[:, None]
    nearness = nearness * is_first_best(nearness, 2)
    wanted = nearness @ truth.classes
    errors = functional.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
    weights = nearness / nearness.sum(1, keepdim=True).clamp(min=1)
    # The focal factor keeps the many empty cells from outweighing the rest.
    return (errors * (logits.sigmoid() - wanted).square()).sum(), _box_loss(boxes, weights, truth)


def instance_losses(
    logits: Tensor, boxes: Tensor, in_use: Tensor, truth: Truth
) -> tuple[Tensor, Tensor]:
    """The sums for classes and boxes. An object is matched to at most one instance."""
    with torch.no_grad():
        iou, _ = overlaps(boxes[:, :, None], truth.boxes[:, None])
        agreement = logits.sigmoid() @ truth.classes.transpose(1, 2)
        fit = iou * (iou > _MATCH_IOU) * agreement.sqrt() * in_use
        fit = fit * is_first_best(fit, 2)
        matches = (is_first_best(fit, 1) & (fit > 0)).to(iou.dtype)
        # A score that follows the IoU ranks exact boxes first.
        wanted = (matches * iou) @ truth.classes
    errors = functional.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
    return (errors * in_use).sum(), _box_loss(boxes, matches, truth)


def _box_loss(boxes: Tensor, weights: Tensor, truth: Truth) -> Tensor:
    """L1 and GIoU. `weights` is [images, boxes, objects], with at most one object for each box."""
    wanted = is_first_best(weights, 2).to(boxes.dtype) @ truth.boxes
    distance = ((boxes - wanted) / wanted[..., 2:].repeat(1, 1, 2).clamp(min=1)).abs().sum(-1)
    return _BOX_WEIGHT * (weights.sum(2) * (distance + 1 - overlaps(boxes, wanted)[1])).sum()
