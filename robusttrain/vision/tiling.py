"""Predict a large image tile by tile."""

import functools
import math
from collections.abc import Callable, Iterator

import numpy as np
import torch

from robusttrain.vision.boxes import Boxes

Window = tuple[slice, slice]

_SAME_OBJECT_IOU = 0.5
_SAME_OBJECT_COVER = 0.6
_EDGE_PIXELS = 2.0


def tile_windows(height: int, width: int, size: int, overlap: float) -> list[Window]:
    """Evenly spread (rows, columns) that cover the image, row by row, all of one size."""
    return [(r, c) for r in _spans(height, size, overlap) for c in _spans(width, size, overlap)]


def _spans(length: int, size: int, overlap: float) -> list[slice]:
    if length <= size:
        return [slice(0, length)]
    stride = max(1, int(size * (1 - overlap)))
    gaps = math.ceil((length - size) / stride)
    starts = [round(index * (length - size) / gaps) for index in range(gaps + 1)]
    return [slice(start, start + size) for start in starts]


def blend_tiles(
    score: Callable[[np.ndarray], torch.Tensor], image: np.ndarray, size: int, overlap: float
) -> torch.Tensor:
    """Class scores [C, H, W] for the whole image, from `score` applied to each tile."""
    return torch.cat(list(blended_bands(score, image, size, overlap)), dim=1)


def blended_bands(
    score: Callable[[np.ndarray], torch.Tensor], image: np.ndarray, size: int, overlap: float
) -> Iterator[torch.Tensor]:
    """The blended scores as bands [C, rows, W] from the top: one row of tiles is held at a time.

    A tile has the least weight at its edges, where it lacks context, so that no seams show.
    """
    height, width = image.shape[:2]
    rows, columns = _spans(height, size, overlap), _spans(width, size, overlap)
    down, across = _ramp(min(height, size)), _ramp(min(width, size))
    total_down, total_across = _coverage(rows, down), _coverage(columns, across)
    carried = None
    for row, next_start in zip(rows, [*(row.start for row in rows[1:]), height], strict=True):
        band = None
        for column in columns:
            tile = score(image[row, column]).float()
            if band is None:
                band = tile.new_zeros(len(tile), len(down), width)
            weight = torch.outer(down / total_down[row], across / total_across[column])
            band[:, :, column] += tile * weight.to(tile.device)
        assert band is not None
        if carried is not None:
            band[:, : carried.shape[1]] += carried
        finished = next_start - row.start
        carried = band[:, finished:]
        yield band[:, :finished]


def _ramp(length: int) -> torch.Tensor:
    position = torch.arange(length, dtype=torch.float32)
    return torch.minimum(position + 1, length - position)


def _coverage(spans: list[slice], ramp: torch.Tensor) -> torch.Tensor:
    total = torch.zeros(spans[-1].stop)
    for span in spans:
        total[span] += ramp
    return total


def detect_in_tiles(
    detect: Callable[[np.ndarray], Boxes], image: np.ndarray, size: int, overlap: float
) -> Boxes:
    """The boxes of all tiles in the image's pixels, best first, each object once.

    An object that a tile's edge cuts is taken from a tile that saw it whole. Where none did,
    its pieces are joined.
    """
    height, width = image.shape[:2]
    corners, labels, scores, cut, views = [], [], [], [], []
    for rows, columns in tile_windows(height, width, size, overlap):
        found = detect(image[rows, columns])
        view = np.array([columns.start, rows.start, columns.stop, rows.stop], np.float32)
        moved = found.xyxy + np.tile(view[:2], 2)
        inner_edge = view != (0, 0, width, height)
        margin = max(_EDGE_PIXELS, size / 100)
        corners.append(moved)
        labels.append(found.labels)
        scores.append(np.ones(len(found)) if found.scores is None else found.scores)
        cut.append(((np.abs(moved - view) <= margin) & inner_edge).any(axis=1))
        views.append(np.tile(view, (len(found), 1)))
    boxes = Boxes(np.concatenate(corners), np.concatenate(labels), np.concatenate(scores))
    return _merge(boxes, np.concatenate(cut), np.concatenate(views))


def _merge(boxes: Boxes, cut: np.ndarray, views: np.ndarray) -> Boxes:
    assert boxes.scores is not None
    corners, whole = boxes.xyxy.copy(), ~cut
    free = np.ones(len(boxes), bool)
    kept = []
    tiles, tile_of = np.unique(views, axis=0, return_inverse=True)

    @functools.lru_cache(maxsize=4096)
    def within_reach(tile: int, label: int) -> np.ndarray:
        is_neighbour = (_shared(tiles[tile], tiles) > 0) & (np.arange(len(tiles)) != tile)
        return np.flatnonzero(is_neighbour[tile_of.ravel()] & (boxes.labels == label))

    for index in np.argsort(-boxes.scores, kind="stable"):
        if not free[index]:
            continue
        free[index] = False
        kept.append(index)
        members = [index]
        for member in members:  # grows as more pieces of the object are found in other tiles
            near = within_reach(tile_of.item(member), boxes.labels.item(index))
            near = near[free[near] & (_shared(boxes.xyxy[member], boxes.xyxy[near]) > 0)]
            same = near[_same_object(boxes.xyxy, cut, views, member, near)]
            for other in same[np.argsort(-boxes.scores[same], kind="stable")]:
                # At most one box per tile: two boxes in the same tile are two objects.
                if tile_of[other] in tile_of[members]:
                    continue
                free[other] = False
                members.append(other)
        # A low-scoring box does not decide the object's extent, even if it is uncut.
        trusted = [m for m in members if boxes.scores[m] >= boxes.scores[index] / 2]
        if uncut := [m for m in trusted if whole[m]]:
            corners[index] = boxes.xyxy[max(uncut, key=boxes.scores.__getitem__)]
        else:
            pieces = boxes.xyxy[trusted]
            corners[index] = [*pieces[:, :2].min(axis=0), *pieces[:, 2:].max(axis=0)]
    return Boxes(corners, boxes.labels, boxes.scores)[np.array(kept, np.int64)]


def _same_object(
    corners: np.ndarray, cut: np.ndarray, views: np.ndarray, one: int, others: np.ndarray
) -> np.ndarray:
    """Whether boxes from two tiles agree in the part of the image that both tiles saw."""
    low = np.tile(np.maximum(views[one, :2], views[others, :2]), 2)
    high = np.tile(np.minimum(views[one, 2:], views[others, 2:]), 2)
    mine, theirs = np.clip(corners[one], low, high), np.clip(corners[others], low, high)
    shared = _shared(mine, theirs)
    iou = shared / np.maximum(_area(mine) + _area(theirs) - shared, 1e-9)
    piece = np.where(cut[others], _area(corners[others]), _area(corners[one]))
    covered = (cut[others] != cut[one]) & (shared > _SAME_OBJECT_COVER * piece)
    return (iou > _SAME_OBJECT_IOU) | covered


def _area(corners: np.ndarray) -> np.ndarray:
    return np.prod(np.maximum(corners[..., 2:] - corners[..., :2], 0), axis=-1)


def _shared(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    low, high = np.maximum(first, second)[..., :2], np.minimum(first, second)[..., 2:]
    return _area(np.concatenate([low, high], axis=-1))
