"""COCO JSON: one file of images, categories and annotations per split."""

import math
from typing import Any

import numpy as np

from robusttrain.vision.datasets import shapes
from robusttrain.vision.datasets.boxes.annotations import CROWD, DIFFICULT, PLAIN
from robusttrain.vision.datasets.formats.parsing import (
    LabelFile,
    class_name,
    is_set,
    number,
    rotation,
)
from robusttrain.vision.datasets.records import Record
from robusttrain.watch.heartbeat import note_progress


def read(file: LabelFile) -> None:
    content = file.json()
    if "annotations" not in content:
        return  # a list of unlabelled test images
    annotations = content["annotations"] or []
    records = _read_images(file, content.get("images") or [])
    names = _read_categories(file, content.get("categories") or [], annotations)
    all_crowd = len(annotations) > 1 and all(is_set(one.get("iscrowd")) for one in annotations)
    for place, entry in enumerate(annotations):
        record = records.get(_key(entry.get("image_id")))
        name = names.get(_key(entry.get("category_id")))
        if record is None or name is None:
            file.note("orphan_box")
        else:
            _read_object(file, record, name, entry, all_crowd)
        if place % 65536 == 0:
            note_progress()
    file.refuse_corners()


def _key(value: Any) -> str:
    """One spelling for 7, 7.0 and "7", which converters mix."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _own_id(value: Any) -> int | str:
    key = _key(value)
    return int(key) if not isinstance(value, str) and key.lstrip("-").isdecimal() else key


def _read_images(file: LabelFile, images: list[dict[str, Any]]) -> dict[str, Record]:
    by_id: dict[str, Record] = {}
    for place, entry in enumerate(images):
        name = entry.get("file_name") or entry.get("filename") or entry.get("coco_url")
        if not isinstance(name, str) or entry.get("id") is None:
            raise file.error(f'images[{place}] lacks an "id" or a "file_name". Export it again.')
        is_new = name.strip() not in file.records
        record = file.image(name, entry.get("width"), entry.get("height"))
        if is_new:
            record.id = _own_id(entry["id"])
        else:
            file.findings.add("repeated_image", f"{file.source} ({name})")
        if (other := by_id.setdefault(_key(entry["id"]), record)) is not record:
            raise file.error(
                f"{other.wanted} and {name} both have the id {entry['id']}, so their labels cannot "
                "be told apart. Give each image its own id."
            )
    return by_id


def _read_categories(
    file: LabelFile, categories: list[dict[str, Any]], annotations: list[dict[str, Any]]
) -> dict[str, str]:
    """The names by id, without the unused parent category that Roboflow adds."""
    used = {_key(entry.get("category_id")): entry.get("category_id") for entry in annotations}
    categories = categories or [{"id": value} for value in used.values() if value is not None]
    parents = {str(entry.get("supercategory")) for entry in categories if entry.get("id") != 0}
    names: dict[str, str] = {}
    for entry in sorted(categories, key=lambda one: min(math.inf, number(one.get("id")))):
        key = _key(entry.get("id"))
        name = class_name(entry.get("name") or key)
        if key == "0" and key not in used and name in parents:
            file.findings.add("unused_category", f"{name} (category 0)")
        elif names.setdefault(key, name) != name:
            both = f"{names[key]!r} and {name!r}"
            raise file.error(f"the categories {both} both have the id {key}. Give each its own.")
        elif _key(file.classes.setdefault(name, _own_id(entry.get("id")))) != key:
            file.findings.add("repeated_class", f"{name} ({file.source})")
    if any(entry.get("id") == 0 for section in (categories, annotations) for entry in section):
        file.note("zero_id", not file.settings.draws)
    return names


def _read_object(
    file: LabelFile, record: Record, name: str, entry: dict[str, Any], all_crowd: bool
) -> None:
    box, outline, extra = entry.get("bbox"), entry.get("segmentation"), entry.get("attributes")
    extra, file.current = extra if isinstance(extra, dict) else {}, record  # CVAT's attributes
    flag = DIFFICULT if is_set(entry.get("ignore") or entry.get("difficult")) else PLAIN
    if is_set(entry.get("iscrowd")) and not file.settings.draws:
        is_object = all_crowd or ("occluded" in extra and isinstance(outline, dict))
        file.note("crowd_as_object", is_object)
        flag = flag if is_object else CROWD
    corners = (math.nan, math.nan, math.nan, math.nan)
    if has_box := isinstance(box, list) and len(box) == 4:
        left, top, right, bottom = map(number, box or ())
        if file.settings.box_format == "center":
            left, top = left - right / 2, top - bottom / 2
        if file.settings.box_format != "corners":
            right, bottom = left + right, top + bottom
        corners = left, top, right, bottom
    count = len(record.boxes)
    if isinstance(outline, list | dict) and any(outline) and (file.settings.draws or not has_box):
        file.outline(record, name, _shapes(outline), flag)
    elif extra and (degrees := rotation(extra.get("rotation"))):
        file.outline(record, name, [shapes.rectangle(corners, degrees)], flag)
    else:
        record.add(name, corners, flag)
    if len(record.boxes) > count and "area" in entry:
        record.areas[-1] = number(entry["area"])


def _shapes(outline: Any) -> list[shapes.Shape]:
    if isinstance(outline, dict):
        (height, width), runs = outline["size"], outline["counts"]
        if not runs:
            return [shapes.Shape(shapes.POLYGON, [])]
        runs = _decompress(runs) if isinstance(runs, str) else runs
        return [shapes.run_lengths(shapes.COLUMNS, (0, 0, number(width), number(height)), runs)]
    parts = outline if all(isinstance(part, list) for part in outline) else [outline]
    flat = (
        [x for xy in part for x in xy] if isinstance(part[0], list) else part
        for part in parts
        if part
    )
    return [shapes.Shape(shapes.POLYGON, list(map(number, part))) for part in flat]


def _decompress(text: str) -> np.ndarray:
    """Signed numbers, five bits to a character. From the fourth, each adds to the last but one."""
    codes = np.frombuffer(text.encode("ascii"), np.uint8).astype(np.int64) - 48
    ends = np.flatnonzero(codes & 32 == 0)
    starts = np.concatenate([[0], ends[:-1] + 1])
    shifts = 5 * (np.arange(len(codes)) - np.repeat(starts, ends - starts + 1))
    runs = np.add.reduceat((codes & 31) << shifts, starts) - ((codes & 16) << shifts + 1)[ends]
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs
