"""Random scenes, and a writer for each label format. No writer uses the product's code."""

import base64
import io
import json
import zlib
from dataclasses import dataclass
from xml.sax.saxutils import escape, quoteattr

import numpy as np
from faster_coco_eval.core import mask as coco_masks
from PIL import Image

CLASSES = ["R&D", "boat", "sea lion", "船"]
CELL = 24


@dataclass
class Thing:
    label: str
    points: list  # x and y of a polygon whose edges are level or upright
    pixels: np.ndarray
    as_mask: bool  # written as runs or a bitmap, where the format has those

    @property
    def box(self):
        xs, ys = zip(*self.points, strict=True)
        return min(xs), min(ys), max(xs), max(ys)

    @property
    def cut(self):
        left, top, right, bottom = self.box
        return self.pixels[top:bottom, left:right]


@dataclass
class Scene:
    name: str
    width: int
    height: int
    things: list


def random_scenes(random):
    """L-shaped things, each in a cell of its own. Every class occurs, and one scene is empty."""
    scenes = []
    for index in range(5):
        columns, rows = random.randint(2, 4), random.randint(2, 3)
        scene = Scene(f"图 {index}.a", columns * CELL + random.randrange(9), rows * CELL, [])
        labels = [CLASSES, [], random.choices(CLASSES, k=random.randint(1, 4))][min(index, 2)]
        for label, cell in zip(labels, random.sample(range(columns * rows), 4), strict=False):
            x0, x1, x2 = (cell % columns * CELL + x for x in sorted(random.sample(range(23), 3)))
            y0, y1, y2 = (cell // columns * CELL + y for y in sorted(random.sample(range(23), 3)))
            pixels = np.zeros((scene.height, scene.width), bool)
            pixels[y0:y2, x0:x1] = pixels[y1:y2, x0:x2] = True
            points = [[x0, y0], [x1, y0], [x1, y1], [x2, y1], [x2, y2], [x0, y2]]
            points = points[:: random.choice([1, -1])]
            scene.things.append(Thing(label, points, pixels, random.random() < 0.5))
        scenes.append(scene)
    return scenes


def runs(pixels):
    counts, value = [0], False
    for pixel in pixels.ravel().tolist():
        if pixel != value:
            counts, value = [*counts, 0], pixel
        counts[-1] += 1
    return counts


def png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()


def dumps(content):
    return json.dumps(content, ensure_ascii=False, indent=1)


def coco(scenes):
    images, annotations = [], []
    for number, scene in enumerate(scenes):
        size = {"width": scene.width, "height": scene.height}
        images.append({"id": number, "file_name": f"{scene.name}.png", **size})
        for place, thing in enumerate(scene.things):
            outline = [[value for point in thing.points for value in point]]
            if thing.as_mask:
                text = coco_masks.encode(np.asfortranarray(thing.pixels, np.uint8))["counts"]
                counts = text.decode() if place % 2 else runs(thing.pixels.T)
                outline = {"size": [scene.height, scene.width], "counts": counts}
            ids = {"image_id": number, "category_id": CLASSES.index(thing.label) + 1}
            annotations.append({**ids, "segmentation": outline})
    categories = [{"id": place, "name": name} for place, name in enumerate(CLASSES, 1)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    return {"annotations.json": dumps(content)}


def yolo(scenes):
    def row(scene, thing):
        points = " ".join(f"{x / scene.width} {y / scene.height}" for x, y in thing.points)
        return f"{CLASSES.index(thing.label)} {points}\n"

    files = {f"labels/{s.name}.txt": "".join(row(s, thing) for thing in s.things) for s in scenes}
    return files | {"classes.txt": "\n".join(CLASSES)}


def labelme(scenes):
    def shape(thing):
        if not thing.as_mask:
            return {"label": thing.label, "points": thing.points, "shape_type": "polygon"}
        corners, mask = [thing.box[:2], thing.box[2:]], base64.b64encode(png(thing.cut)).decode()
        return {"label": thing.label, "points": corners, "shape_type": "mask", "mask": mask}

    return {
        f"images/{s.name}.json": dumps(
            {"shapes": [*map(shape, s.things)], "imagePath": f"{s.name}.png"}
        )
        for s in scenes
    }


def isat(scenes):
    def content(scene):
        info = {"description": "ISAT", "name": f"{scene.name}.png", "width": scene.width}
        objects = [
            {"category": thing.label, "group": group, "layer": group, "segmentation": thing.points}
            for group, thing in enumerate(scene.things, 1)
        ]
        return dumps({"info": {**info, "height": scene.height}, "objects": objects})

    return {f"images/{scene.name}.json": content(scene) for scene in scenes}


def supervisely(scenes):
    def shape(thing):
        if thing.as_mask:
            data = base64.b64encode(zlib.compress(png(thing.cut))).decode()
            geometry = {"geometryType": "bitmap", "bitmap": {"data": data, "origin": thing.box[:2]}}
        else:
            points = {"exterior": thing.points, "interior": []}
            geometry = {"geometryType": "polygon", "points": points}
        return {"classTitle": thing.label, **geometry}

    return {
        f"ann/{s.name}.png.json": dumps(
            {"size": {"width": s.width, "height": s.height}, "objects": [*map(shape, s.things)]}
        )
        for s in scenes
    }


def via(scenes):
    def region(thing):
        xs, ys = zip(*thing.points, strict=True)
        shape = {"name": "polygon", "all_points_x": xs, "all_points_y": ys}
        return {"shape_attributes": shape, "region_attributes": {"kind": thing.label}}

    entries = {
        s.name: {"filename": f"{s.name}.png", "regions": [*map(region, s.things)]} for s in scenes
    }
    return {"project.json": dumps({"_via_settings": {}, "_via_img_metadata": entries})}


def cvat(scenes):
    def shape(thing):
        label, (height, width) = quoteattr(thing.label), thing.cut.shape
        if not thing.as_mask:
            points = ";".join(f"{x}.00,{y}.00" for x, y in thing.points)
            return f'<polygon label={label} points="{points}"/>\n'
        place = f'left="{thing.box[0]}" top="{thing.box[1]}" width="{width}" height="{height}"'
        return f'<mask label={label} rle="{", ".join(map(str, runs(thing.cut)))}" {place}/>\n'

    images = "".join(
        f'<image name="{s.name}.png" width="{s.width}" height="{s.height}">\n'
        f"{''.join(map(shape, s.things))}</image>\n"
        for s in scenes
    )
    declaration = '<?xml version="1.0" encoding="utf-8"?>'
    return {"annotations.xml": f"{declaration}\n<annotations>{images}</annotations>"}


def voc(scenes):
    def item(thing):
        corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format(*thing.box)
        return f"<object><name>{escape(thing.label)}</name><bndbox>{corners}</bndbox></object>\n"

    return {
        f"labels/{s.name}.xml": f"<annotation>{''.join(map(item, s.things))}</annotation>"
        for s in scenes
    }


def csv(scenes):
    rows = ["filename,class,xmin,ymin,xmax,ymax"]
    for scene in scenes:
        cells = [",".join(map(str, (one.label, *map(float, one.box)))) for one in scene.things]
        rows += [f"{scene.name}.png,{row}" for row in cells or [",,,,"]]
    return {"labels.csv": "\n".join(rows)}


def kitti(scenes):
    row = "{} 0.00 0 -1.5 {} {} {} {} 1.5 1.6 3.9 2.0 1.7 20.0 1.3\n".format
    return {f"labels/{s.name}.txt": "".join(row(x.label, *x.box) for x in s.things) for s in scenes}


def dota(scenes):
    row = "{1} {2} {3} {2} {3} {4} {1} {4} {0} 0\n".format
    return {
        f"labelTxt/{s.name}.txt": "gsd:null\n" + "".join(row(x.label, *x.box) for x in s.things)
        for s in scenes
    }


WITH_OUTLINES = [coco, yolo, labelme, isat, supervisely, via, cvat]
WRITERS = [*WITH_OUTLINES, voc, csv, kitti, dota]


def write(root, scenes, files, encoding="utf-8"):
    for seed, scene in enumerate(scenes):
        (root / "images").mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(seed).integers(0, 256, (scene.height, scene.width, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(root / f"images/{scene.name}.png")
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode(encoding))
    return root
