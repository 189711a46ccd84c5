"""The prediction for one image or frame, as JSON and as a mask file."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from robusttrain.errors import ConfigError
from robusttrain.vision.boxes import Boxes
from robusttrain.vision.deploy.predictor import MaskPredictor, Predictor
from robusttrain.vision.drawing import class_colors

IN_FLIGHT = 2
"""How many pictures may wait to be predicted, and how many to be written."""


def is_drawable(predictor: Predictor, result: Any) -> bool:
    return isinstance(predictor, MaskPredictor) or isinstance(result, Boxes | str)


def record(predictor: Predictor, result: Any, output: Path, mask_name: str) -> dict[str, Any]:
    """The keys that describe `result`. A mask is saved as `mask_name` in `output`."""
    if isinstance(predictor, MaskPredictor):
        save(_mask_image(result, predictor), output / mask_name)
        pixels = np.bincount(result.ravel(), minlength=len(predictor.classes))
        return {"mask": mask_name, "pixels": pixels.tolist()}
    if isinstance(result, Boxes):
        return {"boxes": _box_entries(result, predictor.classes)}
    return {"prediction": result}


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=_plain)


def encoded(text: str) -> bytes:
    """A file name that is not UTF-8 becomes a JSON escape."""
    return text.encode("utf-8", "backslashreplace")


def save(picture: Image.Image, path: Path, **options: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path, **options)


def _mask_image(mask: np.ndarray, predictor: Predictor) -> Image.Image:
    """Pixel values are class indices. The palette gives them the colours of the user's masks."""
    if mask.dtype != np.uint8:
        return Image.fromarray(mask.astype(np.uint16))
    count = len(predictor.classes) or int(mask.max()) + 1
    picture = Image.fromarray(mask)
    palette = np.zeros((256, 3), np.uint8)  # full, or Pillow packs several pixels in a byte
    palette[:count] = predictor.description.get("colors") or class_colors(count)
    picture.putpalette(palette.tobytes())
    return picture


def _box_entries(boxes: Boxes, classes: Sequence[str]) -> list[dict[str, Any]]:
    scores = [1.0] * len(boxes) if boxes.scores is None else boxes.scores.tolist()
    rows = zip(boxes.xyxy.tolist(), boxes.labels.tolist(), scores, strict=True)
    entries = [
        {
            "class": classes[label] if 0 <= label < len(classes) else str(label),
            "label": label,
            "score": round(score, 8),
            "xyxy": [round(corner, 4) for corner in corners],
        }
        for corners, label, score in rows
    ]
    return sorted(entries, key=lambda entry: -entry["score"])


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise ConfigError(
        f"The predictor returned a {type(value).__name__}, which JSON cannot hold. Return numbers, "
        "text, lists, dicts or arrays."
    )
