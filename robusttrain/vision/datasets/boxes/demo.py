"""A small generated set of coloured shapes, in COCO's format, to try a detector on."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from robusttrain.vision.datasets.cache import cached_demo

_SIDE = 128
_IMAGES = {"train": 72, "val": 24}
_COLORS = {"disc": (215, 70, 60), "square": (70, 185, 90), "triangle": (70, 110, 225)}


def demo_folder() -> Path:
    labels = [f"{split}.json" for split in _IMAGES]
    return cached_demo("boxes-1", lambda at: all((at / name).is_file() for name in labels), _write)


def _write(folder: Path) -> None:
    random = np.random.default_rng(0)
    for split, count in _IMAGES.items():
        _write_split(folder, split, count, random)


def _write_split(folder: Path, split: str, count: int, random: np.random.Generator) -> None:
    (folder / split).mkdir(parents=True)
    images = []
    annotations: list[dict[str, Any]] = []
    for index in range(count):
        picture, shapes = _draw_scene(random, shape_count=(index + 1) % 6)
        name = f"{split}/{index:03}.png"
        picture.save(folder / name)
        images.append({"id": index + 1, "file_name": name, "width": _SIDE, "height": _SIDE})
        for category, box in shapes:
            ids = {"id": len(annotations) + 1, "image_id": index + 1, "category_id": category}
            annotations.append({**ids, "bbox": box, "area": box[2] * box[3], "iscrowd": 0})
    categories = [{"id": place, "name": name} for place, name in enumerate(_COLORS, 1)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (folder / f"{split}.json").write_text(json.dumps(content))


def _draw_scene(
    random: np.random.Generator, shape_count: int
) -> tuple[Image.Image, list[tuple[int, list[int]]]]:
    clouds = random.normal(random.uniform(90, 190), 14, (5, 5, 3)).clip(0, 255).astype(np.uint8)
    picture = Image.fromarray(clouds).resize((_SIDE, _SIDE), Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(picture)
    taken = np.zeros((_SIDE, _SIDE), bool)
    shapes: list[tuple[int, list[int]]] = []
    for _ in range(20 * shape_count):
        side = int(random.integers(18, 50))
        left, top = random.integers(0, _SIDE - side, 2).tolist()
        place = taken[top : top + side, left : left + side]
        if place.any() or len(shapes) == shape_count:
            continue
        place[:] = True
        kind = int(random.integers(len(_COLORS)))
        name, base = list(_COLORS.items())[kind]
        color = tuple((base + random.integers(-30, 31, 3)).tolist())
        right, bottom = left + side - 1, top + side - 1
        if name == "triangle":
            pen.polygon([(left, bottom), (right, bottom), ((left + right) / 2, top)], color)
        else:
            (pen.ellipse if name == "disc" else pen.rectangle)((left, top, right, bottom), color)
        shapes.append((kind + 1, [left, top, side, side]))
    return picture, shapes
