"""The limits and small parsers that the readers of all formats share."""

import json
import math
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from robusttrain.config.text import read_text
from robusttrain.errors import DataError
from robusttrain.vision.datasets.boxes.records import Corners

MAX_DATASET_FILE_BYTES = 2**31
MAX_LABEL_FILE_BYTES = 2**28  # labelme puts the whole image inside
MAX_CLASSES = 100_000
SPLITS = ("train", "val", "trainval", "test")
_SPLIT_WORDS = {
    **dict.fromkeys(["train", "training", "训练", "训练集"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "eval", "minival", "验证", "验证集"], "val"),
    **dict.fromkeys(["test", "testing", "测试", "测试集"], "test"),
    "trainval": "trainval",
}
_CONTROLS = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x1f\x7f\ufeff\u200b]")


def are_fractions(boxes: list[Corners]) -> bool:
    return all(max(box) <= 1.5 for box in boxes) and any(box[2] % 1 for box in boxes)


def class_name(value: Any) -> str:
    """Normalise Unicode and spaces, so that names that look the same are one class."""
    spaced = " ".join(unicodedata.normalize("NFC", str(value)).split())
    return _CONTROLS.sub("", spaced).strip()


def number(value: Any) -> float:
    """A number from JSON or text, with a decimal point or comma. NaN for anything else."""
    try:
        if isinstance(value, str):
            return float(unicodedata.normalize("NFKC", value).replace(",", ".").replace("−", "-"))
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def is_set(flag: Any) -> bool:
    return bool(flag) and str(flag).strip().lower() in ("1", "1.0", "true", "yes")


def declared_size(width: Any, height: Any) -> tuple[float, float] | None:
    size = number(width), number(height)
    return size if all(map(math.isfinite, size)) else None


def box_around(xs: Sequence[float], ys: Sequence[float]) -> Corners:
    if not xs or len(xs) != len(ys) or math.isnan(sum(xs) + sum(ys)):
        return math.nan, math.nan, math.nan, math.nan
    return min(xs), min(ys), max(xs), max(ys)


def split_named_in(path: str) -> str | None:
    """The innermost split name in a path: "train" for images/train2017/1.jpg."""
    for part in reversed(path.lower().split("/")):
        found = {_SPLIT_WORDS.get(word) for word in re.findall(r"[^\W\d_]+", part)} - {None}
        if found == {"train", "val"}:
            return "trainval"
        if len(found) == 1:
            return found.pop()
    return None


def parse_json(text: str, place: Path | str) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        raise DataError(
            f"{place}:{error.lineno}: is not valid JSON ({error.msg}, column {error.colno}). "
            "Export it again."
        ) from None
    except (RecursionError, ValueError):
        raise DataError(
            f"{place}: nests too deeply, or holds a number with thousands of digits. "
            "Export it again."
        ) from None


def read_lines(path: Path) -> list[str]:
    """A list file's entries, without blank lines and comments. A lone "#" is a class name."""
    lines = (line.strip() for line in read_text(path, MAX_LABEL_FILE_BYTES).split("\n"))
    return [line for line in lines if line and not line.startswith("# ")]
