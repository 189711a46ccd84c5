"""The shapes that label files hold, the boxes around them, and the masks that they cover."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from robusttrain.vision.datasets.images import MAX_PIXELS

Corners = tuple[float, float, float, float]

# A POLYGON covers the pixels whose centres are inside it, as in COCO. A TRACED one goes through
# pixels, and covers those too, as in labelme. A DISC is given by two corners of its box.
POLYGON, TRACED, DISC, LINE, POINT, ROWS, COLUMNS = range(7)
_LINE_WIDTH, _POINT_RADIUS = 10, 5
_STEPS_PER_PIXEL = 256
_MAX_COORDINATE = 1e6
_MAX_CROSSINGS = 20_000_000


class Shape(NamedTuple):
    kind: int
    values: Any
    """x and y in turn. For ROWS and COLUMNS: left, top, width, height and the runs, zeros first."""


def rectangle(box: Sequence[float], degrees: float = 0, kind: int = POLYGON) -> Shape:
    """Turned clockwise around its centre."""
    left, top, right, bottom = box
    points = [left, top, right, top, right, bottom, left, bottom]
    centre = complex(left + right, top + bottom) / 2
    return Shape(kind, _turned(np.array(points, float), centre, degrees) if degrees else points)


def ellipse(x: float, y: float, across: float, down: float, degrees: float = 0) -> Shape:
    angles = np.arange(128) * math.tau / 128
    points = np.stack([x + across * np.cos(angles), y + down * np.sin(angles)], axis=1)
    return Shape(POLYGON, _turned(points.ravel(), complex(x, y), degrees))


def run_lengths(kind: int, place: Sequence[float], runs: Any) -> Shape:
    values = np.concatenate([place, np.asarray(runs, float)])
    if not (np.abs(values) <= MAX_PIXELS).all() or (values[2:] < 0).any():
        raise ValueError("a mask has a negative or huge size or run")
    values = values.astype(np.int32)
    if not 0 < values[4:].sum(dtype=np.int64) == int(values[2]) * int(values[3]) <= MAX_PIXELS:
        raise ValueError("a mask's runs do not add up to its size")
    return Shape(kind, values)


def bitmap(pixels: np.ndarray, left: float = 0, top: float = 0) -> Shape:
    flat = np.concatenate([[False], pixels.ravel()])
    ends = np.append(np.flatnonzero(flat[1:] != flat[:-1]), pixels.size)
    return run_lengths(ROWS, (left, top, *pixels.shape[::-1]), np.diff(ends, prepend=0))


def box_around(shapes: Iterable[Shape]) -> Corners:
    """NaN if there is no point, or one that is not a number."""
    values: list[float] = []
    for shape in shapes:
        values.extend(_corners_of_runs(shape) if shape.kind >= ROWS else shape.values)
    if not values or len(values) % 2 or math.isnan(sum(values)):
        return math.nan, math.nan, math.nan, math.nan
    return min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])


def area_of(shape: Shape) -> float:
    if shape.kind >= ROWS:
        return float(shape.values[5::2].sum())
    xs, ys = shape.values[::2], shape.values[1::2]
    return (
        abs(
            sum(
                x * ys[at - 1] - xs[at - 1] * y
                for at, (x, y) in enumerate(zip(xs, ys, strict=False))
            )
        )
        / 2
    )


def encode(size: Sequence[float], shapes: list[tuple[int, Shape]], scale: Sequence[float]) -> bytes:
    """A canvas with shapes and their 32-bit labels, as whole numbers that `draw` takes."""
    if not 0 < round(size[0]) * round(size[1]) <= MAX_PIXELS:
        raise ValueError(f"its declared size is not 1 to {MAX_PIXELS:,} pixels")
    parts: list[Any] = [np.rint(size)]
    for label, (kind, values) in shapes:
        if kind == COLUMNS and (values[2:4] != parts[0]).any():
            raise ValueError(
                f"its RLE is {values[2]}x{values[3]}, which is not its image's size (if the image "
                "was resized, set options.declared_size=rescale)"
            )
        if kind < ROWS:
            values = np.reshape(np.asarray(values, float), (-1, 2)) * scale
            if not (np.abs(values) < _MAX_COORDINATE).all():
                raise ValueError("a point is no number, or lies nowhere near the image")
            values = np.trunc(values.ravel() * _STEPS_PER_PIXEL)
        parts += [[label - 2**31, kind, len(values)], values]
    return np.concatenate(parts).astype(np.int32).tobytes()


def draw(encoded: bytes) -> tuple[np.ndarray, list[int], int]:
    """The pixels, the labels for their values from 1, and how many shapes cover nothing."""
    numbers = np.frombuffer(encoded, np.int32)
    canvas, inks = Image.new("L", tuple(numbers[:2].tolist())), dict[int, int]()
    at, empty = 2, 0
    while at < len(numbers):
        label, kind, count = numbers[at : at + 3].tolist()
        values, at = numbers[at + 3 : at + 3 + count], at + 3 + count
        if (ink := inks.setdefault(label + 2**31, len(inks) + 1)) > 255:
            raise ValueError("one image has over 255 classes")
        shape = Shape(kind, values if kind >= ROWS else values / _STEPS_PER_PIXEL)
        empty += not _paint(canvas, shape, ink)
    return np.asarray(canvas), list(inks), empty


def _paint(canvas: Image.Image, shape: Shape, ink: int) -> bool:
    kind, values = shape
    if len(values) < (6 if kind in (POLYGON, TRACED) else 2):
        return False
    if kind == POLYGON or kind >= ROWS:
        left, top, stencil = _fill(values, canvas.size) if kind == POLYGON else _decode(shape)
        stencil = stencil[: max(canvas.height - top, 0), : max(canvas.width - left, 0)]
        if covers := bool(stencil.any()):
            canvas.paste(ink, (left, top), Image.fromarray(stencil))
        return covers
    pen, points = ImageDraw.Draw(canvas), values.reshape(-1, 2)
    if kind == TRACED:
        pen.polygon(values.tolist(), fill=ink, outline=ink)
    elif kind == LINE:
        pen.line(values.tolist(), fill=ink, width=_LINE_WIDTH)
    else:
        discs = np.hstack([points - _POINT_RADIUS, points + _POINT_RADIUS])
        for corners in discs if kind == POINT else [values]:
            pen.ellipse(corners.tolist(), fill=ink, outline=ink)
    return bool((points.max(0) >= 0).all() and (points.min(0) < canvas.size).all())


def _fill(values: np.ndarray, size: tuple[int, int]) -> tuple[int, int, np.ndarray]:
    """By the even-odd rule, at the pixels' centres. Pillow would add the outline to the area."""
    start = values.reshape(-1, 2) - 0.5
    end = np.concatenate([start[1:], start[:1]])
    upward = start[:, 1:] > end[:, 1:]
    start, end = np.where(upward, end, start), np.where(upward, start, end)
    bounds = np.ceil([np.minimum(start, end).min(0), np.maximum(start, end).max(0)])
    (left, top), (right, bottom) = bounds.clip(0, size).astype(int).tolist()
    first, last = np.ceil([start[:, 1], end[:, 1]]).clip(top, bottom).astype(int)
    if (counts := last - first).sum() > _MAX_CROSSINGS:
        raise ValueError("a polygon is far too intricate")
    edge = np.repeat(np.arange(len(start)), counts)
    rows = np.arange(len(edge)) + (last - np.cumsum(counts))[edge]
    (x, y), (across, down) = start[edge].T, (end - start)[edge].T
    columns = np.ceil(x + (rows - y) * across / down).clip(left, right).astype(int)
    crossings = np.zeros((bottom - top, right - left + 1), np.uint8)
    np.add.at(crossings, (rows - top, columns - left), 1)
    return left, top, (crossings.cumsum(1, dtype=np.uint8)[:, :-1] & 1).astype(bool)


def _decode(shape: Shape) -> tuple[int, int, np.ndarray]:
    """Only the lines that hold a part of the object, since the image may be far larger."""
    left, top, width, height = shape.values[:4].tolist()
    side = width if shape.kind == ROWS else height
    runs = shape.values[4 : len(shape.values) // 2 * 2].copy()
    skipped = int(runs[:1].sum()) // side
    runs[:1] -= skipped * side
    flat = np.repeat(np.arange(len(runs)) % 2 == 1, runs)
    lines = np.pad(flat, (0, -len(flat) % side)).reshape(-1, side)
    return (left, top + skipped, lines) if shape.kind == ROWS else (left + skipped, top, lines.T)


def _corners_of_runs(shape: Shape) -> list[float]:
    left, top, stencil = _decode(shape)
    columns, rows = (np.flatnonzero(stencil.any(axis)) for axis in (0, 1))
    if not rows.size:
        return [left, top]
    return [left + columns[0], top + rows[0], left + columns[-1] + 1, top + rows[-1] + 1]


def _turned(values: np.ndarray, centre: complex, degrees: float) -> list[float]:
    with np.errstate(all="ignore"):  # what is no number is reported with its box
        points = (values.view(complex) - centre) * np.exp(1j * np.radians(degrees)) + centre
        return points.view(float).round(6).tolist()
