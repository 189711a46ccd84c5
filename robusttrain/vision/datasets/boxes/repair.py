"""Convert boxes to pixels of the upright image, repair or drop bad ones, and pack the rest."""

from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from robusttrain.errors import DataError
from robusttrain.vision.datasets.alignment import LabelledImage
from robusttrain.vision.datasets.audit import NOT_READY
from robusttrain.vision.datasets.boxes.annotations import CROWD, DIFFICULT
from robusttrain.vision.datasets.findings import Findings
from robusttrain.vision.datasets.settings import ReadSettings

BOX = np.dtype(
    [("image", "i4"), ("label", "i4"), ("box", "f8", 4), ("area", "f8"), ("flag", "i1")], align=True
)
_MIN_BOXES = 20
_ROUNDING = 0.51  # a box may pass the edge by this many pixels without a finding


def pack(
    items: list[LabelledImage],
    classes: list[str],
    root: Path,
    settings: ReadSettings,
    findings: Findings,
) -> np.ndarray:
    records = [item.record for item in items]
    image = np.repeat(np.arange(len(items)), [len(record.boxes) for record in records])
    label_of = {name: label for label, name in enumerate(classes)}
    labels = np.array([label_of[n] for r in records for n in r.names], np.int64)
    flags = np.fromiter(chain.from_iterable(r.flags for r in records), np.int8)
    areas = np.fromiter(chain.from_iterable(r.areas for r in records), np.float64)
    boxes = np.fromiter(chain.from_iterable(b for r in records for b in r.boxes), float).reshape(
        -1, 4
    )
    keep = np.ones(len(boxes), bool)

    def report(kind: str, rows: Any, drop: bool = False) -> None:
        for index, count in zip(*np.unique(image[rows & keep], return_counts=True), strict=True):
            findings.add(kind, records[index].place, int(count))
        if drop:
            keep[rows] = False

    report("invalid_box", ~(np.abs(boxes) < 1e12).all(1), drop=True)
    boxes[~keep] = 0
    report("empty_box", (boxes[:, :2] == boxes[:, 2:]).any(1), drop=True)
    report("inverted_box", (boxes[:, :2] > boxes[:, 2:]).any(1))

    scales = np.array([item.scale for item in items], np.float64).reshape(-1, 2)[image]
    sizes = np.array([(f.facts.height, f.facts.width) for f in items], np.int64).reshape(-1, 2)
    if settings.box_format == "auto" and (inverted := findings.count("inverted_box")) >= 3:
        fit = ((boxes[:, :2] + boxes[:, 2:]) * scales <= sizes[image][:, ::-1] + 1).all()
        if inverted > len(boxes) * (0.25 if fit else 0.5) and not settings.old_rules:
            raise DataError(
                f"{root}: {inverted:,} of {len(boxes):,} boxes end before they begin, as in "
                f"{findings.first('inverted_box')}. If their corners hold x, y, width and height, "
                "set options.box_format=xywh. If they are only swapped, set "
                "options.box_format=corners."
            )
    corners = _upright(boxes.reshape(-1, 2, 2) * scales[:, None], items, image)
    clipped = corners.clip(0, sizes[image][:, None, ::-1])
    sides = clipped[:, 1] - clipped[:, 0]
    report("outside_box", (sides <= 0).any(1), drop=True)
    report("clipped_box", (np.abs(clipped - corners) > _ROUNDING).any((1, 2)))
    is_cut = keep & (sides.prod(1) < 0.8 * (corners[:, 1] - corners[:, 0]).prod(1))
    boxes, areas = clipped.reshape(-1, 4), areas * scales.prod(1)
    # Some converters write 0 or 1 for every area, or a fraction of the image.
    areas = np.where(np.isfinite(areas) & (areas > 1), areas, sides.prod(1))

    report("crowd", flags == CROWD)
    report("difficult", flags == DIFFICULT)
    report("duplicate_box", _repeats(np.column_stack([image, labels, boxes])))
    outside, kept = findings.count("outside_box"), keep.sum()
    if outside > kept and (outside >= _MIN_BOXES or not kept):
        raise DataError(
            f"{root}: {outside:,} of {outside + kept:,} boxes lie outside their images, as in "
            f"{findings.first('outside_box')}. The labels belong to images of another size: "
            "restore those, or state that size in the labels."
        )
    if 2 * (spoilt := (~keep | is_cut | (flags == CROWD)).sum()) > len(keep):
        reason = (
            f"{spoilt:,} of the {len(keep):,} boxes are left out, crowds, or cut by a fifth or more"
        )
        findings.add(NOT_READY, detail=reason)
    rows = np.zeros(kept, BOX)
    columns: list[np.ndarray] = [image, labels, boxes, areas, flags]
    for name, column in zip(BOX.names or (), columns, strict=True):
        rows[name] = column[keep]
    return rows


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
