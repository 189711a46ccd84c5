"""Turn labelme's JSON files into masks."""

import base64
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from robusttrain.config.text import read_text
from robusttrain.errors import DataError
from robusttrain.vision.datasets.images import MAX_PIXELS, decode
from robusttrain.vision.datasets.masks.decoding import Mask, label_code, read_mask
from robusttrain.vision.datasets.masks.label_maps import plain_label

_MAX_BYTES = 256 * 2**20
_MAX_COORDINATE = 1e6
_LINE_WIDTH = 10
_POINT_RADIUS = 5
_FEWEST_POINTS = {
    "polygon": 3,
    "rectangle": 2,
    "rotation": 3,
    "oriented_rectangle": 3,
    "circle": 2,
    "line": 2,
    "linestrip": 2,
    "point": 1,
    "points": 1,
    "mask": 2,
}


def is_labelme(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            head = file.read(8192).replace(b"\0", b"")
    except OSError:
        return True  # so that the scan reports it
    return any(key in head for key in (b'"shapes"', b'"imageData"', b'"imagePath"'))


def image_reference(path: Path) -> tuple[str, bool]:
    """The name of the image that the file was drawn on, and whether it carries a copy."""
    try:
        document = _load(path)
    except DataError:
        return "", False
    name = str(document.get("imagePath") or "").replace("\\", "/").rpartition("/")[2]
    return name, bool(document.get("imageData"))


def embedded_image(path: Path | str) -> bytes | None:
    """The image inside a labelme file; None when `path` is an image file itself."""
    if not str(path).lower().endswith(".json"):
        return None
    return _from_base64(_load(path).get("imageData"), path)


def read_or_draw(path: Path | str, image_size: tuple[int, int]) -> Mask:
    """A mask image, or the shapes of a labelme file. Later shapes cover earlier ones."""
    if not str(path).lower().endswith(".json"):
        return read_mask(path)
    document = _load(path)
    canvas = Image.new("L", _declared_size(document, path) or image_size)
    labels: list[str] = []
    empty = 0
    for number, shape in enumerate(document["shapes"], 1):
        label, kind, points = _parse_shape(shape, f"{path}: shape {number}")
        if len(points) < _FEWEST_POINTS[kind]:
            empty += 1
            continue
        if label not in labels:
            labels.append(label)
        if len(labels) > 255:
            raise DataError(f"{path}: has over 255 labels. Use one label for each class.")
        ink = labels.index(label) + 1
        if kind == "mask":
            stencil = decode(path, data=_from_base64(shape.get("mask"), path))[0].convert("L")
            corner = int(points[0][0]), int(points[0][1])
            canvas.paste(ink, corner, stencil.point(lambda value: 255 * (value > 0)))
        else:
            _draw(ImageDraw.Draw(canvas), kind, points, ink)
    table = np.array([0, *map(label_code, labels)], np.int64)  # 0 where there is no shape
    return Mask(np.asarray(canvas), "labelme", table, labels=tuple(labels), empty_shapes=empty)


def _draw(pen: ImageDraw.ImageDraw, kind: str, points: list[tuple[float, float]], ink: int) -> None:
    def disc(x: float, y: float, radius: float) -> None:
        pen.ellipse((x - radius, y - radius, x + radius, y + radius), fill=ink, outline=ink)

    if kind == "rectangle":  # two corners in any order, or all four
        xs, ys = zip(*points, strict=True)
        pen.rectangle((min(xs), min(ys), max(xs), max(ys)), fill=ink, outline=ink)
    elif kind == "circle":
        disc(*points[0], math.dist(points[0], points[1]))
    elif kind in ("line", "linestrip"):
        pen.line(points, fill=ink, width=_LINE_WIDTH)
    elif kind in ("point", "points"):
        for point in points:
            disc(*point, _POINT_RADIUS)
    else:
        pen.polygon(points, fill=ink, outline=ink)


def _parse_shape(shape: Any, place: str) -> tuple[str, str, list[tuple[float, float]]]:
    try:
        label = "" if shape["label"] is None else plain_label(shape["label"])
        kind = str(shape.get("shape_type") or "polygon").strip().lower()
        points = [(float(x), float(y)) for x, y in shape["points"]]
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        raise DataError(f"{place} lacks a label or a list of [x, y] points. Redraw it.") from None
    if not label:
        raise DataError(f"{place} has an empty label. Name it in labelme.")
    if kind not in _FEWEST_POINTS:
        raise DataError(f"{place} is of the unknown type {kind!r}. Redraw it as a polygon.")
    if not all(abs(value) < _MAX_COORDINATE for point in points for value in point):
        raise DataError(f"{place} has a point that lies nowhere near the image. Redraw it.")
    return label, kind, points


def _declared_size(document: dict[str, Any], path: Path | str) -> tuple[int, int] | None:
    try:
        width, height = int(document["imageWidth"]), int(document["imageHeight"])
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
    if width * height > MAX_PIXELS:
        raise DataError(f"{path}: declares over {MAX_PIXELS:,} pixels. Correct its imageWidth.")
    return (width, height) if min(width, height) > 0 else None


def _load(path: Path | str) -> dict[str, Any]:
    text = read_text(path, _MAX_BYTES)
    try:
        document = json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path}: is not valid JSON ({error}). Save it again in labelme.") from None
    if not isinstance(document, dict) or not isinstance(document.get("shapes"), list):
        raise DataError(f'{path}: has no list of "shapes". Save it again in labelme.')
    return document


def _from_base64(text: Any, path: Path | str) -> bytes:
    try:
        return base64.b64decode(text.rpartition("base64,")[2])
    except (AttributeError, ValueError):
        raise DataError(f"{path}: holds a damaged picture. Save it again in labelme.") from None
