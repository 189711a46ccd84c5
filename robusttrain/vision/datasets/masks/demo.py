"""A small generated dataset: discs, squares and triangles on a noisy background."""

import colorsys
import math
import random
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from robusttrain.vision.datasets.cache import cached_demo

CLASSES = ("background", "disc", "square", "triangle")
_CORNERS = {1: 48, 2: 4, 3: 3}
_IMAGES = {"train": 64, "val": 24}
_SIDE = 64


def demo_folder() -> Path:
    files = 2 * sum(_IMAGES.values())
    return cached_demo("masks-1", lambda at: len(list(at.glob("*/*/*.png"))) == files, _write)


def _write(folder: Path) -> None:
    for split, count in _IMAGES.items():
        for kind in ("images", "masks"):
            (folder / split / kind).mkdir(parents=True)
        for index in range(count):
            image, mask = _draw(random.Random(f"{split} {index}"))
            image.save(folder / split / "images" / f"{index:03}.png", compress_level=1)
            mask.save(folder / split / "masks" / f"{index:03}.png")
    (folder / "classes.txt").write_text("\n".join(CLASSES) + "\n", encoding="utf-8")


def _draw(draw: random.Random) -> tuple[Image.Image, Image.Image]:
    noise = np.random.default_rng(draw.getrandbits(32))
    ground = Image.fromarray(noise.integers(0, 110, (4, 4, 3), np.uint8))
    image = ground.resize((_SIDE, _SIDE), Image.Resampling.BICUBIC)
    mask = Image.new("L", image.size)
    for column, row in draw.sample([(1, 1), (1, 3), (3, 1), (3, 3)], draw.randint(2, 4)):
        label = draw.choice(list(_CORNERS))
        x, y = (_SIDE * (place / 4 + draw.uniform(-0.06, 0.06)) for place in (column, row))
        radius = _SIDE * draw.uniform(0.14, 0.2) * (0.85 + 0.15 * label)
        start = draw.uniform(0, math.tau)
        angles = [start + math.tau * corner / _CORNERS[label] for corner in range(_CORNERS[label])]
        points = [(x + radius * math.cos(angle), y + radius * math.sin(angle)) for angle in angles]
        hue = (label / 3 + draw.uniform(-0.14, 0.14)) % 1
        color = colorsys.hsv_to_rgb(hue, draw.uniform(0.5, 1), draw.uniform(190, 255))
        ImageDraw.Draw(image).polygon(points, fill=tuple(map(round, color)))
        ImageDraw.Draw(mask).polygon(points, fill=label)
    grain = noise.integers(-8, 9, (_SIDE, _SIDE, 3))
    return Image.fromarray((np.asarray(image) + grain).clip(0, 255).astype(np.uint8)), mask
