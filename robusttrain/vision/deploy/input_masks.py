"""Find the masks among the images of an input folder, so that `predict` passes over them.

Both the name and the pixels must say that a file is a mask. In doubt it is not one: a needless
prediction costs less than a missing one.
"""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from robusttrain.errors import DataError
from robusttrain.rundir.console import warn
from robusttrain.vision.datasets import naming
from robusttrain.vision.datasets.formats.pairing import find_pairs, pair_cityscapes
from robusttrain.vision.datasets.masks import decoding, stats
from robusttrain.vision.datasets.masks.class_table import look_up
from robusttrain.vision.datasets.walk import FileList

_VERY_FEW_VALUES, _FEW_VALUES = 8, 32
_JPEG_NOISE = 12.0
_ANNOUNCED_FILES = 500


def find_masks(listing: FileList, images: list[str]) -> list[str]:
    """Those of `images` that are the labels of the others."""
    named = {name for name in images if naming.count_mask_words(name)}
    try:
        pairs = (
            pair_cityscapes(listing.root, images).pairs or find_pairs(listing.root, images).pairs
        )
        paired = {mask for _, mask in pairs}
    except DataError:  # several sets of masks: training must choose one, but here all are left out
        paired = named
    if not paired:
        return []
    suspects = sorted(paired | named)
    if len(suspects) > _ANNOUNCED_FILES:
        warn(f"Checking whether {len(suspects):,} files are masks. --include-masks skips this.")
    with ThreadPoolExecutor(4) as pool:
        verdicts = pool.map(lambda name: _is_mask(listing.root / name, name in named), suspects)
        masks = [name for name, is_mask in zip(suspects, verdicts, strict=True) if is_mask]
    return masks if paired.intersection(masks) and len(masks) < len(images) else []


def _is_mask(path: Path, is_named_so: bool) -> bool:
    try:
        mask = decoding.read_mask(path)
    except DataError:
        return False
    found = decoding.count_values(mask.pixels)
    if len(found.values) <= _VERY_FEW_VALUES:
        return True
    if found.solid.sum() < mask.pixels.size / 2:
        return False
    return len(found.values) <= _FEW_VALUES or (is_named_so and _has_flat_objects(mask, found))


def _has_flat_objects(mask: decoding.Mask, found: decoding.ValueCounts) -> bool:
    """A photograph on a plain background is mostly flat too, but its subject is not."""
    background = found.counts.argmax()
    if not mask.lossy:
        flat = found.solid.sum() - found.solid[background]
        return flat > (mask.pixels.size - found.counts[background]) / 2
    codes = decoding.codes_of(mask, found.values)
    histogram = stats.Histogram(codes, found.counts, found.solid, np.ones_like(codes))
    classes = stats.without_blends(histogram, lossy=True) or histogram

    def pixels_near(known: list[int]) -> int:
        return found.counts[look_up(codes, dict.fromkeys(known, 0), _JPEG_NOISE) >= 0].sum()

    ground = pixels_near([int(codes[background])])
    return pixels_near(classes.values) - ground > 0.6 * (mask.pixels.size - ground)
