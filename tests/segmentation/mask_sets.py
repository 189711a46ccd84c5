"""Small labelled scenes, and ways to write and read them."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
from PIL import Image

from robusttrain.vision import SegmentationData

SHADES = np.array([[30, 40, 50], [220, 60, 60], [70, 200, 230]])
COLORS = np.array([[0, 0, 0], [60, 16, 152], [254, 221, 58]], np.uint8)


def scene(seed, height=48, width=64):
    """(image, mask): two boxes of classes 1 and 2, placed so that any turn or flip shows."""
    random = np.random.default_rng(seed)
    mask = np.zeros((height, width), np.uint8)
    top, left = random.integers(1, 5, 2)
    mask[top : height // 3 + top, left : width // 3 + left] = 1
    mask[height // 2 : height // 2 + height // 4, width // 2 + left : width - 2] = 2
    image = SHADES[mask] + random.integers(-12, 13, (height, width, 3))
    return image.astype(np.uint8), mask


def save(path, picture, **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    image = picture if isinstance(picture, Image.Image) else Image.fromarray(picture)
    image.save(path, **options)
    return path


def with_palette(indices, colors):
    image = Image.fromarray(indices.astype(np.uint8))
    palette = np.zeros((256, 3), np.uint8)
    palette[: len(colors)] = colors
    image.putpalette(palette.tobytes())
    return image


def write_set(
    root, image="images/{}.png", mask="masks/{}.png", seeds=range(6), encode=None, **size
):
    """Scenes under names made from their seeds. `encode(mask, seed)` is how a mask is stored."""
    for seed in seeds:
        pixels, classes = scene(seed, **size)
        name = f"s{seed:02}"
        save(root / image.format(name), pixels)
        save(root / mask.format(name), encode(classes, seed) if encode else classes)
    return root


def read(root, **options):
    return SegmentationData(SimpleNamespace(data=str(root), **options))


def loaded(data, splits=("train", "val")):
    """{seed: (image, mask)} as the reader gives them."""
    found = {}
    for split in splits:
        dataset = data.dataset(split)
        for index in range(len(dataset or ())):
            name = dataset.images[index]
            digits = next(name[at : at + 2] for at in range(len(name), 0, -1)
                          if name[at - 1] == "s" and name[at : at + 2].isdigit())  # fmt: skip
            found[int(digits)] = tuple(map(np.asarray, dataset.load(index)))
    return found


def assert_clean(data, seeds=range(6), classes=(0, 1, 2), **size):
    """Every scene is there once, with its own mask, in which class `i` is now `classes[i]`."""
    found = loaded(data)
    assert sorted(found) == list(seeds)
    for seed, (image, mask) in found.items():
        pixels, truth = scene(seed, **size)
        assert np.abs(image.astype(int) - pixels).mean() < 16
        np.testing.assert_array_equal(mask, np.array(classes)[truth])


def findings(data):
    """{kind: finding}"""
    return {finding.kind: finding for finding in data.dataset("train").audit().findings}


def names_in(finding):
    return sorted(Path(file).name for file in finding.files)


def notes(data):
    return "\n".join(data.dataset("train").audit().notes)
