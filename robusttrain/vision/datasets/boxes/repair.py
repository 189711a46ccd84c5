"""Convert boxes to pixels of the upright image, repair or drop bad ones, and pack the rest."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from robusttrain.vision.datasets.boxes.alignment import LabelledImage
from robusttrain.vision.datasets.boxes.annotations import CROWD, DIFFICULT, Annotations
from robusttrain.vision.datasets.boxes.findings import Findings
from robusttrain.vision.datasets.packed import PackedStrings

_ROUNDING = 0.51  # a box may pass the edge by this many pixels without a finding


def pack(
    items: list[LabelledImage], classes: Sequence[str], root: Path, findings: Findings
) -> Annotations:
    records = [item.record for item in items]
    image = np.repeat(np.arange(len(items)), [len(record.boxes) for record in records])
    label_of = {name: label for label, name in enumerate(classes)}
    labels = np.array([label_of.get(n, -1) for r in records for n in r.names], np.int64)
    flags = np.fromiter(chain.from_iterable(r.flags for r in records), np.int8)
    areas = np.fromiter(chain.from_iterable(r.areas for r in records), np.float64)
    boxes = np.array([box for r in records for box in r.boxes], np.float64).reshape(-1, 4)
    keep = np.ones(len(boxes), bool)

    def report(kind: str, rows: Any, drop: bool = False) -> None:
        for index, count in zip(*np.unique(image[rows & keep], return_counts=True), strict=True):
            findings.add(kind, _place(items[index]), int(count))
        if drop:
            keep[rows] = False

    report("other_class", labels < 0, drop=True)
    report("invalid_box", ~(np.abs(boxes) < 1e12).all(1), drop=True)
    boxes[~keep] = 0
    report("empty_box", (boxes[:, :2] == boxes[:, 2:]).any(1), drop=True)
    report("inverted_box", (boxes[:, :2] > boxes[:, 2:]).any(1))

    scales = np.array([item.scale for item in items], np.float64).reshape(-1, 2)[image]
    sizes = np.array([(f.facts.height, f.facts.width) for f in items], np.int64).reshape(-1, 2)
    corners = _upright(boxes.reshape(-1, 2, 2) * scales[:, None], items, image)
    clipped = corners.clip(0, sizes[image][:, None, ::-1])
    sides = clipped[:, 1] - clipped[:, 0]
    report("outside_box", (sides <= 0).any(1), drop=True)
    report("clipped_box", (np.abs(clipped - corners) > _ROUNDING).any((1, 2)))
    boxes, areas = clipped.reshape(-1, 4), areas * scales.prod(1)
    # Some converters write 0 or 1 for every area, or a fraction of the image.
    areas = np.where(np.isfinite(areas) & (areas > 1), areas, sides.prod(1))

    report("crowd", flags == CROWD)
    report("difficult", flags == DIFFICULT)
    report("duplicate_box", _repeats(np.column_stack([image, labels, boxes])))
    counts = np.bincount(image[keep], minlength=len(items))
    for index in np.flatnonzero(counts == 0):
        findings.add("empty_image", str(records[index].image))
    ids = [record.id for record in records]
    if len(set(ids)) < len(ids):  # files that were merged, or one name in several folders
        ids = [str(record.image) for record in records]
    return Annotations(
        PackedStrings(f"{root}/{record.image}" for record in records),
        PackedStrings(map(str, ids)),
        np.array([isinstance(each, int) for each in ids], bool),
        sizes,
        np.concatenate([[0], np.cumsum(counts)]),
        *(column[keep] for column in (boxes, labels, areas, flags)),
    )


def _place(item: LabelledImage) -> str:
    """The label file, and also the image if that file labels many images."""
    source, image = item.record.source, str(item.record.image)
    return source if Path(source).stem == Path(image).stem else f"{source} ({image})"


def _upright(corners: np.ndarray, items: list[LabelledImage], image: np.ndarray) -> np.ndarray:
    """Apply each image's EXIF orientation to [N, 2, 2] corners. The top left comes first."""
    turns = np.array([item.turn for item in items], np.int64)[image]
    sizes = np.array([item.size for item in items], np.float64).reshape(-1, 2)[image]
    mirrored = np.stack([np.isin(turns, (2, 3, 7, 8)), np.isin(turns, (3, 4, 6, 7))], axis=1)
    corners = np.where(mirrored[:, None], sizes[:, None] - corners, corners)
    corners = np.where((turns >= 5)[:, None, None], corners[:, :, ::-1], corners)
    return np.sort(corners, axis=1)


def _repeats(rows: np.ndarray) -> np.ndarray:
    order = np.lexsort((rows[:, 1], rows[:, 3], rows[:, 2], rows[:, 0]))
    repeated = np.zeros(len(rows), bool)
    repeated[order[1:]] = (rows[order[1:]] == rows[order[:-1]]).all(1)
    return repeated
