"""Generated clips in COCO's format: shapes cross the picture, and pass behind a wall or vanish."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from robusttrain.vision.datasets.cache import cached_demo
from robusttrain.watch.heartbeat import note_progress

SIDE = 96
_CLIPS = {"train": 96, "val": 20}
_COLORS = {"disc": (215, 70, 60), "square": (70, 185, 90), "triangle": (70, 110, 225)}
_LEAST_INSIDE = 0.5  # the share of its box that must be in the picture for a shape to have a label
_SHORTEST, _LONGEST = 26, 38


@dataclass
class _Shape:
    kind: int
    color: tuple[int, ...]
    corners: np.ndarray
    """Its box in each frame of the clip, which may be outside the picture."""
    vanished: range


def folder() -> Path:
    labels = [f"{split}.json" for split in _CLIPS]
    return cached_demo("clips-1", lambda at: all((at / n).is_file() for n in labels), write_clips)


def write_clips(root: Path, counts: Mapping[str, int] = _CLIPS) -> None:
    """A shape that shows no pixel is labelled all the same, and marked as difficult."""
    categories = [{"id": place, "name": name} for place, name in enumerate(_COLORS, 1)]
    for seed, (split, count) in enumerate(counts.items()):
        random = np.random.default_rng(seed)
        images: list[dict[str, Any]] = []
        boxes: list[dict[str, Any]] = []
        for clip in range(count):
            (root / split / f"{clip:03}").mkdir(parents=True)
            for frame, (picture, objects) in enumerate(_frames(random)):
                name, number = f"{split}/{clip:03}/{frame:02}.png", len(images) + 1
                picture.save(root / name, compress_level=1)
                images.append({"id": number, "file_name": name, "width": SIDE, "height": SIDE})
                for each in objects:
                    boxes.append({"id": len(boxes) + 1, "image_id": number, **each})
            note_progress()
        content = {"images": images, "annotations": boxes, "categories": categories}
        (root / f"{split}.json").write_text(json.dumps(content))


def _frames(random: np.random.Generator) -> Iterator[tuple[Image.Image, list[dict[str, Any]]]]:
    clouds = random.normal(random.uniform(110, 190), 14, (5, 5, 3)).clip(0, 255).astype(np.uint8)
    background = Image.fromarray(clouds).resize((SIDE, SIDE), Image.Resampling.BICUBIC)
    middle, half = SIDE / 2 + random.uniform(-8, 8, 2), random.uniform(11, 16, 2)
    wall = np.rint([*(middle - half), *(middle + half)]).astype(int)
    wall_color = (int(random.integers(30, 80)),) * 3
    length = int(random.integers(_SHORTEST, _LONGEST + 1))
    # Most clips begin with some empty frames, and many end with some.
    entries = random.integers(0, 14, random.integers(2, 5)).tolist()
    shapes = [_random_shape(random, enters) for enters in entries]
    for frame in range(length):
        picture, objects = background.copy(), []
        pen = ImageDraw.Draw(picture)
        for shape in shapes:
            box, is_drawn = shape.corners[frame], frame not in shape.vanished
            if is_drawn:
                _draw(pen, shape, *box.tolist())
            if _inside(box) >= _LEAST_INSIDE:
                low, high = box.clip(0, SIDE).reshape(2, 2)
                is_covered = (low >= wall[:2]).all() and (high <= wall[2:]).all()
                label = {"category_id": shape.kind + 1, "bbox": np.r_[low, high - low].tolist()}
                objects.append(label | {"difficult": int(is_covered or not is_drawn)})
        pen.rectangle((wall - [0, 0, 1, 1]).tolist(), wall_color)
        yield picture, objects


def _random_shape(random: np.random.Generator, enters: int) -> _Shape:
    """It enters the picture in the frame `enters`, and crosses it in a straight line."""
    angle, speed = random.uniform(0, 2 * np.pi), random.uniform(3.5, 5.5)
    times = np.arange(-2 * _LONGEST, 2 * _LONGEST)
    centers = SIDE / 2 + random.uniform(-28, 28, 2)
    centers = centers + speed * np.outer(times, [np.cos(angle), np.sin(angle)])
    side = int(random.integers(15, 22))
    low = np.rint(centers - side / 2).astype(int)
    corners = np.hstack([low, low + side])
    first = int(np.argmax(_inside(corners) >= _LEAST_INSIDE)) - enters
    kind = int(random.integers(len(_COLORS)))
    color = tuple((list(_COLORS.values())[kind] + random.integers(-30, 31, 3)).tolist())
    start = enters + int(random.integers(4, 16))  # by then its velocity can be known
    return _Shape(kind, color, corners[first:], range(start, start + int(random.integers(3, 6))))


def _inside(corners: np.ndarray) -> np.ndarray:
    """The share of each box that is in the picture."""
    cut = corners.clip(0, SIDE)
    return ((cut[..., 2:] - cut[..., :2]) / (corners[..., 2:] - corners[..., :2])).prod(-1)


def _draw(pen: ImageDraw.ImageDraw, shape: _Shape, left: int, top: int, *ends: int) -> None:
    name, right, bottom = list(_COLORS)[shape.kind], ends[0] - 1, ends[1] - 1
    if name == "triangle":
        pen.polygon([(left, bottom), (right, bottom), ((left + right) / 2, top)], shape.color)
    else:
        (pen.ellipse if name == "disc" else pen.rectangle)((left, top, right, bottom), shape.color)
