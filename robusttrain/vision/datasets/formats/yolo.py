"""YOLO: one text file per image, with a class number and fractions of the image on each row."""

import math

from robusttrain.errors import DataError
from robusttrain.vision.datasets.folder import DataFolder
from robusttrain.vision.datasets.formats.parsing import MAX_CLASSES, LabelFile, fields_of, number
from robusttrain.vision.datasets.formats.yolo_manifest import Manifest
from robusttrain.vision.datasets.records import Labels
from robusttrain.vision.datasets.shapes import POLYGON, Shape

_LARGEST_FRACTION = 2.0  # beyond this a value is in pixels, not merely out of range


def is_yolo(fields: list[str]) -> bool:
    """Also with a name for a class, so that the reader says what is wrong."""
    is_row = (
        len(fields) >= 5 and fields[0][-1:] != ":" and math.isfinite(sum(map(number, fields[1:])))
    )
    return is_row and (len(fields) < 15 or math.isfinite(number(fields[0])))


def read(file: LabelFile) -> None:
    record = file.image("")
    record.relative = True
    for place, line in enumerate(file.text.split("\n"), 1):
        try:
            row = list(map(float, line.split()))
        except ValueError:
            row = list(map(number, fields_of(line.partition("#")[0])))
        if not row:
            continue
        index, values = row[0], row[1:5] if file.has_keypoints else row[1:]
        if problem := _problem(index, values):
            raise file.error(f"{problem}.", place)
        if len(values) > 5:
            file.outline(record, int(index), [Shape(POLYGON, values)])
        else:
            x, y, width, height, *score = values
            file.note("scored_row", len(score))
            record.add(
                str(int(index)), (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
            )


def name_classes(folder: DataFolder, labels: Labels, manifest: Manifest) -> None:
    """Put names in place of the class numbers."""
    highest = max((int(index) for one in labels.records for index in {*one.names}), default=-1)
    names = manifest.names or {index: str(index) for index in range(highest + 1)}
    by_text = {str(index): name for index, name in names.items()}
    for record in labels.records:
        for index in set(record.names) - by_text.keys():
            raise DataError(
                f"{folder.root / record.source}: has class {index}, but {manifest.named_by} names "
                f"{len(names)} classes, numbered {min(names)} to {max(names)}. Add the name, or "
                "correct the row."
            )
        record.names = [by_text[index] for index in record.names]
    for class_id, name in names.items():
        if labels.classes.setdefault(name, class_id) != class_id:
            labels.findings.add("repeated_class", f"{name} ({manifest.named_by})")
    labels.named_by = manifest.named_by if manifest.names else ""
    labels.split_entries, labels.split_source = manifest.entries, manifest.source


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
