"""Tables with a box on each row: a CSV file for many images, or KITTI's or DOTA's file for one."""

import csv
import math
import re
from collections.abc import Iterator
from itertools import product

from robusttrain.vision.datasets import shapes
from robusttrain.vision.datasets.boxes.annotations import CROWD, DIFFICULT, PLAIN
from robusttrain.vision.datasets.formats.parsing import (
    CLASS_FIELDS,
    LabelFile,
    fields_of,
    is_set,
    number,
    plain_key,
)
from robusttrain.vision.datasets.images import is_image_name

# In falling order of certainty.
_IMAGE = (
    "(image|img)?(file|f)name",
    "(image|img|file)(name|path|file)?|path",
    "(image|img)id|frame|name",
)
_SIZES = ("w h", "width height", "bboxwidth bboxheight")
_BOXES = {
    "corners": [
        "xmin ymin xmax ymax",
        "x1 y1 x2 y2",
        "left top right bottom",
        "xtl ytl xbr ybr",
        "roix1 roiy1 roix2 roiy2",
    ],
    "center": map(" ".join, product(["xcenter ycenter", "centerx centery", "cx cy"], _SIZES)),
    "xywh": [
        *map(" ".join, product(["x y", "xmin ymin", "left top", "bboxx bboxy"], _SIZES)),
        "bbox",
    ],
}
_FORMS = [(form, names.split()) for form, spellings in _BOXES.items() for names in spellings]
_OTHER_CLASS_FIELDS = ("name", "classid", "categoryid", "labelid", "labels", "type")
_WITHOUT_HEADER = ["filename", "xmin", "ymin", "xmax", "ymax", "class", "width", "height"]


def header_of(text: str) -> tuple[int, str, list[str]] | None:
    """The line after the header, which may have a title above it; the delimiter; the columns."""
    for delimiter in ",;\t|":
        lengths = set[int]()
        for place, line in enumerate(text[:8192].split("\n")[:8]):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            keys = list(map(plain_key, cells))
            if _image_column(keys) and (_box_columns(keys) or "regionattributes" in keys):
                return place + 1, delimiter, keys
            # A line of as many cells above it would be a header that is not understood.
            if (
                len(cells) in {6, 8} - lengths
                and _pattern(cells[1:6]) == "nnnnw"
                and is_image_name(cells[0])
            ):
                return (
                    0 if place and is_image_name(text.split(delimiter)[0]) else place,
                    delimiter,
                    _WITHOUT_HEADER,
                )
            lengths.add(len(cells) * (not is_image_name("".join(cells[:1]))))
    return None


def _image_column(keys: list[str]) -> str:
    return next((key for form in _IMAGE for key in keys if re.fullmatch(form, key)), "")


def rows_of(file: LabelFile) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line number, and its cells by their column's plain name."""
    if (header := header_of(file.text)) is None:
        raise file.error("has no header such as filename,class,xmin,ymin,xmax,ymax. Add one.")
    start, delimiter, keys = header
    lines = [f"{line}\n" for line in file.text.split("\n")]
    rows = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    for row in ([cell.strip() for cell in row] for row in rows):
        if any(row[len(keys) :]):
            raise file.error("has more cells than the header. Correct it.", start + rows.line_num)
        if any(row) and list(map(plain_key, row[:2])) != keys[:2]:  # joined files repeat the header
            yield start + rows.line_num, dict(zip(keys, row + [""] * len(keys), strict=False))


def _box_columns(keys: list[str]) -> tuple[str, list[str]] | None:
    return next(((form, names) for form, names in _FORMS if {*names} <= {*keys}), None)


def read_csv(file: LabelFile) -> None:
    rows = list(rows_of(file))
    keys = list(rows[0][1]) if rows else _WITHOUT_HEADER
    form, columns = _box_columns(keys) or ("", [])
    image = _image_column(keys)
    others = [key for key in keys if key not in (image, *columns, "width", "height", "split")]
    field = file.class_field(others, CLASS_FIELDS, False)
    field = field or next((key for key in _OTHER_CLASS_FIELDS if key in others), None)
    file.findings.add("no_class_column", file.source, bool(others and not field), ", ".join(others))
    form = form if file.settings.box_format == "auto" else file.settings.box_format
    for line, row in rows:
        if not row[image]:
            raise file.error("names no image. Fill in the cell, or remove the row.", line)
        size = (
            row.get(f"image{x}", None if x in columns else row.get(x)) for x in ("width", "height")
        )
        record = file.image(
            row[image], next(size), next(size), row.get("split", row.get("subset", ""))
        )
        if not any(cells := [row[key] for key in columns]):
            continue  # an image without objects
        cells = cells if len(cells) > 1 else re.findall(r"[^\s,;()[\]]+", cells[0])
        x, y, a, b = map(number, cells)
        x, y = (x - a / 2, y - b / 2) if form == "center" else (x, y)
        flag = DIFFICULT if is_set(row.get("difficult")) else PLAIN
        flag = CROWD if is_set(row.get("iscrowd") or row.get("isgroupof")) else flag
        box = (x, y, a, b) if form == "corners" else (x, y, x + a, y + b)
        record.add(file.name(row[field] if field else "object"), box, flag)
    if form == "xywh" and file.settings.box_format == "auto":
        file.refuse_corners()
        boxes = [box for record in file.records.values() for box in record.boxes]
        if boxes and all(
            max(b) <= 1.5 and 3 * b[0] >= b[2] - 0.01 and 3 * b[1] >= b[3] - 0.01 for b in boxes
        ):
            raise file.error(
                "x and y could be each box's centre, as in YOLO, or its top left corner. Set "
                "options.box_format=center or options.box_format=xywh."
            )


def _pattern(fields: list[str]) -> str:
    return "".join("n" if math.isfinite(number(field)) else "w" for field in fields)


def is_kitti(fields: list[str]) -> bool:
    return bool(re.fullmatch("w+n{14,15}", _pattern(fields))) and fields[0][-1] != ":"


def is_dota(fields: list[str]) -> bool:
    return bool(re.fullmatch("n{8}w+n?", _pattern(fields)))


def read_kitti(file: LabelFile) -> None:
    record = file.image("")
    for line, fields in enumerate(map(fields_of, file.text.split("\n")), 1):
        if fields and not is_kitti(fields):
            raise file.error("a KITTI row has a class name and 14 numbers. Correct it.", line)
        words = _pattern(fields).count("w")
        if (name := " ".join(fields[:words])).lower() == "dontcare":
            file.note("dont_care")
        elif fields:
            left, top, right, bottom = map(number, fields[words + 3 : words + 7])
            record.add(file.name(name), (left, top, right, bottom))


def read_dota(file: LabelFile) -> None:
    record = file.image("")
    for line, fields in enumerate(map(fields_of, file.text.split("\n")), 1):
        if not fields or fields[0].lower().startswith(("imagesource", "gsd")):
            continue
        if not is_dota(fields):
            raise file.error("a DOTA row has 8 numbers and a class name. Correct it.", line)
        flag = DIFFICULT if number(fields[-1]) > 0 else PLAIN
        name = " ".join(fields[8 : 8 + _pattern(fields).count("w")])
        file.outline(record, name, [shapes.Shape(shapes.POLYGON, [*map(number, fields[:8])])], flag)
