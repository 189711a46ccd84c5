"""Infer the classes from the mask values alone."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise

import numpy as np

from robusttrain.errors import DataError
from robusttrain.vision.datasets.masks.benchmarks import voc_color
from robusttrain.vision.datasets.masks.class_table import IGNORE, MaskClass
from robusttrain.vision.datasets.masks.decoding import COLOR_CODES, color_code, color_of, show_color
from robusttrain.vision.datasets.masks.measuring import KINDS
from robusttrain.vision.datasets.masks.stats import (
    Draft,
    Histogram,
    MaskStats,
    codes_of_rows,
    palettes_agree,
)
from robusttrain.wording import listed

_SMALLEST_GAP_OF_GREY_LEVELS = 25
_STRAY_SHARE = 1e-4
_SPECK_PIXELS = 64
_LENGTHS_FOR_DOUBT, _VALUES_FOR_DOUBT = 3, 16
_WHITES = (255, 65535)
_VOC_INDEX = {color_code(voc_color(index)): index for index in (*range(64), 255)}


def infer_classes(stats: MaskStats) -> Draft:
    by_index = _reads_by_index(stats)
    histogram, _ = stats.histogram(by_index)
    histogram = histogram[~_find_strays(histogram, len(stats.scan.table))]
    codes = histogram.values
    colored = [code for code in codes if code >= COLOR_CODES]
    if not colored:
        codes = codes if by_index else _without_noise_around_levels(stats, histogram)
        return _from_numbers(stats, {code: [code] for code in codes}, by_index)
    if all(code in _VOC_INDEX or code < 64 or code == 255 for code in codes) and not (
        255 in codes and stats.kinds <= {"color", "palette"}
    ):
        numbers = defaultdict(list)
        for code in codes:
            numbers[_VOC_INDEX.get(code, code)].append(code)
        draft = _from_numbers(stats, dict(sorted(numbers.items())), False)
        return replace(draft, how="Pascal VOC's colours")
    is_grey = stats.scan.table["kind"][stats.rows["image"]] == KINDS.index("grey")
    indices = is_grey & np.isin(stats.rows["code"], [c for c in codes if 0 < c < 16])
    if indices.any():
        raise DataError(
            f"{stats.mask(stats.rows['image'][indices][0])}: holds class numbers, but "
            f"{stats.file_with(colored, False)} holds colours. Give each class both, as in "
            "options.label_map=\"{0: background, 1: road, '#6EC1E4': road}\"."
        )
    if "palette" in stats.kinds and not palettes_agree(stats.rows):
        with_palette = np.flatnonzero(stats.scan.table["kind"] == KINDS.index("palette"))
        stats.findings.add_each("palettes_differ", stats.scan.sources.select(with_palette))
    colors = sorted((color, code) for code in codes if (color := color_of(code)))
    classes = [MaskClass(show_color(color), (code,), color) for color, code in colors]
    return Draft("colours", classes, [], False)


def as_objects(stats: MaskStats, may_be_found: bool) -> Draft | None:
    """Background and object, if the masks number their objects. In doubt, a warning says so."""
    choice, by_index = stats.options.object_masks, _reads_by_index(stats)
    rows, codes = stats.rows, codes_of_rows(stats.rows, by_index)
    border = [255] if 254 not in codes and len(np.unique(codes)) > 2 else []
    if choice == "auto" and may_be_found:
        is_object = ~np.isin(codes, [0, *border])
        counts = np.bincount(rows["image"][is_object])
        sums = np.bincount(rows["image"][is_object], codes[is_object])
        count_up = (sums == counts * (counts + 1) / 2)[counts > 0]
        # Masks that show every class count up too, but all to the same number.
        lengths, most = len(np.unique(counts[counts > 0])), counts.max(initial=0)
        varies = lengths >= (2 if most >= _VALUES_FOR_DOUBT else _LENGTHS_FOR_DOUBT)
        if not (varies or most >= IGNORE) or count_up.mean() < 0.95:
            return None
        choice = most >= IGNORE
        detail = "They are read as classes. To join them into one, set options.object_masks=true."
        if choice:
            detail = "They are too many for classes, so they are joined into one."
        stats.findings.add("numbered_objects", stats.scan.sources[counts.argmax()], 1, detail)
    if not choice or choice == "auto":
        return None
    classes = [MaskClass("background", (0,)), MaskClass("object", ())]
    return Draft("numbered objects", classes, border, by_index, others=1)


def _find_strays(histogram: Histogram, masks: int) -> np.ndarray:
    """True for each value that covers few pixels of few files, unless value - 1 occurs too."""
    share = histogram.pixels / histogram.pixels.sum()
    tiny = (share < _STRAY_SHARE) | (
        (histogram.pixels <= _SPECK_PIXELS * histogram.files) & (share < 2e-3)
    )
    rare = histogram.files <= min(masks / 4, max(2, min(10, masks / 50)))
    strays = tiny & rare & ~np.isin(histogram.codes - 1, histogram.codes)
    return strays if (~strays).sum() >= 2 else np.zeros(len(histogram), bool)


def _reads_by_index(stats: MaskStats) -> bool:
    if "palette" not in stats.kinds or "color" in stats.kinds:
        return False
    rows = stats.rows[stats.rows["index"] >= 0]
    all_grey = rows["code"].max() <= 255 and rows["index"].max() < 255
    distinct = len(np.unique(rows["code"])) >= len(np.unique(rows["index"]))
    return palettes_agree(rows) and not (all_grey and distinct)


def _are_levels(numbers: Iterable[int]) -> bool:
    gaps = [high - low for low, high in pairwise(sorted({0, *numbers}))]
    are_even_up_to_white = sum(gaps) == 255 and 4 <= min(gaps) >= max(gaps) - 1
    return are_even_up_to_white or min(gaps, default=0) >= _SMALLEST_GAP_OF_GREY_LEVELS


def _without_noise_around_levels(stats: MaskStats, histogram: Histogram) -> list[int]:
    """A few pixels of 1 or 254 must not make 0/255 masks look like indices with 255 ignored."""
    minor = (histogram.pixels < 0.01 * histogram.pixels[histogram.codes != 0].sum()) & (
        histogram.codes != 0
    )
    levels = histogram.codes[~minor]
    if not _are_levels(levels.tolist()) or 255 in stats.ignored_codes():
        return histogram.values
    near = np.abs(histogram.codes[:, None] - levels).min(axis=1) < _SMALLEST_GAP_OF_GREY_LEVELS
    drawn = (histogram.solid >= 0.1 * histogram.pixels) & (histogram.files > 2)
    doubtful = histogram[minor & near & drawn].values
    if doubtful and 255 in levels and stats.options.ignore_value is not None:
        raise DataError(
            f"{stats.file_with(doubtful, False)}: holds a little of {listed(doubtful, 12)}"
            ", where most labelled pixels are 255. If 255 is unlabelled, set "
            "options.ignore_value=255. If it is a class, name the values in options.label_map."
        )
    # Smoothing leaves specks of any shade. Thin lines of a rare class would be a level.
    is_speck = (histogram.solid == 0) & (not _are_levels(histogram.values))
    return histogram[~(minor & (near | is_speck & (not stats.options.old_rules)) & ~drawn)].values


def _from_numbers(stats: MaskStats, numbers: dict[int, list[int]], by_index: bool) -> Draft:
    levels = _are_levels(numbers) and (not by_index or len(numbers) <= 2)
    ignored = numbers.pop(-1, [])
    if not levels and stats.options.ignore_value is not None and max(numbers) in _WHITES:
        if stats.options.ignore_value == "auto":
            _refuse_two_binary_styles(stats, numbers, by_index)
            _refuse_white_among_shades(stats, numbers, by_index)
        ignored += numbers.pop(max(numbers))
    indices, first_rows = np.unique(stats.rows["index"], return_index=True)
    palette = dict(zip(indices.tolist(), stats.rows["code"][first_rows].tolist(), strict=True))
    classes = []
    for number, codes in numbers.items():
        shade = palette.get(number, number) if by_index else codes[-1]
        color = color_of(shade) if levels or by_index or codes != [number] else None
        classes.append(MaskClass(str(number), (*dict.fromkeys((number, *codes)),), color))
    how = "palette indices" if by_index else "grey levels" if levels else "class indices"
    return Draft(how, classes, ignored, by_index, numbered=not levels)


def _refuse_white_among_shades(
    stats: MaskStats, numbers: dict[int, list[int]], by_index: bool
) -> None:
    *others, white = sorted({0, *numbers})
    gaps = [high - low for low, high in pairwise(others)]
    if not by_index and others[-1] >= 64 and min(gaps) >= 10:
        raise DataError(
            f"{stats.file_with(numbers[white], by_index)}: holds {white}, beside "
            f"{listed(others, 12)}, which do not look like class numbers. If {white} is a "
            f"class, set options.ignore_value=null; if it is unlabelled, set it to {white}."
        )


def _refuse_two_binary_styles(
    stats: MaskStats, numbers: dict[int, list[int]], by_index: bool
) -> None:
    if list(numbers) != [0, 1, 255]:
        return
    ones, whites = (stats.files_with(numbers[value], by_index) for value in (1, 255))
    if not set(ones) & set(whites):
        raise DataError(
            f"{stats.scan.root / whites[0]}: marks pixels with 255, and {ones[0]} with 1, but no "
            "mask has both. If they are one class, set options.label_map='{0: background, 1: "
            "object, 255: object}'. If 255 is unlabelled, set options.ignore_value=255."
        )
