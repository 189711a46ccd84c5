"""Anchors in full precision, at the true positions of the feature cells."""

from collections.abc import Sequence

import torch
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList

from robusttrain.vision.detection.batch import Size
from robusttrain.vision.detection.models.base import widened

STRIDES = (8, 16, 32, 64, 128)


class Anchors(AnchorGenerator):
    """torchvision's anchor generator, with two faults fixed.

    It makes them in the features' dtype, which rounds them under autocast. And it takes a level's
    stride to be image size // grid size: 106, not 128, at 320 px. Its COCO weights were trained
    with those strides, so their models are built without `true_strides`.
    """

    def __init__(self, sizes: Sequence, aspect_ratios: Sequence, true_strides: bool) -> None:
        super().__init__(sizes, aspect_ratios)
        self.true_strides = true_strides

    def steps(self, canvas: Sequence[int], grids: Sequence[Sequence[int]]) -> list[Size]:
        """The vertical and horizontal distance between anchors, on each level."""
        if self.true_strides:
            return [(stride, stride) for stride in STRIDES[: len(grids)]]
        return [(canvas[0] // rows, canvas[1] // columns) for rows, columns in grids]

    def forward(
        self, image_list: ImageList, feature_maps: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        grids = [features.shape[-2:] for features in feature_maps]
        self.set_cell_anchors(widened(feature_maps[0][:0]).dtype, feature_maps[0].device)
        anchors = self.grid_anchors(grids, self.steps(image_list.tensors.shape[-2:], grids))
        return [torch.cat(anchors)] * len(image_list.image_sizes)
