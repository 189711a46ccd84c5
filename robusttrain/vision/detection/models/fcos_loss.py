"""FCOS's loss, with torchvision's assignment of cells to boxes made on the host.

The loss is divided by the number of positive cells. They are known before the forward pass, so
that number can be summed over all ranks, and no boolean indexing causes a host sync.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional
from torchvision.ops import sigmoid_focal_loss

from robusttrain.vision.detection.batch import BoxBatch
from robusttrain.vision.detection.models.anchors import STRIDES, Anchors

_CENTER_RADIUS = 1.5
# With a mean centre-ness of about two thirds, this is the weight of 2 that FCOS's successors use.
_BOX_WEIGHT = 3.0
_NEIGHBOURS = np.arange(-3, 4)


@dataclass
class Positives:
    cells: np.ndarray  # indices into the cells of all images and levels, flattened
    boxes: np.ndarray  # the row of `batch.boxes` that each is to predict
    distances: np.ndarray  # from the cell to that box's left, top, right and bottom, in strides


def assign_cells(batch: BoxBatch, anchors: Anchors) -> Positives:
    """Each cell predicts the smallest box whose centre is near and whose size suits its level."""
    canvas = batch.images.shape[-2:]
    grids = [(-(-canvas[0] // stride), -(-canvas[1] // stride)) for stride in STRIDES]
    starts = np.cumsum([0] + [rows * columns for rows, columns in grids])
    first_cell = starts[-1] * np.repeat(np.arange(len(batch.box_counts)), batch.box_counts)
    corners = batch.boxes.astype(np.float64)
    found = []
    for level, (step, grid) in enumerate(zip(anchors.steps(canvas, grids), grids, strict=True)):
        stride = STRIDES[level]
        rows, vertical, row_fits = _along_axis(corners[:, 1::2], step[0], grid[0], stride)
        columns, sideways, column_fits = _along_axis(corners[:, ::2], step[1], grid[1], stride)
        reach = np.maximum(vertical.max(2)[:, :, None], sideways.max(2)[:, None, :])
        fits = row_fits[:, :, None] & column_fits[:, None, :]
        fits &= (reach > 4) | (stride == STRIDES[0])
        fits &= (reach < 8) | (stride == STRIDES[-1])
        box, y, x = np.nonzero(fits)
        cells = first_cell[box] + starts[level] + rows[box, y] * grid[1] + columns[box, x]
        distances = np.stack([sideways[box, x], vertical[box, y]], axis=2).reshape(-1, 4)
        found.append((cells, box, distances))
    cells, box, distances = (np.concatenate(parts) for parts in zip(*found, strict=True))
    smallest_first = np.argsort((corners[box, 2:] - corners[box, :2]).prod(1), kind="stable")
    chosen = smallest_first[np.unique(cells[smallest_first], return_index=True)[1]]
    return Positives(cells[chosen], box[chosen], distances[chosen])


def _along_axis(
    edges: np.ndarray, step: int, length: int, stride: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The grid lines near each box's centre, their distances to its edges, and which are valid."""
    center = edges.mean(1, keepdims=True)
    lines = np.rint(center / step).astype(np.int64) + _NEIGHBOURS
    distances = np.stack([lines * step - edges[:, :1], edges[:, 1:] - lines * step], 2) / stride
    near = np.abs(lines * step - center) < _CENTER_RADIUS * stride
    return lines, distances, near & (distances.min(2) > 0) & (lines >= 0) & (lines < length)


def fcos_loss_sums(
    outputs: dict[str, torch.Tensor],
    cells: torch.Tensor,
    labels: torch.Tensor,
    distances: torch.Tensor,
) -> dict[str, torch.Tensor]:
    logits = outputs["cls_logits"].flatten(0, 1)
    wanted = torch.zeros_like(logits).index_put_((cells, labels), logits.new_ones(()))
    predicted = outputs["bbox_regression"].flatten(0, 1)[cells]
    edges = distances.view(-1, 2, 2)
    centerness = (edges.amin(1) / edges.amax(1)).prod(1).sqrt()
    # Unlike in torchvision, central cells get more weight, since their boxes survive NMS.
    misfit = 1 - _generalized_iou(predicted, distances)
    return {
        "classification": sigmoid_focal_loss(logits, wanted, reduction="sum"),
        "bbox_regression": _BOX_WEIGHT * (centerness * misfit).sum(),
        "bbox_ctrness": functional.binary_cross_entropy_with_logits(
            outputs["bbox_ctrness"].flatten()[cells], centerness, reduction="sum"
        ),
    }


def _generalized_iou(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """GIoU of boxes given as distances from one shared point, so that they always overlap."""

    def area(distances: torch.Tensor) -> torch.Tensor:
        return (distances[:, 0] + distances[:, 2]) * (distances[:, 1] + distances[:, 3])

    shared, hull = area(first.minimum(second)), area(first.maximum(second))
    union = area(first) + area(second) - shared
    return shared / union - (hull - union) / hull
