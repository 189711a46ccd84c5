"""The instance bank: what is known of each object, and how it passes to the next frame.

Every operation has fixed shapes and stays on the device. Boxes are (centre, size), in cells of the
feature map.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from robusttrain.vision.detection.models.detr_matching import overlaps

_LEAST_SCORE = 0.05
_SAME_OBJECT_IOU, _DUPLICATE_IOU = 0.15, 0.6


class Instances(NamedTuple):
    """Each field is [images, instances, columns]. A place that is not in use has an age of 0."""

    features: Tensor
    scores: Tensor
    """The probability of each class."""
    boxes: Tensor
    velocity: Tensor
    """How far the centre moves in a frame."""
    age: Tensor
    """For how many frames it has been followed."""
    seen: Tensor
    """A fading record of its proposals' scores, which tells for how long it has been hidden."""

    @classmethod
    def unpack(cls, packed: Tensor, classes: int) -> "Instances":
        widths = [classes, 4, 2, 1, 1]
        return cls(*packed.split([packed.shape[-1] - sum(widths), *widths], -1))

    def pack(self) -> Tensor:
        return torch.cat(list(self), -1)


def recall(memory: Sequence[Tensor | None], blank: Tensor, classes: int) -> Instances:
    """The instances that each image's previous frame left, moved to this frame."""
    states = [blank if state is None else state for state in memory]
    instances = Instances.unpack(torch.stack(states), classes)
    centers, sizes = instances.boxes.chunk(2, -1)
    sizes = sizes.where(instances.age > 0, 1)  # they are divided by, also in unused places
    return instances._replace(boxes=torch.cat([centers + instances.velocity, sizes], -1))


def associate(carried: Instances, scores: Tensor, boxes: Tensor) -> Tensor:
    """[images, carried, proposals]: 1 where each is the other's best fit in place and class."""
    iou, _ = overlaps(carried.boxes[:, :, None], boxes[:, None])
    fit = iou * (iou > _SAME_OBJECT_IOU) * (carried.scores @ scores.transpose(1, 2))
    return (is_first_best(fit, 1) & is_first_best(fit, 2) & (fit > 0)).to(fit.dtype)


def without_duplicates(instances: Instances) -> Instances:
    """Clear the scores of each instance that a better one of its class covers."""
    best, labels = instances.scores.max(-1)
    iou, _ = overlaps(instances.boxes[:, :, None], instances.boxes[:, None])
    is_beaten = (best[:, :, None] < best[:, None]) & (labels[:, :, None] == labels[:, None])
    is_duplicate = (is_beaten & (iou > _DUPLICATE_IOU)).any(2, keepdim=True)
    return instances._replace(scores=instances.scores * ~is_duplicate)


def strongest(instances: Instances, count: int) -> Tensor:
    """The `count` best instances of each image, packed. Places of weak ones are left unused."""
    best, order = instances.scores.amax(-1, keepdim=True).sort(dim=1, descending=True, stable=True)
    packed = instances.pack().take_along_dim(order[:, :count], 1)
    return packed.where(best[:, :count] > _LEAST_SCORE, 0)


def is_first_best(values: Tensor, dim: int) -> Tensor:
    """True at one place along `dim`: the largest value, or the first of several."""
    is_best = values == values.amax(dim, keepdim=True)
    return is_best & (is_best.cumsum(dim) == 1)
