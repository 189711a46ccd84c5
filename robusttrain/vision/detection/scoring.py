"""Turn the detections on the validation images into metrics, COCO results and the report."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from robusttrain.engine import set_labels
from robusttrain.errors import ConfigError
from robusttrain.rundir.files import replacing
from robusttrain.vision.boxes import Boxes
from robusttrain.vision.datasets.boxes.annotations import Annotations
from robusttrain.vision.datasets.images import read_image
from robusttrain.vision.detection.average_precision import Detections, average_precision
from robusttrain.vision.detection.confusion import break_even_threshold, count_confusions
from robusttrain.vision.detection.data import DetectionData
from robusttrain.vision.detection.dataset import DetectionDataset
from robusttrain.vision.evaluation import file_of_set, record_evaluation
from robusttrain.watch.heartbeat import note_progress

_ROWS_PER_WRITE = 50_000


def score_detections(
    trainer: Any,
    data: DetectionData,
    detections: Iterable[tuple[int, Boxes]],
    max_detections: int = 100,
) -> dict[str, float]:
    """COCO's metrics from (index in the scored set, boxes in that image's own pixels) pairs.

    Call it from `summarize`. It also writes detections.json, and what the report shows.
    """
    by_index = {int(index): found for index, found in detections}
    indices = sorted(by_index)
    label, file = set_labels.current(), file_of_set(trainer, "detections")
    truth = _truth(data, label).select(np.array(indices, np.int64))
    per_image = [by_index[index] for index in indices]
    found = Detections.join(per_image)
    result = average_precision(truth, found, len(data.classes), max_detections)
    try:
        write_results(file, truth, found, data.ids_in(label))
    except OSError as error:
        trainer.notify(f"{file.name} could not be written: {error}", kind="warning")

    threshold = break_even_threshold(truth, found.scores)
    matrix, image_scores = count_confusions(truth, per_image, len(data.classes), threshold)

    def example(index: int) -> tuple[str, np.ndarray, Boxes, Boxes]:
        path, guess = Path(truth.files[index]), per_image[index]
        shown = guess[np.asarray(guess.scores) >= threshold]
        return path.name, read_image(path, data.bands), truth.objects(index), shown

    record_evaluation(
        trainer,
        classes=data.classes,
        class_scores=result.by_class(),
        confusion=matrix,
        image_scores=image_scores,
        image_score_name=f"F1 (score ≥ {threshold:.2f})",
        example=example,
    )
    by_class = zip(data.classes, result.by_class()["AP"].tolist(), strict=True)
    return result.overall() | {f"ap/{name}": value for name, value in by_class}


def _truth(data: DetectionData, label: str) -> Annotations:
    """A trainer may make its sets from parts of this data, or from other data."""
    parts = set_labels.current_parts(DetectionDataset)
    parts = [part for part in parts if label != "val" or part.is_overfitted]
    if len(parts) > 1 or (parts and parts[0].classes != data.classes):
        raise ConfigError(
            f"{label} joins several datasets, or has other classes than the training data, so its "
            "detections cannot be scored. Name each folder in options.val_data, as "
            "{day: FOLDER, night: FOLDER}."
        )
    return parts[0].annotations if parts else data.scored(label)


def write_results(
    path: Path, truth: Annotations, found: Detections, category_ids: Sequence[int | str]
) -> None:
    """COCO's results format, with the data's own ids. Written in pieces, to save memory."""
    image_ids = [truth.image_id(index) for index in range(len(truth))]
    corners = found.boxes
    extents = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]).round(4)
    columns = found.images, found.labels, extents, found.scores.astype(np.float64).round(9)
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        file.write("[")
        for start in range(0, len(extents), _ROWS_PER_WRITE):
            piece = (column[start : start + _ROWS_PER_WRITE].tolist() for column in columns)
            rows = [
                {"image_id": image_ids[i], "category_id": category_ids[c], "bbox": b, "score": s}
                for i, c, b, s in zip(*piece, strict=True)
            ]
            file.write(("," if start else "") + json.dumps(rows, separators=(",", ":"))[1:-1])
            note_progress()
        file.write("]\n")
