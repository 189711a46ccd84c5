"""The VGG Image Annotator, versions 1 and 2: a project, or its annotations as JSON or CSV."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from robusttrain.vision.datasets import shapes
from robusttrain.vision.datasets.formats.parsing import (
    CLASS_FIELDS,
    LabelFile,
    coordinates,
    number,
    plain_key,
)
from robusttrain.vision.datasets.formats.tables import rows_of
from robusttrain.vision.datasets.records import Record


def read(file: LabelFile) -> None:
    regions = [region for region in _regions(file) if region[1]]
    filled = Counter(key for *_, attributes in regions for key, x in attributes.items() if x)
    usual = [key for key in filled if 2 * filled[key] >= len(regions) and key != "image_quality"]
    field = file.class_field(filled if file.settings.class_field else usual, CLASS_FIELDS, True)
    file.findings.add("no_class_column", file.source, bool(filled and not field), ", ".join(filled))
    # A project lists every image, also those that nobody has looked at yet.
    for record in {*file.records.values()} - {record for record, *_ in regions}:
        if file.settings.unlabelled == "skip":
            del file.records[record.wanted]
    file.findings.add_each(
        "assumed_empty", sorted({*file.records} - {r.wanted for r, *_ in regions})
    )
    for record, geometry, attributes in regions:
        label, file.current = attributes.get(field) if field else "object", record
        if isinstance(label, dict):  # checkboxes
            label = "+".join(key for key, is_checked in label.items() if is_checked)
        if label is None or not str(label).strip():
            file.findings.add("unnamed_object", record.place)
        else:
            _read_shape(file, record, file.name(label), geometry)


def _regions(file: LabelFile) -> Iterator[tuple[Record, Any, Any]]:
    if not file.source.lower().endswith(".json"):
        for _, row in rows_of(file):
            cells = row["regionshapeattributes"], row["regionattributes"]
            yield file.image(row["filename"]), json.loads(cells[0]), json.loads(cells[1])
        return
    content = file.json()
    content = content.get("_via_img_metadata", content) if isinstance(content, dict) else content
    for entry in _items(content):
        record = file.image(entry["filename"])
        for region in _items(entry["regions"]):
            yield record, region["shape_attributes"], region.get("region_attributes") or {}


def _items(values: Any) -> list[Any]:
    return list(values.values() if isinstance(values, dict) else values)


def _read_shape(file: LabelFile, record: Record, name: str, geometry: dict[str, Any]) -> None:
    def values(keys: str) -> list[float]:
        return [number(geometry[key]) for key in keys.split()]

    form = plain_key(geometry["name"])
    if form == "rect":
        x, y, width, height = values("x y width height")
        return record.add(name, (x, y, x + width, y + height))
    if form in ("circle", "ellipse"):
        x, y, across, down = values("cx cy r r" if form == "circle" else "cx cy rx ry")
        shape = shapes.ellipse(x, y, across, down, math.degrees(number(geometry.get("theta", 0))))
    elif form == "point":
        shape = shapes.Shape(shapes.POINT, values("cx cy"))
    elif form not in ("polygon", "polyline"):
        raise ValueError(f"{geometry['name']!r} is no kind of region")
    else:
        points = coordinates(zip(geometry["all_points_x"], geometry["all_points_y"], strict=True))
        # People draw outlines with the line tool too, and end them where they began.
        is_closed = form == "polygon" or (
            len(points) > 6 and math.dist(points[:2], points[-2:]) < 5
        )
        shape = shapes.Shape(shapes.POLYGON if is_closed else shapes.LINE, points)
    file.outline(record, name, [shape])
