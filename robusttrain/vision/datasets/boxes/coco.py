"""COCO JSON: one file of images, categories and annotations per split."""

import math
import posixpath
from collections.abc import Sequence
from typing import Any

from robusttrain.config.text import read_text
from robusttrain.errors import DataError
from robusttrain.vision.datasets.boxes import parsing
from robusttrain.vision.datasets.boxes.annotations import CROWD, DIFFICULT, PLAIN
from robusttrain.vision.datasets.boxes.folder import DataFolder, without_suffix
from robusttrain.vision.datasets.boxes.records import Corners, Labels, Record
from robusttrain.watch.heartbeat import note_progress

_MIN_BOXES = 20


def read_coco(folder: DataFolder, sources: Sequence[str]) -> Labels:
    labels = Labels("COCO JSON", [], {})
    parents = set()
    for source in sources:
        path = folder.root / source
        content = parsing.parse_json(read_text(path, parsing.MAX_DATASET_FILE_BYTES), path)
        images, annotations, categories = (
            _section(folder, source, content, key)
            for key in ("images", "annotations", "categories")
        )
        if not annotations and "annotations" not in content:
            continue  # a list of unlabelled test images
        split = parsing.split_named_in(without_suffix(source))
        by_id = _read_images(folder, source, images, split)
        names, ids, unused_parents = _read_categories(folder, source, categories, annotations)
        _read_annotations(folder, source, annotations, by_id, names)
        records = list(dict.fromkeys(by_id.values()))
        _refuse_other_box_formats(folder, source, records)
        labels.records += records
        labels.ids_by_source[source] = ids
        labels.classes = labels.classes | ids | labels.classes
        parents |= unused_parents
        if split:
            labels.splits.setdefault(split, []).extend(records)
    for parent in sorted(parents):
        folder.findings.add("unused_category", parent)
    return labels


def _section(folder: DataFolder, source: str, content: Any, key: str) -> list[dict[str, Any]]:
    section = content.get(key) or [] if isinstance(content, dict) else None
    if not isinstance(section, list) or not all(isinstance(entry, dict) for entry in section):
        raise DataError(
            f'{folder.root / source}: is not COCO JSON, where "{key}" is a list of objects. '
            "Export the labels again, as COCO."
        )
    return section


def _key(value: Any) -> str:
    """One spelling for 7, 7.0 and "7", which converters mix."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _own_id(value: Any) -> int | str:
    key = _key(value)
    return int(key) if not isinstance(value, str) and key.lstrip("-").isdecimal() else key


def _read_images(
    folder: DataFolder, source: str, images: list[dict[str, Any]], split: str | None
) -> dict[str, Record]:
    by_id: dict[str, Record] = {}
    by_file: dict[str, Record] = {}
    for place, entry in enumerate(images):
        reference = entry.get("file_name") or entry.get("filename") or entry.get("coco_url")
        if not isinstance(reference, str) or entry.get("id") is None:
            raise DataError(
                f'{folder.root / source}: images[{place}] lacks an "id" or a "file_name". '
                "Export the labels again."
            )
        key = _key(entry["id"])
        if key in by_id and by_id[key].wanted != reference:
            raise DataError(
                f"{folder.root / source}: {by_id[key].wanted} and {reference} both have the id "
                f"{key}, so their boxes cannot be told apart. Give each image its own id."
            )
        folder.note_if_foreign(reference, source)
        image = folder.find_image(reference, source, split)
        size = parsing.declared_size(entry.get("width"), entry.get("height"))
        record = Record(source, image, reference, _own_id(entry["id"]), size)
        earlier = by_file.setdefault(image or reference, record)
        if earlier.wanted != reference:  # two different paths matched the same file
            loser = min((record, earlier), key=lambda each: _shared_ending(each.wanted, image))
            loser.image = None
            by_file[image or reference] = earlier if loser is record else record
        elif earlier is not record:
            folder.findings.add("repeated_image", f"{source} ({reference})")
            record = earlier
        by_id[key] = record
        if place % 4096 == 0:
            note_progress()
    return by_id


def _shared_ending(reference: str, image: str | None) -> int:
    return len(posixpath.commonprefix([reference.replace("\\", "/")[::-1], (image or "")[::-1]]))


def _read_categories(
    folder: DataFolder,
    source: str,
    categories: list[dict[str, Any]],
    annotations: list[dict[str, Any]],
) -> tuple[dict[str, str], dict[str, int | str], set[str]]:
    """Names by id, ids by name, and the unused parent categories that Roboflow adds."""
    used = {_key(entry.get("category_id")): entry.get("category_id") for entry in annotations}
    categories = categories or [{"id": value} for value in used.values() if value is not None]
    parents = {str(entry.get("supercategory")) for entry in categories if entry.get("id") != 0}
    names: dict[str, str] = {}
    ids: dict[str, int | str] = {}
    placeholders = set()
    for entry in sorted(categories, key=_id_order):
        key = _key(entry.get("id"))
        name = parsing.class_name(entry.get("name") or key)
        if key == "0" and key not in used and name in parents:
            placeholders.add(f"{name} (category 0)")
            continue
        if names.setdefault(key, name) != name:
            raise DataError(
                f"{folder.root / source}: the categories {names[key]!r} and {name!r} both have "
                f"the id {key}. Give each its own."
            )
        if _key(ids.setdefault(name, _own_id(entry.get("id")))) != key:
            folder.findings.add("repeated_class", f"{name} ({source})")
    if any(entry.get("id") == 0 for section in (categories, annotations) for entry in section):
        folder.findings.add("zero_id", source)
    return names, ids, placeholders


def _id_order(category: dict[str, Any]) -> float:
    value = parsing.number(category.get("id"))
    return math.inf if math.isnan(value) else value


def _read_annotations(
    folder: DataFolder,
    source: str,
    annotations: list[dict[str, Any]],
    records: dict[str, Record],
    names: dict[str, str],
) -> None:
    for place, entry in enumerate(annotations):
        record = records.get(_key(entry.get("image_id")))
        name = names.get(_key(entry.get("category_id")))
        if record is None or name is None:
            folder.findings.add("orphan_box", source)
            continue
        flag = DIFFICULT if parsing.is_set(entry.get("ignore") or entry.get("difficult")) else PLAIN
        flag = CROWD if parsing.is_set(entry.get("iscrowd")) else flag
        record.add(name, _box(folder, source, entry), flag, parsing.number(entry.get("area")))
        if place % 65536 == 0:
            note_progress()


def _box(folder: DataFolder, source: str, entry: dict[str, Any]) -> Corners:
    box, outlines = entry.get("bbox"), entry.get("segmentation")
    if isinstance(box, list) and len(box) == 4:
        left, top, width, height = map(parsing.number, box)
        return left, top, left + width, top + height
    if not isinstance(outlines, list) or not outlines:
        return parsing.box_around([], [])
    folder.findings.add("polygon", source)
    parts = outlines if all(isinstance(part, list) for part in outlines) else [outlines]
    values = [parsing.number(value) for part in parts for value in part]
    return parsing.box_around(values[::2], values[1::2])


def _refuse_other_box_formats(folder: DataFolder, source: str, records: list[Record]) -> None:
    """Some converters write fractions, or two corners, where COCO has x, y, width and height."""
    boxes = [(box, record.declared_size) for record in records for box in record.boxes]
    fault = None
    if parsing.are_fractions([box for box, _ in boxes]):
        fault = "fractions of the image"
    elif len(boxes) >= _MIN_BOXES and all(
        size and 2 * left <= right <= left + size[0] and 2 * top <= bottom <= top + size[1]
        for (left, top, right, bottom), size in boxes
    ):
        outside = sum(box[2] > size[0] + 1 or box[3] > size[1] + 1 for box, size in boxes if size)
        fault = "two corners" if outside > len(boxes) / 4 else None
    if fault:
        raise DataError(
            f'{folder.root / source}: every "bbox" holds {fault}, where COCO has [x, y, width, '
            "height] in pixels. Correct the converter that wrote it."
        )
