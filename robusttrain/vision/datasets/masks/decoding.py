"""Decode a mask into codes, and count them.

A code is a pixel's value whatever the file's mode: a grey level or index stands for itself, and
colours and the class names of shapes have ranges of their own.
"""

import os
import statistics
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from robusttrain.errors import DataError
from robusttrain.vision.datasets import shapes
from robusttrain.vision.datasets.images import decode, turn_upright
from robusttrain.vision.datasets.masks.benchmarks import Color
from robusttrain.vision.drawing import edges_of
from robusttrain.watch.heartbeat import note_progress

COLOR_CODES = 1 << 32
LABEL_CODES = 2 << 32
SURELY_A_MASK = 7  # the likeness of few values in a lossless format
_MOST_CODES_KEPT = 1024
_SAMPLED_FILES = 5


@dataclass
class Mask:
    """`pixels` holds codes, or indices into `table` (a palette, or the shapes' classes)."""

    pixels: np.ndarray
    kind: str  # "grey", "palette", "color" or "shapes"
    table: np.ndarray | None = None
    lossy: bool = False
    empty_shapes: int = 0


@dataclass
class ValueCounts:
    """A mask's distinct values. `solid` counts pixels whose four neighbours are equal to them."""

    values: np.ndarray
    counts: np.ndarray
    solid: np.ndarray


def color_code(color: Color) -> int:
    red, green, blue = color
    return red if red == green == blue else COLOR_CODES | red << 16 | green << 8 | blue


def color_of(code: int) -> Color | None:
    if COLOR_CODES <= code < LABEL_CODES:
        return code >> 16 & 255, code >> 8 & 255, code & 255
    return (code, code, code) if 0 <= code <= 255 else None


def colors_of(codes: np.ndarray) -> np.ndarray:
    """[N, 3]; a grey level or an index counts as a grey."""
    channels = (codes[:, None] >> np.array([16, 8, 0])) & 255
    return np.where(codes[:, None] >> 32 == 1, channels, codes[:, None]).astype(np.float64)


def show_code(code: int) -> str:
    color = color_of(code) if 255 < code < LABEL_CODES else None
    return show_color(color) if color else str(code)


def show_color(color: Color) -> str:
    return "#{:02X}{:02X}{:02X}".format(*color)


def label_code(label: str) -> int:
    return LABEL_CODES | zlib.crc32(label.encode("utf-8", "replace"))


def packed_to_codes(packed: np.ndarray) -> np.ndarray:
    """Codes from colours that are packed as 0xRRGGBB."""
    packed = packed.astype(np.int64)
    return np.where(packed == (packed & 255) * 0x010101, packed & 255, packed | COLOR_CODES)


def read_mask(path: Path | str) -> Mask:
    """The mask, upright by its own EXIF tag. Colour pixels come packed: see `codes_of`."""
    image, orientation = decode(path)
    if bands := image.info.get("unread_bands"):
        raise DataError(
            f"{path}: has {bands} bands. Save the mask as one, with a value for each class."
        )
    lossy = image.format in ("JPEG", "MPO") or (image.format == "WEBP" and _is_lossy_webp(path))
    image = turn_upright(image, orientation)
    if image.mode == "P":
        palette = np.zeros((256, 3), np.uint8)
        colors = np.array(image.getpalette("RGB") or [], np.uint8).reshape(-1, 3)[:256]
        palette[: len(colors)] = colors
        return Mask(np.asarray(image), "palette", packed_to_codes(_pack(palette)))
    if image.mode in ("1", "L"):
        return Mask(np.asarray(image.convert("L")), "grey", lossy=lossy)
    if image.mode[0] in "IF":
        return Mask(_whole_numbers(np.asarray(image), path), "grey")
    pixels = _flatten_alpha(image, path)
    if (pixels[..., 0] == pixels[..., 1]).all() and (pixels[..., 0] == pixels[..., 2]).all():
        return Mask(np.ascontiguousarray(pixels[..., 0]), "grey", lossy=lossy)
    return Mask(_pack(pixels), "color", lossy=lossy)


def draw_mask(drawing: bytes) -> Mask:
    pixels, labels, empty = shapes.draw(drawing)
    table = np.array([0, *(LABEL_CODES | label for label in labels)], np.int64)  # 0: no shape
    return Mask(pixels, "shapes", table, empty_shapes=empty)


def foreground(path: Path) -> np.ndarray:
    """Of a mask of one class. Blends at its edges go to the nearer side."""
    mask = read_mask(path)
    values, places = np.unique(mask.pixels, return_inverse=True)
    shades = colors_of(codes_of(mask, values)).max(axis=1)
    shades = values if mask.kind == "palette" and not shades.any() else shades
    if not mask.lossy and 2 < len(values) < 8 and count_values(mask.pixels).solid[1:-1].any():
        raise DataError(f"{path}: holds {len(values)} values, where a class's mask has two.")
    return (shades > (max(shades.max(), 64 * mask.lossy) / 2))[places].reshape(mask.pixels.shape)


def codes_of(mask: Mask, values: np.ndarray) -> np.ndarray:
    """The codes of `values`, which are from `mask.pixels`. For a palette, its colours' codes."""
    if mask.table is not None:
        return mask.table[values]
    return packed_to_codes(values) if mask.kind == "color" else values.astype(np.int64)


def runs_of(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(values, lengths) of the runs, row after row: a mask has far fewer runs than pixels."""
    flat = pixels.ravel()
    starts = np.concatenate([[0], np.flatnonzero(flat[1:] != flat[:-1]) + 1])
    return flat[starts], np.diff(starts, append=flat.size)


def count_values(pixels: np.ndarray) -> ValueCounts:
    run_values, lengths = runs_of(pixels)
    values, run_places = np.unique(run_values, return_inverse=True)
    counts = np.bincount(run_places, lengths).astype(np.int64)
    on_edge = np.searchsorted(values, pixels[edges_of(pixels)])
    solid = counts - np.bincount(on_edge, minlength=len(values))
    kept = np.sort(np.lexsort((-counts, -solid))[:_MOST_CODES_KEPT])
    return ValueCounts(values[kept], counts[kept], solid[kept])


def is_photograph(found: ValueCounts, mask: Mask) -> bool:
    values = found.values
    are_indices = values[-1] < 200 and values[0] == 0 and len(values) == values[-1] + 1 <= 64
    flat_enough = (0.1 if mask.lossy else 0.25) * mask.pixels.size
    return len(values) > 40 and not are_indices and found.solid.sum() < flat_enough


def mask_likeness(root: Path, names: list[str]) -> int:
    """0 for photographs. Few values, a lossless format and one channel each raise the score."""
    scores = []
    for name in names[:: max(1, len(names) // _SAMPLED_FILES)][:_SAMPLED_FILES]:
        with suppress(DataError):
            mask = read_mask(root / name)
            found = count_values(mask.pixels)
            few = len(found.values) <= 32
            is_flat = few or found.solid.sum() >= 0.6 * mask.pixels.size
            scores.append(
                int(is_flat) * (1 + 4 * few + 2 * (not mask.lossy) + (mask.kind != "color"))
            )
    note_progress()
    return statistics.median_low(scores or [0])


def _pack(colors: np.ndarray) -> np.ndarray:
    red, green, blue = (colors[..., channel].astype(np.int32) for channel in range(3))
    return red << 16 | green << 8 | blue


def _flatten_alpha(image: Image.Image, path: Path | str) -> np.ndarray:
    """Paint programs leave the unlabelled part transparent, whatever colour lies under it."""
    if "A" not in image.getbands():
        return np.asarray(image.convert("RGB"))
    pixels = np.array(image.convert("RGBA"))
    colors, alpha = pixels[..., :3], pixels[..., 3]
    if alpha.min() == 255 or (not alpha.any() and (colors != colors[0, 0]).any()):
        return colors
    if not colors[alpha > 0].any():  # drawn in black: the label is in the alpha alone
        return np.repeat(alpha[..., None], 3, axis=2)
    opaque_black = (alpha == 255) & ~colors.any(axis=2)
    if min(opaque_black.mean(), (alpha == 0).mean()) > 0.005:
        raise DataError(
            f"{path}: has transparent areas and black ones, which would both be read as 0. Paint "
            "the black class in another colour or, if they are one class, save it without alpha."
        )
    colors[alpha == 0] = 0
    return colors


def _whole_numbers(values: np.ndarray, path: Path | str) -> np.ndarray:
    values = (
        np.where(np.isnan(values) | (values <= -9999), -1, values)
        if values.dtype.kind != "u"
        else values
    )  # "no data"
    if values.dtype.kind == "f" and not ((values < 2**31).all() and (values % 1 == 0).all()):
        raise DataError(f"{path}: holds fractions, not class values. Save whole numbers in it.")
    values = values.astype(np.int32)
    stem = os.path.splitext(path)[0]
    if stem.lower().endswith("_instanceids"):  # Cityscapes: id * 1000 + the instance
        return np.where(values >= 1000, values // 1000, values)
    return values


def _is_lossy_webp(path: Path | str) -> bool:
    with open(path, "rb") as file:
        return b"VP8L" not in file.read(4096)
