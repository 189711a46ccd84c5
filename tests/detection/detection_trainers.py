"""Subclasses of the detection recipes that watch them, or feed them faults and known answers."""

import json
import os
import signal
import time
from functools import cached_property
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from robusttrain.recipes.detector import Detector
from robusttrain.recipes.rtdetr import RTDETR
from robusttrain.recipes.yolo import YOLO
from robusttrain.vision import Boxes
from robusttrain.vision.detection import mosaic
from robusttrain.vision.detection.yolo.network import SIZES, Dimensions


class Watched:
    """Writes each rank's box count and loss keys, step by step."""

    def compute_losses(self, model, batch):
        losses = super().compute_losses(model, batch)
        with open(f"seen-{self.rank}.jsonl", "a") as file:
            print(json.dumps({"boxes": len(batch.labels), "keys": sorted(losses)}), file=file)
        return losses


class NarrowYOLO(YOLO):
    def build_model(self):
        with mock.patch.dict(SIZES, nano=Dimensions((8, 8, 16, 16, 32), (0, 1, 0, 0), 0, 16)):
            return super().build_model()


class WatchedDetector(Watched, Detector):
    pass


class WatchedYOLO(Watched, NarrowYOLO):
    pass


class WatchedRTDETR(Watched, RTDETR):
    pass


class PoisonedRTDETR(RTDETR):
    def compute_losses(self, model, batch):
        if self.step != 1 or self.rank != self.world_size - 1:
            return super().compute_losses(model, batch)
        layer = model.network.model.enc_bbox_head
        with layer.register_forward_hook(lambda module, inputs, output: output * torch.nan):
            return super().compute_losses(model, batch)


class DoubleDetector(Detector):
    def build_model(self):
        return super().build_model().double()


class DoubleYOLO(NarrowYOLO):
    """Rank 1 dies once, in the second step."""

    def build_model(self):
        return super().build_model().double()

    def compute_losses(self, model, batch):
        if (self.rank, self.step) == (1, 1) and not Path("killed").exists():
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().compute_losses(model, batch)


class SpoiltYOLO(NarrowYOLO):
    """After the scan, one image is damaged and another hangs whoever reads it."""

    def on_train_start(self):
        Path(self.data.train.files[10]).write_text("no image")
        read, stuck = mosaic.open_rgb, self.data.train.files[11]
        mosaic.open_rgb = lambda file, **how: (
            time.sleep(999) if file == stuck else read(file, **how)
        )


class Replay(Detector):
    """Answers with the detections in a COCO results file."""

    @cached_property
    def results(self):
        return json.loads(Path(os.environ["REPLAYED_RESULTS"]).read_text())

    def eval_batch(self, model, batch):
        found = []
        for index in batch.indices:
            rows = [row for row in self.results if row["image_id"] == self.data.val.image_id(index)]
            boxes = np.reshape([row["bbox"] for row in rows], (-1, 4)).astype(float)
            boxes[:, 2:] += boxes[:, :2]
            labels = [self.data.category_ids.index(row["category_id"]) for row in rows]
            found.append((index, Boxes(boxes, labels, [row["score"] for row in rows])))
        return {"detections": found}
