"""Task-aligned assignment (TOOD): each box is learnt by the cells that predict it best.

Only the cells around a box's centre compete for it, as in YOLOX. So memory grows with the number
of boxes, and not with boxes times cells. The whole batch is assigned at once, and every shape is
known on the host, so nothing waits for the device.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from robusttrain.vision.detection.batch import BoxBatch
from robusttrain.vision.detection.yolo.network import STRIDES

_WINDOW = np.arange(-2, 3)
_CELLS_PER_BOX = 10
_SCORE_POWER, _IOU_POWER = 0.5, 6.0
_TINY = 1e-9


class CellTargets(NamedTuple):
    """Both are [boxes, cells for each]. No cell has a target above 0 twice."""

    cells: Tensor
    targets: Tensor  # the score to learn; 0 where the cell is not the box's after all


def candidate_cells(batch: BoxBatch) -> np.ndarray:
    """[boxes, 75] indices into the cells of all images and levels; -1 for those outside the box."""
    height, width = batch.images.shape[-2:]
    grids = [(height // stride, width // stride) for stride in STRIDES]
    starts = np.cumsum([0] + [rows * columns for rows, columns in grids])
    first = starts[-1] * np.repeat(np.arange(len(batch.box_counts)), batch.box_counts)
    levels = []
    for stride, grid, start in zip(STRIDES, grids, starts, strict=False):
        rows, row_fits = _lines_inside(batch.boxes[:, 1::2] / stride, grid[0])
        columns, column_fits = _lines_inside(batch.boxes[:, ::2] / stride, grid[1])
        if stride == STRIDES[0]:  # a thin box may lie between two lines of cells
            row_fits[:, _WINDOW == 0] = column_fits[:, _WINDOW == 0] = True
        cells = (first + start)[:, None, None] + rows[:, :, None] * grid[1] + columns[:, None]
        fits = row_fits[:, :, None] & column_fits[:, None]
        levels.append(np.where(fits, cells, -1).reshape(-1, len(_WINDOW) ** 2))
    return np.hstack(levels)


def _lines_inside(edges: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows or columns around each box's centre, and whether their middles are in the box."""
    lines = edges.mean(1, keepdims=True).astype(np.int64).clip(0, length - 1) + _WINDOW
    inside = (lines + 0.5 > edges[:, :1]) & (lines + 0.5 < edges[:, 1:])
    return lines, inside & (lines >= 0) & (lines < length)


@torch.no_grad()
def assign(
    logits: Tensor, predicted: Tensor, candidates: Tensor, boxes: Tensor, labels: Tensor
) -> CellTargets:
    """`logits` and `predicted` have a row for each cell, and the others a row for each box."""
    cells = candidates.clamp(min=0)
    ious = overlaps(predicted[cells], boxes[:, None])[0].clamp(min=_TINY)
    # In logarithms: the sixth power of a small IoU would underflow.
    alignment = _SCORE_POWER * functional.logsigmoid(logits[cells, labels[:, None]])
    alignment = (alignment + _IOU_POWER * ious.log()).masked_fill(candidates < 0, -torch.inf)
    alignment, best = alignment.topk(_CELLS_PER_BOX)
    cells, ious = cells.gather(1, best), ious.gather(1, best)
    is_own = _wins(cells, ious.masked_fill(alignment == -torch.inf, 0), len(logits))
    # The best cell of a box learns the best IoU that any of them has, and the others less.
    alignment = alignment.masked_fill(~is_own, -torch.inf)
    relative = (alignment - alignment.amax(1, keepdim=True)).exp()
    targets = relative * (ious * is_own).amax(1, keepdim=True)
    return CellTargets(cells, targets.masked_fill(~is_own, 0))


def _wins(cells: Tensor, bids: Tensor, count: int) -> Tensor:
    """Whether each bid is above 0 and its cell's highest. The last of equal bids wins."""
    flat, places = cells.flatten(), torch.arange(cells.numel(), device=cells.device)
    highest = bids.new_zeros(count).scatter_reduce_(0, flat, bids.flatten(), "amax")
    places = places.masked_fill(((bids < highest[cells]) | (bids <= 0)).flatten(), -1)
    last = places.new_zeros(count).scatter_reduce_(0, flat, places, "amax")
    return last[cells] == places.view_as(cells)


def overlaps(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """The IoU and the generalised IoU of boxes in pairs. torchvision's compares all with all."""

    def area(low: Tensor, high: Tensor) -> Tensor:
        width, height = (high - low).clamp(min=0).unbind(-1)
        return width * height

    (low, high), (other_low, other_high) = first.chunk(2, -1), second.chunk(2, -1)
    shared = area(low.maximum(other_low), high.minimum(other_high))
    union = area(low, high) + area(other_low, other_high) - shared + _TINY
    hull = area(low.minimum(other_low), high.maximum(other_high)) + _TINY
    iou = shared / union
    return iou, iou + union / hull - 1
