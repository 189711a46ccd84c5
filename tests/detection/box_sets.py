"""Small labelled sets, written in each annotation format from one description."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = ["cat", "dog"]
COLORS = [(255, 0, 0), (0, 0, 255)]


@dataclass
class Scene:
    name: str
    boxes: list = field(default_factory=list)  # (class index, left, top, right, bottom)
    size: tuple = (80, 40)

    def picture(self):
        """Each box is filled with its class's colour, on a green that differs by image."""
        seed = int.from_bytes(self.name.encode(), "big") % 2**32
        pixels = np.zeros((self.size[1], self.size[0], 3), np.uint8)
        pixels[..., 1] = np.random.default_rng(seed).integers(0, 120, pixels.shape[:2])
        for label, *corners in self.boxes:
            left, top, right, bottom = (max(0, int(value)) for value in corners)
            pixels[top:bottom, left:right] = COLORS[label]
        return Image.fromarray(pixels)

    def save(self, folder, suffix=".png"):
        path = Path(folder) / f"{self.name}{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        self.picture().save(path)
        return path


SCENES = [
    Scene("a", [(0, 10, 5, 30, 25), (1, 50, 10, 75, 35)]),
    Scene("b", [(1, 20, 20, 60, 30)]),
    Scene("c"),
]


def write(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def coco_content(scenes, classes=CLASSES):
    boxes = [(place, box) for place, scene in enumerate(scenes) for box in scene.boxes]
    return {
        "images": [
            {"id": place + 1, "file_name": f"{s.name}.png", "width": s.size[0], "height": s.size[1]}
            for place, s in enumerate(scenes)
        ],
        "annotations": [
            {"id": row, "image_id": place + 1, "category_id": c + 1, "bbox": [x, y, r - x, b - y]}
            for row, (place, (c, x, y, r, b)) in enumerate(boxes, 1)
        ],
        "categories": [{"id": place, "name": name} for place, name in enumerate(classes, 1)],
    }


def voc_text(scene, classes=CLASSES):
    objects = "".join(
        f"<object><name>{classes[c]}</name><difficult>0</difficult><bndbox><xmin>{x}</xmin>"
        f"<ymin>{y}</ymin><xmax>{r}</xmax><ymax>{b}</ymax></bndbox></object>\n"
        for c, x, y, r, b in scene.boxes
    )
    return (
        f'<?xml version="1.0" encoding="utf-8"?>\n<annotation><filename>{scene.name}.png</filename>'
        f"<size><width>{scene.size[0]}</width><height>{scene.size[1]}</height></size>\n"
        f"{objects}</annotation>\n"
    )


def yolo_text(scene):
    w, h = scene.size
    return "".join(
        f"{c} {(x + r) / 2 / w} {(y + b) / 2 / h} {(r - x) / w} {(b - y) / h}\n"
        for c, x, y, r, b in scene.boxes
    )


def labelme_content(scene, classes=CLASSES):
    shapes = [
        {"label": classes[c], "points": [[r, b], [x, y]], "shape_type": "rectangle"}
        for c, x, y, r, b in scene.boxes
    ]
    size = {"imageWidth": scene.size[0], "imageHeight": scene.size[1]}
    return {"shapes": shapes, "imagePath": f"{scene.name}.png", "imageData": None, **size}


def write_set(root, kind, scenes=SCENES, classes=CLASSES, split=""):
    """`kind` is coco, voc, yolo or labelme. With `split`, in folders of that name."""
    images = root / {"voc": "JPEGImages", "labelme": ""}.get(kind, "images") / split
    for scene in scenes:
        scene.save(images)
        if kind == "voc":
            write(root / "Annotations" / split / f"{scene.name}.xml", voc_text(scene, classes))
        elif kind == "yolo":
            write(root / "labels" / split / f"{scene.name}.txt", yolo_text(scene))
        elif kind == "labelme":
            content = labelme_content(scene, classes)
            write(images / f"{scene.name}.json", json.dumps(content, ensure_ascii=False, indent=1))
    if kind == "yolo":
        write(root / "classes.txt", "\n".join(classes) + "\n")
    if kind == "coco":
        text = json.dumps(coco_content(scenes, classes), ensure_ascii=False, indent=1)
        write(root / "annotations" / f"instances_{split}.json", text)
    return root


def stated(scenes, classes=CLASSES):
    return {s.name: [(classes[c], *corners) for c, *corners in s.boxes] for s in scenes}


def as_read(data, split="train"):
    """The boxes that the reader finds, in the form that `stated` returns."""
    part = getattr(data, split)
    return {
        Path(part.files[index]).stem: [
            (data.classes[label], *box.round(2).tolist())
            for label, box in zip(part.labels[rows], part.boxes[rows], strict=True)
        ]
        for index, rows in ((index, part.rows(index)) for index in range(len(part)))
    }


def counts(data):
    return {finding.kind: finding.count for finding in data.findings}
