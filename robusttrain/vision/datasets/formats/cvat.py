"""CVAT's own XML: one file of <image> tags, or of <track> tags for a video's frames."""

from xml.etree.ElementTree import Element

from robusttrain.vision.datasets import shapes
from robusttrain.vision.datasets.formats.parsing import LabelFile, coordinates, is_set, number
from robusttrain.vision.datasets.records import Record

_BY_POINTS = {"polygon": shapes.POLYGON, "polyline": shapes.LINE, "points": shapes.POINT}


def read(file: LabelFile) -> None:
    root = file.xml()
    for label in root.iterfind("meta/*/labels/label"):
        if label.findtext("type") not in ("tag", "skeleton") and not label.findtext("parent"):
            file.classes.setdefault(file.name(label.findtext("name")), len(file.classes) + 1)
    found: list[tuple[Record, str | None, Element]] = []
    for image in root.iterfind("image"):
        size = image.get("width"), image.get("height")
        record = file.image(image.attrib["name"], *size, image.get("subset", ""))
        found += [(record, item.get("label"), item) for item in image]
    width, height = (root.findtext(f"meta//original_size/{side}") for side in ("width", "height"))
    for track in root.iterfind("track"):
        for item in (item for item in track if not is_set(item.get("outside"))):
            name = f"frame_{int(item.attrib['frame']):06}"
            found.append(
                (file.image(name, width, height, track.get("subset", "")), track.get("label"), item)
            )
    for record, of_class, item in sorted(found, key=lambda one: number(one[2].get("z_order", 0))):
        file.current = record
        _read_shape(file, record, of_class, item)


def _read_shape(file: LabelFile, record: Record, label: str | None, item: Element) -> None:
    def values(names: str) -> list[float]:
        return [number(item.attrib[name]) for name in names.split()]

    degrees = number(item.get("rotation", 0))
    if item.tag == "box":
        left, top, right, bottom = values("xtl ytl xbr ybr")
        if not degrees % 360:
            return record.add(file.name(label), (left, top, right, bottom))
        shape = shapes.rectangle((left, top, right, bottom), degrees)
    elif item.tag == "ellipse":
        x, y, across, down = values("cx cy rx ry")
        shape = shapes.ellipse(x, y, across, down, degrees)
    elif item.tag == "mask":
        runs = list(map(number, item.attrib["rle"].split(",")))
        shape = shapes.run_lengths(shapes.ROWS, values("left top width height"), runs)
    elif item.tag in _BY_POINTS:
        points = (point.split(",") for point in item.attrib["points"].strip("; ").split(";"))
        shape = shapes.Shape(_BY_POINTS[item.tag], coordinates(points))
    else:
        return file.note("not_a_region")
    group = item.get("group_id", "0")
    file.outline(record, label, [shape], group=None if group == "0" else group)
