"""COCO's metrics for all objects in the scored clips, and for the hidden ones alone."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from robusttrain.engine import set_labels
from robusttrain.vision.boxes import Boxes
from robusttrain.vision.datasets.boxes.annotations import DIFFICULT, PLAIN
from robusttrain.vision.detection.average_precision import Detections, average_precision
from robusttrain.vision.detection.dataset import DetectionDataset
from robusttrain.vision.detection.scoring import score_detections
from robusttrain.vision.temporal.data import ClipData, Frames


def score_clips(
    trainer: Any, data: ClipData, detections: Iterable[tuple[int, Boxes]], max_detections: int = 100
) -> dict[str, float]:
    """`score_detections`, with `map_hidden` and `map50_hidden` if any box is marked as hidden.

    In those two, a detection of a visible object is neither right nor wrong.
    """
    by_index = {int(index): found for index, found in detections}
    scores = score_detections(trainer, data, by_index.items(), max_detections)
    datasets = set_labels.current_parts(DetectionDataset)
    frames = datasets[0].annotations if datasets else data.split("val")
    if isinstance(frames, Frames) and frames.hidden.any():
        flags = np.where((frames.flags == PLAIN) & ~frames.hidden, DIFFICULT, frames.flags)
        truth = replace(frames, flags=flags).select(np.array(list(by_index), np.int64))
        found = Detections.join(list(by_index.values()))
        hidden = average_precision(truth, found, len(data.classes), max_detections).overall()
        # Early in the mapping, since the console shows only the first few.
        first = {name: scores[name] for name in ("map", "map50")}
        scores = first | {f"{name}_hidden": hidden[name] for name in first} | scores
    return scores
