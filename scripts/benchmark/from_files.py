"""The shipped recipes with step timestamps added, and generated files for them to read."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from robusttrain.recipes.deeplab import DeepLab
from robusttrain.recipes.detector import Detector
from scripts.benchmark.workloads import Stamped


class StampedDeepLab(DeepLab, Stamped):
    pass


class StampedDetector(Detector, Stamped):
    pass


def write_files(root: Path, count: int, side: int) -> None:
    """JPEG pictures of five boxes each: in `masks` with PNG masks, in `boxes` with YOLO labels."""
    for folder in ("masks/images", "masks/masks", "boxes/images", "boxes/labels"):
        (root / folder).mkdir(parents=True)
    with ThreadPoolExecutor() as pool:  # Pillow releases the GIL while it resizes and encodes
        list(pool.map(partial(_write_sample, root, side), range(count)))


def _write_sample(root: Path, side: int, index: int) -> None:
    random = np.random.default_rng(index)
    ground = Image.fromarray(random.integers(0, 128, (side // 4, side // 4, 3), np.uint8))
    picture = np.array(ground.resize((side, side)))
    mask, rows = np.zeros((side, side), np.uint8), []
    for label in random.integers(2, size=5):
        x, y, width, height = random.uniform(0.1, 0.45, 4)
        left, top, right, bottom = (side * np.array([x, y, x + width, y + height])).astype(int)
        picture[top:bottom, left:right, label] |= 128
        mask[top:bottom, left:right] = label + 1
        rows.append(f"{label} {x + width / 2} {y + height / 2} {width} {height}\n")
    Image.fromarray(picture).save(root / f"masks/images/{index}.jpg", quality=90)
    shutil.copyfile(root / f"masks/images/{index}.jpg", root / f"boxes/images/{index}.jpg")
    Image.fromarray(mask).save(root / f"masks/masks/{index}.png")
    (root / f"boxes/labels/{index}.txt").write_text("".join(rows))
