"""Supervisely: ann/NAME.jpg.json for each img/NAME.jpg."""

import base64
import zlib

import numpy as np

from robusttrain.vision.datasets import shapes
from robusttrain.vision.datasets.formats.parsing import (
    MAX_LABEL_FILE_BYTES,
    LabelFile,
    coordinates,
    plain_key,
)
from robusttrain.vision.datasets.images import decode

_BY_POINTS = {"polygon": shapes.POLYGON, "line": shapes.LINE, "point": shapes.POINT}


def read(file: LabelFile) -> None:
    content = file.json()
    record = file.image("", content["size"].get("width"), content["size"].get("height"))
    for item in content["objects"]:
        name, form = file.name(item["classTitle"]), plain_key(item.get("geometryType") or "")
        if item.get("bitmap"):
            data = base64.b64decode(item["bitmap"]["data"])
            if not data.startswith(b"\x89PNG"):
                data = zlib.decompressobj().decompress(data, MAX_LABEL_FILE_BYTES)
            stencil = decode(file.source, data)[0]
            pixels = np.atleast_3d(np.asarray(stencil))[..., -1] > 0  # the alpha, if it has one
            corner = coordinates([item["bitmap"]["origin"]])
            file.outline(record, name, [shapes.bitmap(pixels, *corner)])
        elif form in ("", "rectangle", *_BY_POINTS):
            points = coordinates(item["points"]["exterior"])
            # Early versions name no type.
            form = form or {2: "point", 4: "rectangle"}.get(len(points), "polygon")
            # A hole is joined to the outline by a line there and back, which covers nothing.
            for hole in map(coordinates, item["points"].get("interior") or []):
                points += [*points[:2], *hole, *hole[:2], *points[:2]]
            shape = shapes.Shape(_BY_POINTS.get(form, shapes.POLYGON), points)
            if form == "rectangle":
                record.add(name, shapes.box_around([shape]))
            else:
                file.outline(record, name, [shape])
        else:
            file.note("not_a_region")
