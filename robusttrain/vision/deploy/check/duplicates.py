"""Find validation images that are also in the training split, even resized or saved again."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from robusttrain.errors import DataError
from robusttrain.vision.datasets.audit import Finding
from robusttrain.vision.datasets.images import open_rgb
from robusttrain.vision.datasets.progress import map_with_progress

_SIDE, _COARSE_SIDE = 24, 4
_MOST_DIFFERENCE = 6
_MOST_MEAN_DIFFERENCE = 1.0
_LEAST_CONTRAST = 8


def image_findings(train: Sequence[str | Path], val: Sequence[str | Path]) -> Iterator[Finding]:
    paths = list(dict.fromkeys(map(str, [*train, *val])))
    prints = dict(zip(paths, map_with_progress(_fingerprint, paths, "Decoding"), strict=True))
    if errors := {path: found for path, found in prints.items() if isinstance(found, DataError)}:
        first = next(iter(errors.values()))
        message = f"Images do not decode, and would be replaced by others. The first: {first}"
        yield Finding("unreadable", message, list(errors))
    known = {path: found for path, found in prints.items() if not isinstance(found, DataError)}
    train_paths = [path for path in map(str, train) if path in known]
    by_digest = {known[path][0]: path for path in reversed(train_paths)}
    index = _ThumbnailIndex([known[path][1] for path in train_paths])
    same, alike = [], []
    for path in (path for path in map(str, val) if path in known):
        digest, thumbnail = known[path]
        if digest in by_digest:
            same.append(path if by_digest[digest] == path else f"{path} = {by_digest[digest]}")
        elif (position := index.find(thumbnail)) is not None:
            alike.append(f"{path} ~ {train_paths[position]}")
    fix = "which flatters the validation score. Keep each in one split only."
    if same:
        yield Finding("shared_image", f"Validation images are also in train, {fix}", same)
    if alike:
        message = f"Validation images look like resized or re-saved copies of ones in train, {fix}"
        yield Finding("similar_image", message, alike)


def _fingerprint(path: str) -> tuple[bytes, np.ndarray]:
    image = open_rgb(path)
    digest = hashlib.sha256(repr(image.size).encode() + image.tobytes()).digest()
    thumbnail = image.convert("L").resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)
    return digest, np.array(thumbnail).ravel()


class _ThumbnailIndex:
    """Thumbnails sorted by brightness, so that each query is compared with a few only."""

    def __init__(self, thumbnails: list[np.ndarray]) -> None:
        self._fine = np.array(thumbnails, np.uint8).reshape(-1, _SIDE * _SIDE)
        coarse = _coarse(self._fine)
        self._order = np.argsort(coarse.mean(axis=1), kind="stable")
        self._coarse = coarse[self._order]
        self._brightness = self._coarse.mean(axis=1)

    def find(self, thumbnail: np.ndarray) -> int | None:
        if thumbnail.std() < _LEAST_CONTRAST:  # all nearly blank images look alike
            return None
        coarse = _coarse(thumbnail)[0]
        limits = coarse.mean() - _MOST_MEAN_DIFFERENCE, coarse.mean() + _MOST_MEAN_DIFFERENCE
        low, high = np.searchsorted(self._brightness, limits)
        is_near = np.abs(self._coarse[low:high] - coarse).mean(axis=1) <= _MOST_MEAN_DIFFERENCE
        near = self._order[low:high][is_near]
        gaps = np.abs(self._fine[near].astype(np.int16) - thumbnail)
        close = gaps.max(axis=1) <= _MOST_DIFFERENCE
        close &= gaps.mean(axis=1) <= _MOST_MEAN_DIFFERENCE
        return int(near[close][0]) if close.any() else None


def _coarse(thumbnails: np.ndarray) -> np.ndarray:
    cell = _SIDE // _COARSE_SIDE
    blocks = thumbnails.reshape(-1, _COARSE_SIDE, cell, _COARSE_SIDE, cell)
    return blocks.mean(axis=(2, 4), dtype=np.float32).reshape(-1, _COARSE_SIDE**2)
