"""The table from a dataset's mask values to class indices."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from robusttrain.vision.datasets.masks.benchmarks import Color
from robusttrain.vision.datasets.masks.decoding import Mask, codes_of, colors_of, runs_of

IGNORE = 255
"""The class index of pixels that are neither trained on nor scored."""


@dataclass(frozen=True)
class MaskClass:
    name: str
    codes: tuple[int, ...]
    color: Color | None = None


@dataclass(frozen=True)
class ClassTable:
    classes: list[MaskClass]
    ignored: tuple[int, ...]
    by_index: bool  # palette masks are read by index, not by colour
    tolerance: float = 0.0  # an unknown colour gets the class of a known one within this distance
    others: int = IGNORE  # the class of unknown values

    def encode(self, mask: Mask) -> np.ndarray:
        """The mask as class indices, in uint8."""
        by_index = self.by_index and mask.kind == "palette"
        run_values, lengths = runs_of(mask.pixels)
        values, places = np.unique(run_values, return_inverse=True)
        classes = self.classify(values.astype(np.int64) if by_index else codes_of(mask, values))
        return np.repeat(classes[places], lengths).reshape(mask.pixels.shape)

    def classify(self, codes: np.ndarray) -> np.ndarray:
        table = dict.fromkeys(self.ignored, IGNORE)
        table |= {code: index for index, one in enumerate(self.classes) for code in one.codes}
        found = look_up(codes, table, self.tolerance)
        return np.where(found < 0, self.others, found).astype(np.uint8)


def look_up(codes: np.ndarray, table: Mapping[int, int], tolerance: float) -> np.ndarray:
    """`table[code]`, or that of the nearest colour within `tolerance`, or -1."""
    known = np.array(sorted(table), np.int64)
    results = np.array([table[code] for code in known.tolist()], np.int64)
    places = np.minimum(np.searchsorted(known, codes), len(known) - 1)
    found = np.where(known[places] == codes, results[places], -1)
    if tolerance and (unknown := np.flatnonzero(found < 0)).size:
        colors, best = colors_of(codes[unknown]), np.full(len(unknown), tolerance, np.float64)
        for color, result in zip(colors_of(known), results, strict=True):
            distance = np.linalg.norm(colors - color, axis=1)
            found[unknown[distance < best]] = result
            best = np.minimum(best, distance)
    return found
