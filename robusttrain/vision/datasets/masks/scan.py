"""Read every image and mask of a folder once, and keep the results as arrays.

Nothing is decided here about classes, so changing those options needs no new scan.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from robusttrain.errors import DataError
from robusttrain.vision.datasets.cache import Scan, cached_scan
from robusttrain.vision.datasets.images import ImageFacts, inspect_image, open_rgb, turn_upright
from robusttrain.vision.datasets.masks import decoding, labelme
from robusttrain.vision.datasets.masks.pairing import Pairing, find_pairs
from robusttrain.vision.datasets.masks.split_lists import UNLISTED, read_splits
from robusttrain.vision.datasets.packed import PackedStrings
from robusttrain.vision.datasets.progress import map_with_progress
from robusttrain.vision.datasets.walk import FileList
from robusttrain.vision.drawing import edges_of

KINDS = ("grey", "palette", "color", "labelme")
SPLITS = ("", "train", "val", "test", UNLISTED)

PAIR = np.dtype(
    [
        ("width", "i4"),
        ("height", "i4"),
        ("orientation", "i1"),
        ("frame", "i1"),  # the mask's size fits: 1 the upright image, -1 the stored one, 0 both
        ("stored_fit", "f4"),  # above 0 if its outlines fit the stored image's edges better
        ("resized", "?"),
        ("kind", "i1"),
        ("lossy", "?"),
        ("split", "i1"),
        ("tested", "?"),  # in the test split, even if it is in another too
        ("digest", "i8"),
    ]
)
# One row for each distinct value of each mask. `index` is -1 unless the mask has a palette.
VALUE = np.dtype(
    [("pair", "i4"), ("code", "i8"), ("index", "i2"), ("count", "i4"), ("solid", "i4")]
)

_SCAN_KIND = "segmentation-2"
_ASPECT_TOLERANCE = 0.02
_THUMBNAIL = (128, 128)


@dataclass
class FolderScan:
    images: PackedStrings
    masks: PackedStrings
    pairs: np.ndarray
    values: np.ndarray
    facts: dict[str, Any]


@dataclass
class _PairInfo:
    pair: np.ndarray
    values: np.ndarray
    image: ImageFacts
    labels: tuple[str, ...]
    empty_shapes: int


class _NotAMask(DataError):
    kind = "not_a_mask"


class _SizeMismatch(DataError):
    kind = "size_mismatch"


def scan_folder(files: FileList, images: str | None, masks: str | None) -> FolderScan:
    scan = cached_scan(_SCAN_KIND, files, [images, masks], lambda: _scan(files, images, masks))
    names = [PackedStrings.from_arrays(scan.arrays, name) for name in ("images", "masks")]
    return FolderScan(names[0], names[1], scan.arrays["pairs"], scan.arrays["values"], scan.facts)


def _scan(files: FileList, image_pattern: str | None, mask_pattern: str | None) -> Scan:
    pairing = find_pairs(files, image_pattern, mask_pattern)
    if not pairing.pairs:
        raise DataError(_explain_no_pairs(files, pairing))
    splits = read_splits(files, [image for image, _ in pairing.pairs])
    kept: list[tuple[str, str]] = []
    pairs, values = [], []
    labels: set[str] = set()
    problems: dict[str, list[str]] = defaultdict(list)
    oddities: dict[str, list[str]] = defaultdict(list)
    results = map_with_progress(partial(_inspect, files.root), pairing.pairs, "Scanning images")
    for index, (names, info) in enumerate(zip(pairing.pairs, results, strict=True)):
        if isinstance(info, DataError):
            kind = getattr(info, "kind", "unreadable")
            problems[kind].append(str(info).removeprefix(f"{files.root}/"))
            continue
        split = splits.of_image[index]
        info.pair["split"], info.values["pair"] = SPLITS.index(split), len(kept)
        info.pair["tested"] = split == "test" or index in splits.tested
        kept.append(names)
        pairs.append(info.pair.tobytes())
        values.append(info.values.tobytes())
        labels.update(info.labels)
        if info.empty_shapes:
            oddities["empty_shape"].append(names[1])
        if info.image.mode != "RGB":
            oddities[f"mode {info.image.mode}"].append(names[0])
    if 2 * len(kept) < len(pairing.pairs):
        raise DataError(
            f"{files.root}/{max(problems.values(), key=len)[0]} "
            f"{len(pairing.pairs) - len(kept)} of the {len(pairing.pairs)} pairs cannot be used. "
            "If these files are not the images and masks, set options.images and options.masks."
        )
    facts = {
        "lone_images": pairing.lone_images,
        "lone_masks": pairing.lone_masks,
        "cityscapes_kind": pairing.cityscapes_kind,
        "lists": splits.lists,
        "listed_but_missing": splits.missing,
        "listed_twice": splits.in_both,
        "labels": sorted(labels),
        "problems": problems,
        "oddities": oddities,
    }
    arrays = {
        "pairs": np.frombuffer(b"".join(pairs), PAIR),
        "values": np.frombuffer(b"".join(values), VALUE),
        **PackedStrings(image for image, _ in kept).to_arrays("images"),
        **PackedStrings(mask for _, mask in kept).to_arrays("masks"),
    }
    return Scan(facts, arrays)


def _inspect(root: Path, names: tuple[str, str]) -> _PairInfo:
    image_path, mask_path = root / names[0], root / names[1]
    image = inspect_image(image_path, labelme.embedded_image(image_path))
    mask = labelme.read_or_draw(mask_path, (image.width, image.height))
    found = decoding.count_values(mask.pixels)
    if decoding.is_photograph(found, mask):
        raise _NotAMask(
            f"{mask_path}: has the many shades of a photograph, not a value for each class. "
            "Replace it with the mask."
        )
    pair = np.zeros((), PAIR)
    pair["width"], pair["height"], pair["digest"] = image.width, image.height, image.digest
    pair["kind"], pair["lossy"] = KINDS.index(mask.kind), mask.lossy
    pair["orientation"] = image.orientation
    pair["frame"], pair["resized"] = _fit_by_size(image, mask, mask_path)
    if pair["frame"] == 0:
        pair["stored_fit"] = _stored_fit(image_path, mask, image.orientation)
    values = np.zeros(len(found.values), VALUE)
    values["code"] = decoding.codes_of(mask, found.values)
    values["index"] = found.values if mask.kind == "palette" else -1
    values["count"], values["solid"] = found.counts, found.solid
    return _PairInfo(pair, values, image, mask.labels, mask.empty_shapes)


def _fit_by_size(image: ImageFacts, mask: decoding.Mask, path: Path) -> tuple[int, bool]:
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
        raise _SizeMismatch(
            f"{path}: is {width}x{height}, but its image is {image.width}x{image.height}, which is "
            "another shape. Export the mask again at the image's size."
        )
    # labelme shows the image upright, so its points are in that frame wherever they can be.
    return (fitting[0] if mask.kind == "labelme" else sum(fitting)), not exact


def _stored_fit(image_path: Path, mask: decoding.Mask, orientation: int) -> float:
    """The log ratio of the image's contrast along the mask's outlines, rotated to unrotated."""
    grey = np.asarray(open_rgb(image_path).resize(_THUMBNAIL, Image.Resampling.BOX), np.float32)
    contrast = np.hypot(*np.gradient(grey, axis=(0, 1))).sum(axis=2) + 1
    small = Image.fromarray(mask.pixels).resize(_THUMBNAIL, Image.Resampling.NEAREST)
    turned, as_is = (edges_of(np.asarray(turn_upright(small, o))) for o in (orientation, 1))
    return math.log(contrast[turned].mean() / contrast[as_is].mean()) if as_is.any() else 0.0


def _explain_no_pairs(files: FileList, pairing: Pairing) -> str:
    layouts = (
        "A mask has its image's name, in a folder such as masks/ or with an ending such as _mask; "
        "labelme JSON works too. For other layouts, set options.images and options.masks."
    )
    if pairing.lone_images and pairing.lone_masks:
        return (
            f"{files.root}: no mask has the name of an image, as with {pairing.lone_images[0]} and "
            f"{pairing.lone_masks[0]}. {layouts}"
        )
    if pairing.lone_images:
        count, first = len(pairing.lone_images), pairing.lone_images[0]
        return f"{files.root}: has {count} images, such as {first}, but no masks. {layouts}"
    if pairing.lone_masks:
        return (
            f"{files.root}: has masks, such as {pairing.lone_masks[0]}, but no images. "
            "Set options.data to the folder above both."
        )
    return f"{files.root}: has no images. Set options.data to the folder of your images and masks."
