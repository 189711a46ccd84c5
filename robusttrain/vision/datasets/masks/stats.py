"""What the masks of a scan hold, for the code that decides on classes, and what it found."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from robusttrain.errors import DataError
from robusttrain.vision.datasets.audit import Finding
from robusttrain.vision.datasets.masks import label_maps
from robusttrain.vision.datasets.masks.class_table import (
    MaskClass,
    colors_of,
    show_code,
    show_color,
)
from robusttrain.vision.datasets.masks.decoding import color_code, color_of, label_code
from robusttrain.vision.datasets.masks.histogram import (
    BLEND_TOLERANCE,
    Histogram,
    codes_of_rows,
    histogram_of,
    palettes_agree,
    without_blends,
)
from robusttrain.vision.datasets.masks.scan import KINDS, FolderScan
from robusttrain.vision.datasets.walk import FileList


@dataclass
class Draft:
    how: str
    classes: list[MaskClass]
    ignored: list[int]
    by_index: bool
    numbered: bool = False  # the classes' first codes are indices, so a list of names fits them


class MaskStats:
    def __init__(self, scan: FolderScan, files: FileList, options: Any) -> None:
        self.scan, self.files, self.options = scan, files, options
        self.rows = scan.values
        self.kinds = {KINDS[kind] for kind in np.unique(scan.pairs["kind"])}
        by_color = "palette" in self.kinds and not palettes_agree(self.rows)
        self._are_colors = "color" in self.kinds or (by_color and self.rows["code"].max() > 255)
        self.lossy = bool(scan.pairs["lossy"].any())
        self.findings: list[Finding] = []
        self._histograms: dict[bool, tuple[Histogram, bool]] = {}

    def histogram(self, by_index: bool) -> tuple[Histogram, bool]:
        """The values that may be classes, and whether blends of them were taken out."""
        if by_index not in self._histograms:
            histogram = histogram_of(self.rows, codes_of_rows(self.rows, by_index))
            clean = None if "labelme" in self.kinds else without_blends(histogram, self.lossy)
            self._histograms[by_index] = (histogram, False) if clean is None else (clean, True)
        return self._histograms[by_index]

    def ignored_texts(self) -> list[str]:
        given = self.options.ignore_value
        items = given if isinstance(given, list | tuple) else [given]
        return [str(item).strip() for item in items if item not in (None, "auto")]

    def ignored_codes(self) -> list[int]:
        codes = []
        for text in self.ignored_texts():
            if "labelme" in self.kinds:
                codes.append(label_code(text))
            elif color := label_maps.parse_color(text):
                codes.append(color_code(color))
            elif re.fullmatch(r"-?\d{1,9}", text):
                codes.append(int(text))
        return codes

    def show(self, code: int) -> str:
        if "labelme" in self.kinds:
            labels = self.scan.facts["labels"]
            return next((repr(x) for x in labels if label_code(x) == code), "background")
        color = color_of(code) if self._are_colors else None
        return show_color(color) if color else show_code(code)

    def files_with(self, codes: list[int], by_index: bool) -> list[str]:
        rows = self.rows[np.isin(codes_of_rows(self.rows, by_index), codes)]
        return [self.mask(pair) for pair in np.unique(rows["pair"])]

    def mask(self, pair: Any) -> str:
        return str(self.files.root / self.scan.masks[int(pair)])

    def warn(self, kind: str, message: str, files: Iterable[Any], level: Any = "warning") -> None:
        self.findings.append(Finding(kind, message, list(files), level=level))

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
                f"options.ignore_value is {listed(texts)}, but no mask holds that. Masks such as "
                f"{self.mask(0)} hold: {listed(one.name for one in draft.classes)}."
            )
        classes = [
            replace(one, codes=tuple(code for code in one.codes if code not in codes))
            for one in draft.classes
            if one not in dropped
        ]
        return replace(draft, classes=classes, ignored=ignored)


def blend_tolerance(known: list[int]) -> float:
    """Two classes share every shade between them. More must not claim each other's blends."""
    colors = colors_of(np.unique(known))
    distances = np.linalg.norm(colors[:, None] - colors, axis=2)
    if len(colors) == 2:
        return float(distances.max())
    return float(min(BLEND_TOLERANCE, distances[distances > 0].min(initial=np.inf) / 2))


def listed(items: Iterable[str], most: int = 12) -> str:
    shown = list(items)
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")
