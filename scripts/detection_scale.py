"""Time the detection scan and the scoring on generated sets of 10,000 and 100,000 images.

Each image has ten boxes of 80 classes, and twenty detections. Times are CPU seconds.
"""

import argparse
import io
import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from PIL import Image

from robusttrain.vision import Boxes, DetectionData, score_detections

SIDE, CLASSES, BOXES_PER_IMAGE = 64, 80, 10


def write_set(root: Path, count: int, as_yolo: bool) -> None:
    random = np.random.default_rng(0)
    jpeg = io.BytesIO()
    Image.fromarray(random.integers(0, 256, (SIDE, SIDE, 3), np.uint8)).save(jpeg, "JPEG")
    for folder in ("images", "labels"):
        (root / folder).mkdir(parents=True)
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for index in range(count):
        (root / f"images/{index}.jpg").write_bytes(jpeg.getvalue())
        boxes = random.integers(4, SIDE // 2, (BOXES_PER_IMAGE, 4)).tolist()
        labelled = zip(random.integers(CLASSES, size=BOXES_PER_IMAGE).tolist(), boxes, strict=True)
        if as_yolo:
            rows = [
                f"{label} {(x + w / 2) / SIDE} {(y + h / 2) / SIDE} {w / SIDE} {h / SIDE}\n"
                for label, (x, y, w, h) in labelled
            ]
            (root / f"labels/{index}.txt").write_text("".join(rows))
        else:
            images.append({"id": index, "file_name": f"{index}.jpg", "width": SIDE, "height": SIDE})
            annotations += [{"image_id": index, "category_id": c, "bbox": b} for c, b in labelled]
    if not as_yolo:
        content = {"images": images, "annotations": annotations}
        (root / "labels/all.json").write_text(json.dumps(content))


def guesses(data: DetectionData) -> list[tuple[int, Boxes]]:
    random = np.random.default_rng(0)
    found = []
    for index in range(len(data.val)):
        twice = data.val.objects(index)[np.arange(2 * BOXES_PER_IMAGE) // 2]
        corners = twice.xyxy + random.normal(0, 1, twice.xyxy.shape)
        found.append((index, Boxes(corners, twice.labels, random.random(len(twice)))))
    return found


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    started = time.process_time()
    return work(), time.process_time() - started


def measure(scratch: Path, count: int, as_yolo: bool) -> str:
    os.environ["ROBUSTTRAIN_CACHE"] = str(scratch / "cache")
    write_set(scratch / "data", count, as_yolo)
    data, first = timed(lambda: DetectionData(scratch / "data", val_fraction=1))
    _, second = timed(lambda: DetectionData(scratch / "data", val_fraction=1))
    found = guesses(data)
    run = SimpleNamespace(run_dir=scratch, step=0, log_image=lambda name, picture: None)
    _, scoring = timed(lambda: score_detections(run, data, found))
    return (
        f"{count:>9,} images  first scan {first:6.2f} s  second {second:5.2f} s "
        f"({first / second:.0f}x faster)  scoring {scoring:6.2f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--yolo", action="store_true", help="a label file per image, not COCO JSON")
    arguments = parser.parse_args()
    for count in arguments.images:
        with tempfile.TemporaryDirectory() as scratch:
            print(measure(Path(scratch), count, arguments.yolo), flush=True)


if __name__ == "__main__":
    main()
