"""Pascal VOC: one XML file per image."""

import math
import re
from xml.etree.ElementTree import Element

from robusttrain.vision.datasets import shapes
from robusttrain.vision.datasets.boxes.annotations import DIFFICULT, PLAIN
from robusttrain.vision.datasets.formats.parsing import (
    ABSOLUTE,
    LabelFile,
    is_set,
    number,
    rotation,
)


def read(file: LabelFile) -> None:
    if (root := file.xml()).tag != "annotation":
        raise ValueError(f"it begins with <{root.tag}>")
    size = root.findtext("size/width"), root.findtext("size/height")
    record = file.image(root.findtext("filename"), *size)
    file.note("foreign_path", bool(ABSOLUTE.match(root.findtext("path") or "")))
    for place, item in enumerate(root.iter("object"), 1):
        if is_set(item.findtext("deleted")):
            continue
        name = file.name(item.findtext("name"))
        flag = DIFFICULT if is_set(item.findtext("difficult")) else PLAIN
        boxes = [_four(box, "xmin ymin xmax ymax") for box in item.findall("bndbox")]
        extra = {one.findtext("name"): one.findtext("value") for one in item.iter("attribute")}
        polygon, turned = item.find("polygon"), item.find("robndbox")
        if polygon is not None and (file.settings.draws or not boxes):
            xs, ys = (
                [n.text for n in polygon.iter() if re.fullmatch(rf"{a}\d*", n.tag)] for a in "xy"
            )
            points = [number(value) for point in zip(xs, ys, strict=True) for value in point]
            outlines = [shapes.Shape(shapes.POLYGON, points)]
        elif turned is not None and not boxes:  # roLabelImg's
            x, y, width, height = _four(turned, "cx cy w h")
            box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
            outlines = [shapes.rectangle(box, math.degrees(number(turned.findtext("angle"))))]
        elif not boxes:
            raise file.error(f"object {place} has no <bndbox>. Add it, or remove that.")
        else:
            degrees = rotation(extra.get("rotation"))  # CVAT's
            outlines = [shapes.rectangle(box, degrees) for box in boxes if degrees]
        if outlines:
            file.outline(record, name, outlines, flag)
        for box in [] if outlines else boxes:
            record.add(name, box, flag)


def _four(element: Element, tags: str) -> shapes.Corners:
    first, second, third, fourth = (number(element.findtext(tag)) for tag in tags.split())
    return first, second, third, fourth
