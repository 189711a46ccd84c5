"""COCO's average precision, computed by faster-coco-eval."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from robusttrain.vision.boxes import Boxes
from robusttrain.vision.datasets.boxes.annotations import CROWD, DIFFICULT, Annotations
from robusttrain.vision.evaluation import nanmean
from robusttrain.watch.heartbeat import note_progress

_THRESHOLDS, _RECALLS, _SIZES = 10, 101, 4
_AT_50, _AT_75 = 0, 5


@dataclass
class Detections:
    """The detections on many images, as columns."""

    images: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray
    scores: np.ndarray

    @classmethod
    def join(cls, per_image: Sequence[Boxes]) -> "Detections":
        """Drops non-finite detections, which a diverged model gives and JSON cannot hold."""
        parts = [*per_image, Boxes([], [], [])]
        images = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
        boxes, labels, scores = (
            np.concatenate([getattr(part, column) for part in parts])
            for column in ("xyxy", "labels", "scores")
        )
        keep = np.isfinite(boxes).all(1) & np.isfinite(scores)
        return cls(images[keep], boxes[keep], labels[keep], scores[keep])


@dataclass
class AveragePrecision:
    """From 0 to 1, and NaN where there is no object to find."""

    table: np.ndarray  # by class, IoU threshold and size: all, small, medium, large
    recall: np.ndarray  # by class and IoU threshold

    def overall(self) -> dict[str, float]:
        return {
            "map": nanmean(self.table[:, :, 0]),
            "map50": nanmean(self.table[:, _AT_50, 0]),
            "map75": nanmean(self.table[:, _AT_75, 0]),
            "map_small": nanmean(self.table[:, :, 1]),
            "map_medium": nanmean(self.table[:, :, 2]),
            "map_large": nanmean(self.table[:, :, 3]),
            "mar": nanmean(self.recall),
        }

    def by_class(self) -> dict[str, np.ndarray]:
        return {
            "AP": self.table[:, :, 0].mean(1),
            "AP50": self.table[:, _AT_50, 0],
            "AR": self.recall.mean(1),
        }


def average_precision(
    truth: Annotations, found: Detections, class_count: int, max_detections: int = 100
) -> AveragePrecision:
    """Scores one class at a time, on the images that have it.

    The result is the same, but time and memory grow with the boxes, not with images x classes.
    """
    table = np.full((class_count, _THRESHOLDS, _SIZES), np.nan)
    recall = np.full((class_count, _THRESHOLDS), np.nan)
    number = _numbers_in_id_order(truth)
    true_images, found_images = number[truth.image_of_each_box()], number[found.images]
    # A box whose area is in no size range is ignored, but not matched loosely like a crowd box.
    true_areas = np.where(truth.flags == DIFFICULT, -1.0, truth.areas)
    found_areas = (found.boxes[:, 2:] - found.boxes[:, :2]).prod(1)
    rows = _rows_by_class(truth.labels, class_count), _rows_by_class(found.labels, class_count)
    for label, (true, guessed) in enumerate(zip(*rows, strict=True)):
        if not len(true):
            continue
        images = np.union1d(true_images[true], found_images[guessed]).tolist()
        crowds = (truth.flags[true] == CROWD).astype(int)
        about_truth = {"area": true_areas[true], "iscrowd": crowds}
        about_found = {"area": found_areas[guessed], "score": found.scores[guessed]}
        ground = _coco(images, truth.boxes[true], image_id=true_images[true], **about_truth)
        results = _coco(images, found.boxes[guessed], image_id=found_images[guessed], **about_found)
        scorer = COCOeval_faster(ground, results, "bbox", print_function=_silence)
        scorer.params.maxDets = [max_detections]
        scorer.evaluate()
        scorer.accumulate()
        precision = scorer.eval["precision"].reshape(_THRESHOLDS, _RECALLS, _SIZES)
        table[label] = np.where(precision < 0, np.nan, precision).mean(1)
        reached = scorer.eval["recall"].reshape(_THRESHOLDS, _SIZES)[:, 0]
        recall[label] = np.where(reached < 0, np.nan, reached)
        note_progress()
    return AveragePrecision(table, recall)


def _numbers_in_id_order(truth: Annotations) -> np.ndarray:
    """Image numbers from 1. COCO's scorer breaks ties between equal scores by image id."""
    ids = [truth.image_id(index) for index in range(len(truth))]
    order = sorted(range(len(ids)), key=lambda index: (isinstance(ids[index], str), ids[index]))
    return np.argsort(order) + 1


def _rows_by_class(labels: np.ndarray, class_count: int) -> list[np.ndarray]:
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.searchsorted(labels[order], np.arange(1, class_count)))


def _coco(images: list[int], corners: np.ndarray, **columns: np.ndarray) -> COCO:
    # Rounding restores the widths as they were written: an IoU may be exactly on a threshold.
    columns["bbox"] = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]).round(9)
    # Ids start at 1 whatever the data's are: to the scorer, id 0 means "matched nothing".
    columns["id"], columns["category_id"] = np.arange(len(corners)) + 1, np.ones(len(corners), int)
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    annotations = [dict(zip(columns, row, strict=True)) for row in rows]
    content = {
        "images": [{"id": image} for image in images],
        "categories": [{"id": 1}],
        "annotations": annotations,
    }
    return COCO(content, print_function=_silence)


def _silence(*message: object) -> None:
    """The scorer prints its timings unless it is given somewhere else to put them."""
