"""Mosaic and mixup: one training image made from several.

Each image is decoded no larger than it is needed, and only its visible part is resized, straight
into its place. There is no larger canvas to fill and then warp.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from PIL import Image

from robusttrain.data.partners import read_partner
from robusttrain.vision.boxes import Boxes
from robusttrain.vision.datasets.boxes.annotations import Annotations
from robusttrain.vision.datasets.images import open_rgb
from robusttrain.vision.detection.augmentation import JITTER, BoxAugmentation, still_visible
from robusttrain.vision.detection.sizing import PADDING_COLOR, Sizing, as_tensor

_LUMA = (0.299, 0.587, 0.114)


class Labelled(Protocol):
    annotations: Annotations
    sizing: Sizing
    bands: list[int] | None


class Area(NamedTuple):
    left: int
    top: int
    width: int
    height: int


class Tile(NamedTuple):
    picture: Image.Image
    size: np.ndarray  # the width and height that all of it would have on the canvas
    objects: Boxes  # in the pixels of that size


@dataclass
class MosaicAugmentation(BoxAugmentation):
    """`mosaic` is the probability of joining four images, and `mixup` of blending in one more.

    Each of those images draws its own scale. A sample that gets neither is augmented as usual.
    """

    zoom_out: float = 0.0
    iou_crop: float = 0.0
    scales: tuple[float, ...] = (0.6, 0.8, 1.0, 1.2, 1.4)
    strong_until: float = 0.85
    mosaic: float = 1.0
    mixup: float = 0.1

    def compose(
        self, source: Labelled, index: int, canvas: tuple[int, int], progress: float
    ) -> tuple[torch.Tensor, Boxes] | None:
        """A 3xHxW image that fills `canvas`, and its boxes. None if this sample gets neither."""
        # From torch's generator, which the loader seeds with the run's seed and the position.
        random = np.random.default_rng(int(torch.randint(2**62, ())))
        is_mosaic, is_mixed = random.random(2) < (self.mosaic, self.mixup)
        if progress >= self.strong_until or not (is_mosaic or is_mixed):
            return None
        whole = [Area(0, 0, canvas[1], canvas[0])]
        layers = [_quarters(canvas, random) if is_mosaic else whole] + [whole] * int(is_mixed)
        pictures, found, files = [], list[Boxes](), source.annotations.files
        for areas in layers:
            pictures.append(Image.new("RGB", canvas[::-1], PADDING_COLOR))
            for area in areas:
                scale = float(random.choice(self.scales or [1.0]))
                read = functools.partial(_tile, source, scale)
                tile = read_partner(source, files, random, read) if found else read(index)
                if tile is not None:
                    found.append(_paste(tile, pictures[-1], area, random))
        picture = Image.blend(pictures[0], pictures[1], 0.5) if is_mixed else pictures[0]
        objects = Boxes(np.vstack([b.xyxy for b in found]), np.hstack([b.labels for b in found]))
        if random.random() < self.color:
            picture = picture.convert("RGB", _color_matrix(random))
        flips = Image.Transpose.FLIP_LEFT_RIGHT, Image.Transpose.FLIP_TOP_BOTTOM
        for axis in np.flatnonzero(random.random(2) < (self.flip, self.vertical_flip)):
            picture = picture.transpose(flips[axis])
            objects.xyxy[:, axis::2] = picture.size[axis] - objects.xyxy[:, [axis + 2, axis]]
        return as_tensor(np.array(picture)), objects


def _quarters(canvas: tuple[int, int], random: np.random.Generator) -> list[Area]:
    """The areas around a random point. The largest comes first, for the sample's own image."""
    (height, width), (y, x) = canvas, random.integers(1, canvas).tolist()
    columns, rows = ((0, x), (x, width - x)), ((0, y), (y, height - y))
    areas = [Area(left, top, wide, high) for left, wide in columns for top, high in rows]
    return sorted(areas, key=lambda area: -area.width * area.height)


def _tile(source: Labelled, scale: float, index: int) -> Tile:
    stored = source.annotations.sizes[index]
    size = np.maximum(np.rint(np.multiply(source.sizing.resized(*stored), scale)), 1).astype(int)
    objects = source.annotations.objects(index)
    objects.xyxy *= np.tile((size / stored)[::-1], 2)
    picture = open_rgb(
        source.annotations.files[index], bands=source.bands, shrink=min(stored / size)
    )
    return Tile(picture, size[::-1], objects)


def _paste(tile: Tile, canvas: Image.Image, area: Area, random: np.random.Generator) -> Boxes:
    """Put a random part of the tile at a random place in the area, and give the boxes there."""
    room = np.array([area.width, area.height])
    shown = np.minimum(tile.size, room)
    start = random.integers(tile.size - shown + 1)
    place = np.add([area.left, area.top], random.integers(room - shown + 1))
    region = (
        np.hstack([start, start + shown]) * np.tile(tile.picture.size, 2) / np.tile(tile.size, 2)
    )
    part = tile.picture.resize(shown.tolist(), Image.Resampling.BILINEAR, tuple(region.tolist()))
    canvas.paste(part, tuple(place.tolist()))
    whole = tile.objects.xyxy - np.tile(start, 2)
    cut = whole.clip(0, np.tile(shown, 2))
    return Boxes(cut + np.tile(place, 2), tile.objects.labels)[still_visible(cut, whole)]


def _color_matrix(random: np.random.Generator) -> tuple[float, ...]:
    """The usual colour jitter as one affine map, which takes one pass over the pixels."""
    change = {name: random.uniform(-most, most) for name, most in JITTER.items()}
    brightness, contrast = 1 + change["brightness"], 1 + change["contrast"]
    saturation = np.eye(3) + change["saturation"] * (np.eye(3) - _LUMA)
    # A change of hue is a rotation about the grey axis.
    cos, sin = math.cos(2 * math.pi * change["hue"]), math.sin(2 * math.pi * change["hue"])
    hue = cos * np.eye(3) + sin * np.cross(np.eye(3), np.full(3, 3**-0.5)) + (1 - cos) / 3
    offsets = np.full((3, 1), 128 * brightness * (1 - contrast))
    return tuple(np.hstack([brightness * contrast * saturation @ hue, offsets]).ravel().tolist())
