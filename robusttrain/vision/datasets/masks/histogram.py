"""Add up a dataset's mask values, and tell real classes from blurred edges and stray pixels."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from robusttrain.vision.datasets.masks.class_table import colors_of

BLEND_TOLERANCE = 40.0

_FEWEST_BLENDS = 8
_SOLID_SHARE_OF_A_CLASS = 0.1
_STRAY_SHARE = 1e-4
_SPECK_PIXELS = 64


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


def codes_of_rows(rows: np.ndarray, by_index: bool) -> np.ndarray:
    return np.where(rows["index"] >= 0, rows["index"], rows["code"]) if by_index else rows["code"]


def histogram_of(rows: np.ndarray, codes: np.ndarray) -> Histogram:
    distinct, places = np.unique(codes, return_inverse=True)
    sums = (np.bincount(places, rows[column]) for column in ("count", "solid"))
    return Histogram(distinct, next(sums), next(sums), np.bincount(places))


def palettes_agree(rows: np.ndarray) -> bool:
    """Whether a palette index means the same in every file. Optimisers number each file anew."""
    rows = rows[rows["index"] >= 0]
    colors = np.unique(rows["code"], return_inverse=True)[1].astype(np.int64)
    if len(np.unique(rows["pair"].astype(np.int64) << 32 | colors)) < len(rows):
        return True  # two indices of one file share a colour, so colours cannot be the classes
    combinations = len(np.unique(colors << 8 | rows["index"]))
    return combinations == len(np.unique(rows["index"])) == len(np.unique(colors))


def without_blends(histogram: Histogram, lossy: bool) -> Histogram | None:
    """The codes that fill areas, where JPEG or smoothing has added others; else None."""
    filled = histogram.solid >= _SOLID_SHARE_OF_A_CLASS * histogram.pixels
    if not lossy:
        blurred = (~filled).sum() >= max(_FEWEST_BLENDS, filled.sum() + 1)
        mostly_areas = histogram.pixels[filled].sum() > 0.6 * histogram.pixels.sum()
        is_a_sequence = len(histogram) < 200 and histogram.codes[-1] < 2 * len(histogram) + 1
        return histogram[filled] if blurred and mostly_areas and not is_a_sequence else None
    colors = colors_of(histogram.codes)
    centres: list[int] = []
    for place in np.argsort(-histogram.solid, kind="stable")[:1024].tolist():
        apart = np.linalg.norm(colors[centres] - colors[place], axis=1) > BLEND_TOLERANCE
        if not centres or (apart.all() and _fills_areas(histogram, place, centres)):
            centres.append(place)
    return histogram[np.sort(centres)]


def _fills_areas(histogram: Histogram, place: int, centres: list[int]) -> bool:
    # Small or thin shapes keep few flat pixels in a JPEG, so the second class needs no proof.
    share = histogram.solid[place] / histogram.pixels[place]
    return len(centres) == 1 or (share >= 0.3 and histogram.solid[place] >= 32)


def find_strays(histogram: Histogram, masks: int) -> np.ndarray:
    """True for the values that are a few pixels of a few files, and continue no sequence."""
    share = histogram.pixels / histogram.pixels.sum()
    tiny = (share < _STRAY_SHARE) | (
        (histogram.pixels <= _SPECK_PIXELS * histogram.files) & (share < 2e-3)
    )
    rare = histogram.files <= min(masks / 4, max(2, min(10, masks / 50)))
    strays = tiny & rare & ~np.isin(histogram.codes - 1, histogram.codes)
    return strays if (~strays).sum() >= 2 else np.zeros(len(histogram), bool)
