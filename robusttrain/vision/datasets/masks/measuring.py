"""Read or draw each image's mask, see how it fits, and count its values.

Nothing is decided here about classes, so changing those options needs no new scan.
"""

import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from robusttrain.errors import DataError
from robusttrain.vision.datasets import shapes
from robusttrain.vision.datasets.alignment import LabelledImage
from robusttrain.vision.datasets.findings import Findings
from robusttrain.vision.datasets.images import ImageFacts, open_rgb, turn_upright
from robusttrain.vision.datasets.masks import decoding
from robusttrain.vision.datasets.progress import map_with_progress
from robusttrain.vision.drawing import edges_of

KINDS = ("grey", "palette", "color", "shapes")
# One row for each distinct value of each mask. `index` is -1 unless the mask has a palette.
VALUE = np.dtype(
    [("image", "i4"), ("code", "i8"), ("index", "i2"), ("count", "i4"), ("solid", "i4")]
)
_IN_FILE_ORDER = ("labelme", "isat", "cvat", "via", "supervisely")
_ASPECT_TOLERANCE = 0.02
_THUMBNAIL = (128, 128)


class _NotAMask(DataError):
    kind = "not_a_mask"


class _OtherShape(DataError):
    kind = "mask_shape"


def measure(
    items: list[LabelledImage], root: Path, form: str, by_size: bool, findings: Findings
) -> tuple[list[LabelledImage], np.ndarray]:
    """The usable images, and their values. With `by_size`, a mask's own size says how it fits."""
    results = map_with_progress(partial(_measure, root, form, by_size), items, "Scanning masks")
    kept, rows = list[LabelledImage](), []
    for item, result in zip(items, results, strict=True):
        if isinstance(result, DataError):
            findings.add(
                getattr(result, "kind", "unreadable"), str(result).removeprefix(f"{root}/")
            )
            continue
        values, is_resized, empty = result
        values["image"], record = len(kept), item.record
        kept.append(item)
        rows.append(values.tobytes())
        findings.add("mask_resized", record.source, is_resized)
        if form != "masks":
            findings.add("empty_image", str(record.image), not record.boxes)
            findings.add("clipped_shape", record.place, 0 if by_size else _count_clipped(item))
            findings.add("empty_shape", record.place, empty)
            findings.add("box_as_mask", record.place, len(record.boxes) - len(record.shapes))
    values = np.frombuffer(b"".join(rows), VALUE)
    seen = set(np.unique(values["code"]).tolist()) if form != "masks" else set()
    for name in sorted({name for item in kept for name in item.record.names}):
        findings.add("hidden_class", count=decoding.label_code(name) not in seen, detail=name)
    return kept, values


def _measure(root: Path, form: str, by_size: bool, item: LabelledImage) -> tuple[Any, bool, int]:
    path = f"{root}/{item.record.source}"
    try:
        item.drawing = b"" if form == "masks" else _drawing(item, form, by_size)
        mask = decoding.draw_mask(item.drawing) if item.drawing else decoding.read_mask(path)
    except DataError:
        raise
    except ValueError as error:
        raise DataError(f"{item.record.place}: cannot be drawn: {error}. Correct it.") from None
    found = decoding.count_values(mask.pixels)
    if not item.drawing and decoding.is_photograph(found, mask):
        raise _NotAMask(
            f"{path}: has the many shades of a photograph, not a value for each class. "
            "Replace it with the mask."
        )
    frame, is_resized = (
        _fit_by_size(item.facts, mask, path) if by_size else ([2 * (item.turn == 1) - 1], False)
    )
    # labelme shows the image upright, so its points are in that frame wherever they can be.
    fits = frame[0] if form == "labelme" else sum(frame)
    stored_fit = (
        0.0 if fits else _stored_fit(f"{root}/{item.record.image}", mask, item.facts.orientation)
    )
    item.mask_facts = fits, stored_fit, KINDS.index(mask.kind), mask.lossy
    values = np.zeros(len(found.values), VALUE)
    values["code"] = decoding.codes_of(mask, found.values)
    values["index"] = found.values if mask.kind == "palette" else -1
    values["count"], values["solid"] = found.counts, found.solid
    return values, is_resized, mask.empty_shapes


def _count_clipped(item: LabelledImage) -> int:
    """The objects whose boxes lose a fifth or more at the image's edge."""
    corners = np.reshape(item.record.boxes, (-1, 2, 2)) * item.scale
    whole, inside = (np.ptp(x, axis=1).prod(1) for x in (corners, corners.clip(0, item.size)))
    return int(((inside > 0) & (inside < 0.8 * whole)).sum())


def _drawing(item: LabelledImage, form: str, by_size: bool) -> bytes:
    record, order = item.record, list(range(len(item.record.boxes)))
    size: Any = item.size if record.relative else np.divide(item.size, item.scale)
    if by_size and min(record.declared_size or [0]) > 0:
        size = record.declared_size
    outlines = [record.shapes.get(row) or [shapes.rectangle(record.boxes[row])] for row in order]
    # Later shapes cover earlier ones. Where the order means nothing, small ones stay visible.
    if form in _IN_FILE_ORDER:
        order = sorted(order, key=record.shapes.__contains__)  # a box may frame the outlines
    elif len({*record.names}) > 1:
        order = sorted(order, key=lambda row: -sum(map(shapes.area_of, outlines[row])))
    labels = [decoding.label_code(name) - decoding.LABEL_CODES for name in record.names]
    parts = [(labels[row], shape) for row in order for shape in outlines[row]]
    return shapes.encode(size, parts, item.size if record.relative else (1, 1))


def _fit_by_size(image: ImageFacts, mask: decoding.Mask, path: str) -> tuple[list[int], bool]:
    """1 if it fits the upright image, and -1 if the stored one; and whether it must be resized."""
    height, width = mask.pixels.shape
    upright = image.width, image.height
    stored = upright[::-1] if image.orientation >= 5 else upright
    frames = {1: upright} if image.orientation == 1 else {1: upright, -1: stored}
    exact = [frame for frame, size in frames.items() if size == (width, height)]
    fitting = exact or [
        frame
        for frame, size in frames.items()
        if abs(math.log(size[0] * height / (size[1] * width))) <= _ASPECT_TOLERANCE
    ]
    if not fitting:
        raise _OtherShape(
            f"{path}: is {width}x{height}, but its image is {image.width}x{image.height}, which is "
            "another shape. Export the mask again at the image's size."
        )
    return fitting, not exact


def _stored_fit(image_path: str, mask: decoding.Mask, orientation: int) -> float:
    """The log ratio of the image's contrast along the mask's outlines, rotated to unrotated."""
    grey = np.asarray(open_rgb(image_path).resize(_THUMBNAIL, Image.Resampling.BOX), np.float32)
    contrast = np.hypot(*np.gradient(grey, axis=(0, 1))).sum(axis=2) + 1
    small = Image.fromarray(mask.pixels).resize(_THUMBNAIL, Image.Resampling.NEAREST)
    turned, as_is = (edges_of(np.asarray(turn_upright(small, o))) for o in (orientation, 1))
    return math.log(contrast[turned].mean() / contrast[as_is].mean()) if as_is.any() else 0.0


def mask_turns(table: np.ndarray, frame: str) -> tuple[np.ndarray, str]:
    """The EXIF orientation to apply to each mask, and how those were decided that fit both ways.

    The sizes decide, except for square, upside-down or mirrored images. For those, `frame` does.
    With "auto" they follow the other images, or else the better fit of the mask's outlines.
    """
    unsure = table["frame"] == 0
    settled = set(table["frame"][(table["orientation"] != 1) & ~unsure].tolist())
    if frame != "auto":
        stored, reason = frame == "stored", "as options.mask_frame says"
    elif len(settled) == 1:
        stored, reason = settled == {-1}, "as the other masks are"
    else:
        fit = table["stored_fit"][unsure]
        stored, reason = bool(fit.size and fit.mean() > np.log(1.25)), "judging by their outlines"
    chosen, other = ("stored", "upright") if stored else ("upright", "stored")
    how = (
        f"{chosen} image, {reason}. If they lie wrongly on the contact sheet of `robusttrain "
        f"check`, set options.mask_frame={other}"
    )
    turned = (table["frame"] == -1) | (unsure & stored)
    return np.where(turned, table["orientation"], 1).astype(np.int8), how
