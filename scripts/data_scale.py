"""Measure the data path on generated sets of 10,000 and 100,000 images. Needs Linux.

Each image has ten boxes of 80 classes, and twenty detections. Times are CPU seconds. The runs use
the detector recipe's reader and augmentation, with a model of one weight so that they are quick.
The scan of masks is measured on the same images, each with a PNG mask. So are the scan of polygons,
ten to an image, and the memory of a worker that draws them.
"""

import argparse
import io
import json
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import psutil
from PIL import Image
from torch import nn

from robusttrain import TrainingStopped, load_config
from robusttrain.recipes.deeplab import DeepLab
from robusttrain.recipes.detector import Detector
from robusttrain.vision import (
    Boxes,
    DetectionData,
    SegmentationData,
    collate_boxes,
    score_detections,
)

SIDE, CLASSES, BOXES_PER_IMAGE = 64, 80, 10
BATCH, REPEATS = 50, 3
STEP_TIMES: list[float] = []  # not an attribute, which a resume would restore


class Probe(Detector):
    """Stops after step `stop_at`, and notes its loader worker's memory on the way."""

    def __init__(self, config: Any, stop_at: int) -> None:
        super().__init__(config)
        self.stop_at = stop_at
        self.worker_megabytes: list[float] = []

    @staticmethod
    def collate(samples: Any, split: str) -> Any:
        return collate_boxes(samples), os.getpid()

    def build_model(self) -> nn.Module:
        return nn.Linear(1, 1, bias=False)

    def count_items(self, batch: Any) -> dict[str, int]:
        return {}

    def compute_losses(self, model: Any, batch: Any) -> Any:
        if self.config.data.workers and self.step % 10 == 9:
            self.worker_megabytes.append(own_megabytes(batch[1]))
        return model.weight.square().sum()

    def on_step_end(self) -> None:
        STEP_TIMES.append(time.process_time())
        if self.step == self.stop_at:
            signal.raise_signal(signal.SIGTERM)


class MaskProbe(DeepLab):
    """Notes its loader worker's memory through one epoch."""

    worker_megabytes: list[float]

    @staticmethod
    def collate(samples: Any, split: str) -> Any:
        return os.getpid()

    def build_model(self) -> nn.Module:
        return nn.ModuleDict({"backbone": nn.Linear(1, 1, bias=False)})

    def count_items(self, batch: Any) -> dict[str, int]:
        return {}

    def compute_losses(self, model: Any, batch: Any) -> Any:
        if self.step % 10 == 9 and self.step + 5 < (self.total_steps or 0):
            self.worker_megabytes.append(own_megabytes(batch))
        return model.backbone.weight.square().sum()


def own_megabytes(pid: int) -> float:
    """Pages that only this process has written. The annotations are one file that all share."""
    regions = psutil.Process(pid).memory_maps()
    return sum(each.private_dirty for each in regions if "memfd:" not in each.path) / 1e6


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


def run(scratch: Path, stop_at: int, workers: int) -> tuple[Probe, float]:
    """Resume the run and stop it again. Also gives the time to the end of its first step."""
    settings = [f"options.data={scratch / 'data'}", f"run.dir={scratch / 'run'}", "run.devices=1"]
    settings += [f"options.image_size={SIDE}", "options.val_fraction=0", "train.epochs=2"]
    settings += [f"train.batch_size={BATCH}", f"data.workers={workers}", "log.report=false"]
    started = time.process_time()
    probe = Probe(load_config("configs/detector.yaml", settings), stop_at)
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), suppress(TrainingStopped):
        probe.fit()
    return probe, next(moment for moment in STEP_TIMES if moment > started) - started


def resumes(scratch: Path, step: int) -> tuple[int, float]:
    """Without workers, so that any reading up to the position would count in this process."""
    times = []
    for _ in range(REPEATS):
        probe, seconds = run(scratch, step + 1, workers=0)
        step = probe.step
        times.append(seconds)
    return step, statistics.median(times)


def measure_scan_and_scoring(scratch: Path) -> dict[str, float]:
    data, first = timed(lambda: DetectionData(scratch / "data", val_fraction=1))
    second = statistics.median(
        timed(lambda: DetectionData(scratch / "data", val_fraction=1))[1] for _ in range(REPEATS)
    )
    found = guesses(data)
    trainer = SimpleNamespace(run_dir=scratch, step=0, log_image=lambda name, picture: None)
    return {
        "first scan, s": first,
        "second scan, s": second,
        "first / second": first / second,
        "scoring, s": timed(lambda: score_detections(trainer, data, found))[1],
    }


def measure_mask_scan(scratch: Path) -> dict[str, float]:
    """It adds the masks to the folder, so it comes last."""
    root, png = scratch / "data", io.BytesIO()
    Image.fromarray(np.tri(SIDE, dtype=np.uint8)).save(png, "PNG")
    (root / "masks").mkdir()
    for image in (root / "images").iterdir():
        (root / f"masks/{image.stem}.png").write_bytes(png.getvalue())
    first, second = (
        timed(lambda: SegmentationData(SimpleNamespace(data=root)))[1] for _ in range(2)
    )
    return {"first scan of masks, s": first, "second scan of masks, s": second}


def measure_polygons(scratch: Path, count: int, with_epoch: bool) -> dict[str, float]:
    root, random = scratch / "polygons", np.random.default_rng(0)
    root.mkdir()
    (root / "images").symlink_to(scratch / "data/images")
    images = [{"id": index, "file_name": f"{index}.jpg"} for index in range(count)]
    annotations = [
        {"image_id": row // BOXES_PER_IMAGE, "category_id": row % CLASSES, "segmentation": [points]}
        for row, points in enumerate(
            random.integers(SIDE, size=(count * BOXES_PER_IMAGE, 12)).tolist()
        )
    ]
    (root / "all.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    del images, annotations
    column = {
        "first scan of polygons, s": timed(lambda: SegmentationData(SimpleNamespace(data=root)))[1]
    }
    if with_epoch:
        settings = [f"options.data={root}", f"run.dir={scratch / 'polygon-run'}", "run.devices=1"]
        settings += ["options.val_fraction=0", "train.epochs=1", f"train.batch_size={BATCH}"]
        probe = MaskProbe(
            load_config("configs/deeplab.yaml", [*settings, "data.workers=1", "log.report=false"])
        )
        probe.worker_megabytes = []
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            probe.fit()
        column["polygon worker at the start, MB"] = probe.worker_megabytes[0]
        column["polygon worker at the end, MB"] = probe.worker_megabytes[-1]
    return column


def measure_an_epoch(scratch: Path, count: int) -> dict[str, float]:
    _, early = resumes(scratch, run(scratch, 1, workers=0)[0].step)
    probe, _ = run(scratch, count // BATCH - 3 * REPEATS, workers=1)
    _, late = resumes(scratch, probe.step)
    return {
        "resume at the epoch's start, s": early,
        "resume at its end, s": late,
        "worker at the epoch's start, MB": probe.worker_megabytes[0],
        "worker at its end, MB": probe.worker_megabytes[-1],
        "worker at most, MB": max(probe.worker_megabytes),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs=2, default=[10_000, 100_000])
    parser.add_argument("--yolo", action="store_true", help="a label file per image, not COCO JSON")
    parser.add_argument("--no-epoch", action="store_true", help="only the scans and the scoring")
    arguments = parser.parse_args()
    if min(arguments.images) < 40 * BATCH and not arguments.no_epoch:
        parser.error(f"an epoch needs at least {40 * BATCH} images")
    columns = []
    for count in arguments.images:
        with tempfile.TemporaryDirectory() as folder:
            scratch = Path(folder)
            os.environ["ROBUSTTRAIN_CACHE"] = str(scratch / "cache")
            write_set(scratch / "data", count, arguments.yolo)
            column = {"images": count, **measure_scan_and_scoring(scratch)}
            column |= {} if arguments.no_epoch else measure_an_epoch(scratch, count)
            column |= measure_polygons(scratch, count, not arguments.no_epoch)
            columns.append(column | measure_mask_scan(scratch))
    small, large = columns
    print(f"{'':32}{'small':>12}{'large':>12}{'ratio':>8}")
    for name in small:
        print(f"{name:32}{small[name]:12,.2f}{large[name]:12,.2f}{large[name] / small[name]:8.2f}")


if __name__ == "__main__":
    main()
