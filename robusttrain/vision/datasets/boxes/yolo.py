"""YOLO: one text file per image, with a class number and fractions of the image on each row."""

import math
import re
from collections.abc import Sequence
from functools import partial

from robusttrain.errors import DataError
from robusttrain.vision.datasets.boxes.folder import DataFolder, read_each, stem_of
from robusttrain.vision.datasets.boxes.parsing import MAX_CLASSES, box_around, number
from robusttrain.vision.datasets.boxes.records import Labels, Record
from robusttrain.vision.datasets.boxes.yolo_manifest import Manifest

_LARGEST_FRACTION = 2.0  # beyond this a value is in pixels, not merely out of range


def read_yolo(
    folder: DataFolder, sources: Sequence[str], manifest: Manifest, given_names: Sequence[str]
) -> Labels:
    """`given_names` name the class numbers, if the dataset itself does not."""
    read_file = partial(_read_file, has_keypoints=manifest.has_keypoints)
    labels = read_each(folder, sources, "YOLO", read_file)
    names = manifest.names or dict(enumerate(given_names))
    if not names:
        count = max(map(int, labels.classes), default=-1) + 1
        names = {index: str(index) for index in range(count)}
    by_text = {str(index): name for index, name in names.items()}
    for record in labels.records:
        for index in set(record.names) - by_text.keys():
            raise DataError(
                f"{folder.root / record.source}: has class {index}, but "
                f"{manifest.source if manifest.names else 'options.classes'} names {len(names)} "
                f"classes, numbered {min(names)} to {max(names)}. Add the name, or correct the row."
            )
        record.names = [by_text[index] for index in record.names]
    labels.classes = {}
    for class_id, name in names.items():
        if labels.classes.setdefault(name, class_id) != class_id:
            folder.findings.add("repeated_class", f"{name} ({manifest.source})")
    return labels


def parse_row(line: str) -> list[float]:
    fields = line.split()
    try:
        return [float(field) for field in fields]
    except ValueError:
        if ";" in line:
            fields = line.replace(";", " ").split()
        elif len(fields) < 5 or fields[0].endswith(","):
            fields = re.split(r"[,\s]+", line.strip(", \t"))
        return [number(field.strip('"')) for field in fields]


def _read_file(folder: DataFolder, source: str, text: str, has_keypoints: bool) -> Record:
    record = Record(source, None, "", stem_of(source), relative=True)
    for place, line in enumerate(text.split("\n"), 1):
        row = parse_row(line.partition("#")[0].strip("\ufeff\x1a"))
        if not row or not line.strip(" \t,;"):
            continue
        index, values = row[0], row[1:5] if has_keypoints else row[1:]
        if problem := _problem(index, values):
            raise DataError(f"{source}:{place}: {problem}.")
        if len(values) > 5:
            folder.findings.add("polygon", source)
            box = box_around(values[::2], values[1::2])
        else:
            folder.findings.add("scored_row", source, len(values) == 5)
            x, y, width, height = values[:4]
            box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        record.add(str(int(index)), box)
    return record


def _problem(index: float, values: list[float]) -> str | None:
    if not (index.is_integer() and 0 <= index < MAX_CLASSES) or not math.isfinite(sum(values)):
        return 'a row must be numbers: "class x y width height", with the class counted from 0'
    has_flags = len(values) > 5 and len(values) % 3 == 1 and set(values[6::3]) <= {0, 1, 2}
    if has_flags and not set(values[:4]) & {0, 1}:
        return "looks like a box with keypoints. Add their kpt_shape to data.yaml"
    if len(values) < 4 or (len(values) > 5 and len(values) % 2):
        return f"has {len(values)} values after the class, but a box has 4 and a polygon has pairs"
    if max(values) > _LARGEST_FRACTION or (len(values) > 5 and max(values) == _LARGEST_FRACTION):
        return (
            f"has the value {max(values):g}, but YOLO's are fractions of the image. Divide by its "
            "width and height (rows with keypoints need kpt_shape in data.yaml)"
        )
    return None
