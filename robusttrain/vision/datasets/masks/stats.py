"""Count a dataset's mask values, and tell real classes from the blends at blurred edges."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from robusttrain.errors import DataError
from robusttrain.vision.datasets.findings import Findings
from robusttrain.vision.datasets.masks import decoding, label_maps
from robusttrain.vision.datasets.masks.class_table import IGNORE, MaskClass, look_up
from robusttrain.vision.datasets.masks.measuring import KINDS
from robusttrain.vision.datasets.scan import FolderScan
from robusttrain.vision.datasets.settings import ReadSettings
from robusttrain.wording import listed

BLEND_TOLERANCE = 40.0

_FEWEST_BLENDS = 8
_SOLID_SHARE_OF_A_CLASS = 0.1


@dataclass
class Histogram:
    """One element for each distinct code, in rising order."""

    codes: np.ndarray
    pixels: np.ndarray
    solid: np.ndarray
    files: np.ndarray

    def __getitem__(self, keep: np.ndarray) -> "Histogram":
        return Histogram(self.codes[keep], self.pixels[keep], self.solid[keep], self.files[keep])

    def __len__(self) -> int:
        return len(self.codes)

    @cached_property
    def values(self) -> list[int]:
        return self.codes.tolist()


@dataclass
class Draft:
    """A candidate for the dataset's classes. `how` says how the masks were read."""

    how: str
    classes: list[MaskClass]
    ignored: list[int]
    by_index: bool
    numbered: bool = False  # each class's first code is an index, so a list of names can be used
    others: int = IGNORE  # the class of all values that are not named

    def names(self) -> str:
        return listed([one.name for one in self.classes], 12)


class MaskStats:
    def __init__(self, scan: FolderScan, options: ReadSettings, findings: Findings) -> None:
        self.scan, self.options, self.findings, self.rows = scan, options, findings, scan.rows
        self.kinds = {KINDS[kind] for kind in np.unique(scan.table["kind"])}
        by_color = "palette" in self.kinds and not palettes_agree(self.rows)
        self._are_colors = "color" in self.kinds or (by_color and self.rows["code"].max() > 255)
        self.lossy = bool(scan.table["lossy"].any())
        self._histograms: dict[bool, tuple[Histogram, bool]] = {}

    def histogram(self, by_index: bool) -> tuple[Histogram, bool]:
        """The values that may be classes, and whether blended values were removed."""
        if by_index not in self._histograms:
            histogram = histogram_of(self.rows, by_index)
            clean = None if "shapes" in self.kinds else without_blends(histogram, self.lossy)
            self._histograms[by_index] = (histogram, False) if clean is None else (clean, True)
        return self._histograms[by_index]

    def is_unknown(self, known: list[int], by_index: bool) -> np.ndarray:
        """For each value of the histogram, whether it is no known code and no blend near one."""
        histogram, blurred = self.histogram(by_index)
        tolerance = min(blend_tolerance(known), BLEND_TOLERANCE) if blurred else 0.0
        return look_up(histogram.codes, dict.fromkeys(known, 0), tolerance) < 0

    def share_far_from(self, known: list[int], by_index: bool) -> float:
        """The share of all pixels, blends included, whose colour is near no known code."""
        every = histogram_of(self.rows, by_index)
        is_far = look_up(every.codes, dict.fromkeys(known, 0), BLEND_TOLERANCE) < 0
        return every.pixels[is_far].sum() / every.pixels.sum()

    def ignored_texts(self) -> list[str]:
        given = self.options.ignore_value
        items = given if isinstance(given, list | tuple) else [given]
        return [str(item).strip() for item in items if item not in (None, "auto")]

    def ignored_codes(self) -> list[int]:
        codes = []
        for text in self.ignored_texts():
            if "shapes" in self.kinds:
                codes.append(decoding.label_code(text))
            elif color := label_maps.parse_color(text):
                codes.append(decoding.color_code(color))
            elif re.fullmatch(r"-?\d{1,9}", text):
                codes.append(int(text))
        return codes

    def show(self, code: int) -> str:
        if "shapes" in self.kinds:
            labels = self.scan.facts["labels"]
            return next((repr(x) for x in labels if decoding.label_code(x) == code), "background")
        color = decoding.color_of(code) if self._are_colors else None
        return decoding.show_color(color) if color else decoding.show_code(code)

    def files_with(self, codes: list[int], by_index: bool) -> list[str]:
        rows = self.rows[np.isin(codes_of_rows(self.rows, by_index), codes)]
        return [self.scan.sources[image] for image in np.unique(rows["image"])]

    def file_with(self, codes: list[int], by_index: bool) -> Path:
        return self.scan.root / self.files_with(codes, by_index)[0]

    def mask(self, image: Any) -> Path:
        return self.scan.root / self.scan.sources[int(image)]

    def without_ignored(self, draft: Draft) -> Draft:
        texts, codes = self.ignored_texts(), self.ignored_codes()
        colors = {label_maps.parse_color(text) for text in texts} - {None}
        dropped = [
            one
            for one in draft.classes
            if one.name in texts or one.color in colors or (one.codes and {*one.codes} <= {*codes})
        ]
        dropped += [one for one in draft.classes if one.codes[:1] and one.codes[0] in codes]
        ignored = [*draft.ignored, *codes, *(code for one in dropped for code in one.codes)]
        present = self.histogram(draft.by_index)[0].values
        if texts not in ([], ["255"]) and not dropped and not {*codes} & {*present}:
            raise DataError(
                f"options.ignore_value is {listed(texts, 12)}, but no mask holds that. Masks such "
                f"as {self.mask(0)} hold: {draft.names()}."
            )
        classes = [
            replace(one, codes=tuple(code for code in one.codes if code not in codes))
            for one in draft.classes
            if one not in dropped
        ]
        return replace(draft, classes=classes, ignored=ignored)


def blend_tolerance(known: list[int]) -> float:
    """How far a blend may be from its class. With only two classes, every blend gets one."""
    colors = decoding.colors_of(np.unique(known))
    distances = np.linalg.norm(colors[:, None] - colors, axis=2)
    if len(colors) == 2:
        return float(distances.max())
    return float(min(BLEND_TOLERANCE, distances[distances > 0].min(initial=np.inf) / 2))


def codes_of_rows(rows: np.ndarray, by_index: bool) -> np.ndarray:
    return np.where(rows["index"] >= 0, rows["index"], rows["code"]) if by_index else rows["code"]


def histogram_of(rows: np.ndarray, by_index: bool) -> Histogram:
    distinct, places = np.unique(codes_of_rows(rows, by_index), return_inverse=True)
    sums = (np.bincount(places, rows[column]) for column in ("count", "solid"))
    return Histogram(distinct, next(sums), next(sums), np.bincount(places))


def palettes_agree(rows: np.ndarray) -> bool:
    """Whether palette indices mean the same in every file. PNG optimisers renumber them."""
    rows = rows[rows["index"] >= 0]
    colors = np.unique(rows["code"], return_inverse=True)[1].astype(np.int64)
    if len(np.unique(rows["image"].astype(np.int64) << 32 | colors)) < len(rows):
        return True  # two indices of one file share a colour, so colours cannot be the classes
    combinations = len(np.unique(colors << 8 | rows["index"]))
    return combinations == len(np.unique(rows["index"])) == len(np.unique(colors))


def without_blends(histogram: Histogram, lossy: bool) -> Histogram | None:
    """If JPEG or smoothing has added blended values, the codes that fill areas. Else None."""
    filled = histogram.solid >= _SOLID_SHARE_OF_A_CLASS * histogram.pixels
    if not lossy:
        blurred = (~filled).sum() >= max(_FEWEST_BLENDS, filled.sum() + 1)
        mostly_areas = histogram.pixels[filled].sum() > 0.6 * histogram.pixels.sum()
        is_a_sequence = len(histogram) < 200 and histogram.codes[-1] < 2 * len(histogram) + 1
        return histogram[filled] if blurred and mostly_areas and not is_a_sequence else None
    colors = decoding.colors_of(histogram.codes)
    centres: list[int] = []
    for place in np.argsort(-histogram.solid, kind="stable")[:1024].tolist():
        apart = np.linalg.norm(colors[centres] - colors[place], axis=1) > BLEND_TOLERANCE
        if not centres or (apart.all() and _fills_areas(histogram, place, centres)):
            centres.append(place)
    return histogram[np.sort(centres)]


def _fills_areas(histogram: Histogram, place: int, centres: list[int]) -> bool:
    # Small or thin shapes keep few flat pixels in a JPEG, so always accept the second class.
    share = histogram.solid[place] / histogram.pixels[place]
    return len(centres) == 1 or (share >= 0.3 and histogram.solid[place] >= 32)
