"""The confusion matrix of detections, and a score for each image."""

import numpy as np

from robusttrain.vision.boxes import Boxes
from robusttrain.vision.datasets.boxes.annotations import CROWD, PLAIN, Annotations
from robusttrain.watch.heartbeat import note_progress

_LEAST_IOU = 0.5


def break_even_threshold(truth: Annotations, scores: np.ndarray) -> float:
    """The score above which there are as many detections as objects.

    Models differ too much in their scores for one fixed threshold to be fair to all.
    """
    objects = min(int((truth.flags != CROWD).sum()), len(scores))
    return float(np.partition(scores, -objects)[-objects]) if objects else 0.5


def count_confusions(
    truth: Annotations, detections: list[Boxes], class_count: int, threshold: float
) -> tuple[np.ndarray, np.ndarray]:
    """The confusion matrix, with the background last, and each image's F1, at IoU 0.5."""
    background = class_count
    matrix = np.zeros((class_count + 1, class_count + 1), np.int64)
    image_scores = np.full(len(truth), np.nan)
    for index, found in enumerate(detections):
        rows = truth.rows(index)
        labels, flags = truth.labels[rows], truth.flags[rows]
        found = found[np.asarray(found.scores) >= threshold]
        overlaps = _overlaps(truth.boxes[rows], found.xyxy, flags == CROWD)
        same_class = labels[:, None] == found.labels
        excused = ((overlaps >= _LEAST_IOU) & same_class)[flags != PLAIN].any(0)
        labels, overlaps, same_class = (a[flags == PLAIN] for a in (labels, overlaps, same_class))
        partner = _match(np.where(overlaps >= _LEAST_IOU, overlaps + same_class, 0))
        seen_as = np.append(found.labels, background)[partner]
        invented = found.labels[~np.isin(np.arange(len(found)), partner) & ~excused]
        np.add.at(matrix, (labels, seen_as), 1)
        np.add.at(matrix[background], invented, 1)
        if total := len(labels) + int((partner >= 0).sum()) + len(invented):
            image_scores[index] = 2 * (seen_as == labels).sum() / total
        note_progress()
    return matrix, image_scores


def _overlaps(true: np.ndarray, found: np.ndarray, crowds: np.ndarray) -> np.ndarray:
    """IoU. For a crowd box, the fraction of the detection that is inside it."""
    low = np.maximum(true[:, None, :2], found[:, :2])
    shared = (np.minimum(true[:, None, 2:], found[:, 2:]) - low).clip(0).prod(2)
    true_areas, found_areas = ((boxes[:, 2:] - boxes[:, :2]).prod(1) for boxes in (true, found))
    union = np.where(crowds[:, None], found_areas, true_areas[:, None] + found_areas - shared)
    return np.nan_to_num(shared / np.maximum(union, 1e-9))


def _match(quality: np.ndarray) -> np.ndarray:
    """Each row's column, or -1, with the best pairs chosen first."""
    partner = [-1] * len(quality)
    taken = set()
    rows, columns = np.nonzero(quality)
    order = np.argsort(-quality[rows, columns], kind="stable")
    for row, column in zip(rows[order].tolist(), columns[order].tolist(), strict=True):
        if partner[row] < 0 and column not in taken:
            partner[row] = column
            taken.add(column)
    return np.array(partner, np.int64)
