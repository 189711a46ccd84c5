"""labelme, the tools that copy its format, and ISAT: one JSON file of shapes per image."""

import base64
import math
from typing import Any

import numpy as np

from robusttrain.vision.datasets import shapes
from robusttrain.vision.datasets.boxes.annotations import CROWD, DIFFICULT, PLAIN
from robusttrain.vision.datasets.formats.parsing import LabelFile, coordinates, is_set, number
from robusttrain.vision.datasets.images import decode
from robusttrain.vision.datasets.shapes import DISC, LINE, POINT, TRACED, Shape

# Each type's kind of shape, and the fewest points with which it covers anything.
_TYPES = {
    **dict.fromkeys(["polygon", "rotation", "oriented_rectangle"], (TRACED, 3)),
    **dict.fromkeys(["rectangle", "circle", "mask"], (TRACED, 2)),
    **dict.fromkeys(["line", "linestrip"], (LINE, 2)),
    **dict.fromkeys(["point", "points"], (POINT, 1)),
}


def read(file: LabelFile) -> None:
    content, draws = file.json(), file.settings.draws
    size = content.get("imageWidth"), content.get("imageHeight")
    record = file.image(content.get("imagePath"), *size)
    record.has_copy = bool(content.get("imageData"))
    for item in content["shapes"] or []:
        name, points = file.name(item["label"]), coordinates(item["points"])
        form = str(item.get("shape_type") or "polygon").strip().lower()
        if draws and form not in _TYPES:
            raise file.error(f"has a shape of the unknown type {form!r}. Redraw it as a polygon.")
        kind, fewest = _TYPES.get(form, (TRACED, 0))
        shape, flag = Shape(kind, points), DIFFICULT if is_set(item.get("difficult")) else PLAIN
        if draws and len(points) < 2 * fewest:
            file.note("empty_shape")
        elif form == "rectangle" and not draws and name not in ("__ignore__", "_background_"):
            record.add(name, shapes.box_around([shape]), flag)  # two corners in any order, or four
        else:
            drawn = _as_drawn(file, form, shape, item)
            file.outline(record, name, [drawn], flag, item.get("group_id"))


def _as_drawn(file: LabelFile, form: str, shape: Shape, item: dict[str, Any]) -> Shape:
    points = shape.values
    if form == "rectangle":
        return shapes.rectangle(shapes.box_around([shape]), kind=TRACED)
    if form == "circle" and len(points) >= 4:
        (x, y), radius = points[:2], math.dist(points[:2], points[2:4])
        return Shape(DISC, [x - radius, y - radius, x + radius, y + radius])
    if form == "mask" and file.settings.draws:
        stencil = decode(file.source, base64.b64decode(item["mask"].rpartition("base64,")[2]))[0]
        return shapes.bitmap(np.asarray(stencil.convert("L")) > 0, *points[:2])
    return shape


def read_isat(file: LabelFile) -> None:
    content = file.json()
    info = content["info"]
    record = file.image(info.get("name"), info.get("width"), info.get("height"))
    for item in sorted(content["objects"], key=lambda item: number(item.get("layer", 0))):
        shape = Shape(TRACED, coordinates(item["segmentation"]))
        flag = CROWD if is_set(item.get("iscrowd")) else PLAIN
        file.outline(record, item["category"], [shape], flag, item.get("group") or None)
