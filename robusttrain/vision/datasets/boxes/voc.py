"""Pascal VOC: one XML file per image."""

import re
from collections.abc import Sequence
from xml.etree import ElementTree

from robusttrain.errors import DataError
from robusttrain.vision.datasets.boxes import parsing
from robusttrain.vision.datasets.boxes.annotations import DIFFICULT, PLAIN
from robusttrain.vision.datasets.boxes.folder import DataFolder, read_each, stem_of
from robusttrain.vision.datasets.boxes.records import Corners, Labels, Record

_BARE_AMPERSAND = re.compile(r"&(?!#?\w+;)")


def read_voc(folder: DataFolder, sources: Sequence[str]) -> Labels:
    return read_each(folder, sources, "VOC XML", _read_file)


def _read_file(folder: DataFolder, source: str, text: str) -> Record | None:
    if "<!ENTITY" in text:
        raise DataError(f"{source}: defines XML entities, which labels never need. Remove them.")
    try:
        # Scripts write file names with "&" unescaped, and blank lines above the declaration.
        root = ElementTree.fromstring(_BARE_AMPERSAND.sub("&amp;", text.lstrip()))
    except (ElementTree.ParseError, ValueError) as error:
        raise DataError(f"{source}: is not valid XML ({error}). Save it again.") from None
    if root.tag.rpartition("}")[2].lower() != "annotation":
        return None
    folder.note_if_foreign(_text(root, "path"), source)
    size = parsing.declared_size(_text(root, "size/{*}width"), _text(root, "size/{*}height"))
    record = Record(source, None, _text(root, "filename"), stem_of(source), size)
    for place, item in enumerate(root.iterfind(".//{*}object"), 1):
        if parsing.is_set(_text(item, "deleted")):
            continue
        name, boxes = parsing.class_name(_text(item, "name")), _boxes(folder, source, item)
        if not name or not boxes:
            lacking = "<bndbox>" if name else "<name>"
            raise DataError(f"{source}: object {place} has no {lacking}. Add it, or remove that.")
        for box in boxes:
            record.add(name, box, DIFFICULT if parsing.is_set(_text(item, "difficult")) else PLAIN)
    return record


def _corners(box: ElementTree.Element) -> Corners:
    values = {child.tag.rpartition("}")[2].lower(): child.text for child in box}
    x1, y1, x2, y2 = (parsing.number(values.get(k)) for k in ("xmin", "ymin", "xmax", "ymax"))
    return x1, y1, x2, y2


def _boxes(folder: DataFolder, source: str, item: ElementTree.Element) -> list[Corners]:
    boxes, polygon = item.findall("{*}bndbox"), item.find("{*}polygon")
    if boxes or polygon is None:
        return list(map(_corners, boxes))
    folder.findings.add("polygon", source)
    xs, ys = (
        [parsing.number(n.text) for n in polygon.iter() if re.fullmatch(rf"{axis}\d*", n.tag)]
        for axis in "xy"
    )
    return [parsing.box_around(xs, ys)]


def _text(element: ElementTree.Element, path: str) -> str:
    return (element.findtext(f"{{*}}{path}") or "").strip()
