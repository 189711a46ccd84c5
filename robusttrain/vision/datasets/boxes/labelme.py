"""labelme, and the tools that copy its format: one JSON file of shapes per image."""

import math
from collections.abc import Sequence
from typing import Any

from robusttrain.errors import DataError
from robusttrain.vision.datasets.boxes import parsing
from robusttrain.vision.datasets.boxes.annotations import DIFFICULT, PLAIN
from robusttrain.vision.datasets.boxes.folder import DataFolder, read_each, stem_of
from robusttrain.vision.datasets.boxes.records import Corners, Labels, Record

_NO_REGION = ("point", "points", "line", "linestrip")
_NO_OBJECT = ("__ignore__", "_background_")


def read_labelme(folder: DataFolder, sources: Sequence[str]) -> Labels:
    return read_each(folder, sources, "labelme JSON", _read_file)


def _read_file(folder: DataFolder, source: str, text: str) -> Record | None:
    content = parsing.parse_json(text, source)
    if not isinstance(content, dict) or "shapes" not in content:
        return None
    shapes = content["shapes"] or []
    if not isinstance(shapes, list) or not all(map(_is_shape, shapes)):
        raise DataError(f'{source}: every shape needs a "label" and "points". Save it again.')
    wanted = str(content.get("imagePath") or "")
    folder.note_if_foreign(wanted, source)
    size = parsing.declared_size(content.get("imageWidth"), content.get("imageHeight"))
    record = Record(source, None, wanted, stem_of(source), size)
    groups: dict[tuple[str, str], int] = {}
    for shape in shapes:
        name, group = parsing.class_name(shape["label"]), shape.get("group_id")
        if name in _NO_OBJECT:
            continue
        if shape.get("shape_type") in _NO_REGION:
            folder.findings.add("not_a_region", source)
            continue
        box, new = _box(shape), len(record.boxes)
        is_outline = shape.get("shape_type") != "rectangle"
        folder.findings.add("polygon", source, is_outline)
        # Outlines with one label and group are the visible parts of one object.
        is_part = is_outline and group is not None
        row = groups.setdefault((name, str(group)), new) if is_part else new
        if row == new:
            record.add(name, box, DIFFICULT if parsing.is_set(shape.get("difficult")) else PLAIN)
        else:
            both = record.boxes[row] + box
            record.boxes[row] = parsing.box_around(both[::2], both[1::2])
    return record


def _is_shape(shape: Any) -> bool:
    return (
        isinstance(shape, dict)
        and shape.get("label") not in (None, "")
        and isinstance(shape.get("points"), list)
        and all(isinstance(point, list) and len(point) == 2 for point in shape["points"])
    )


def _box(shape: dict[str, Any]) -> Corners:
    xs, ys = ([parsing.number(point[axis]) for point in shape["points"]] for axis in (0, 1))
    if shape.get("shape_type") == "circle" and len(xs) == 2:
        radius = math.hypot(xs[1] - xs[0], ys[1] - ys[0])
        return xs[0] - radius, ys[0] - radius, xs[0] + radius, ys[0] + radius
    return parsing.box_around(xs, ys)
