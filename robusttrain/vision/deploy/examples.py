"""Images to check an export on: real ones if there are any, and always in several shapes."""

import base64
import contextlib
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from robusttrain.rundir.files import read_json
from robusttrain.vision.datasets.images import read_image

_FROM_THE_RUN = 2


def example_images(
    files: Sequence[Path], run_dir: Path, bands: list[int] | None = None
) -> tuple[list[np.ndarray], str]:
    """The images, and where they came from."""
    pictures, origin = [read_image(file, bands) for file in files], "your pictures"
    if not pictures:
        pictures, origin = _validation_images(run_dir), "validation pictures"
    if not pictures:
        pictures, origin = [_generated()], "generated pictures"
    first = pictures[0]
    height, width = first.shape[:2]
    wide = first[: max(1, min(height, width * 5 // 8) - 3)]
    tall = first[:, : max(1, min(width, height * 5 // 7) - 5)]
    # A trace can hard-code the number of boxes, so also try far fewer and far more boxes.
    # The noise prevents equal scores, among which the choice of boxes would be arbitrary.
    blank = np.random.default_rng(1).integers(112, 144, first.shape, dtype=np.uint8)
    crowded = np.tile(first[::2, ::2], (2, 2, 1))
    return [*pictures, *map(np.ascontiguousarray, (wide, tall, blank, crowded))], origin


def _validation_images(run_dir: Path) -> list[np.ndarray]:
    """The evaluation's best examples: the model is sure to find something in those."""
    pictures = []
    with contextlib.suppress(LookupError, TypeError, ValueError, OSError):
        files = [*run_dir.glob("evaluation.json"), *sorted(run_dir.glob("evaluation-val-*.json"))]
        for example in read_json(files[0])["examples"]:
            if example["group"] == "best":
                jpeg = io.BytesIO(base64.b64decode(example["image"]))
                pictures.append(np.array(Image.open(jpeg, formats=["JPEG"]).convert("RGB")))
    return pictures[:_FROM_THE_RUN]


def _generated() -> np.ndarray:
    """Noisy patches of colour, which activate a network more than noise alone does."""
    generator = np.random.default_rng(0)
    patches = generator.integers(0, 232, (6, 8, 3), dtype=np.uint8).repeat(48, 0).repeat(48, 1)
    return patches + generator.integers(0, 24, patches.shape, dtype=np.uint8)
