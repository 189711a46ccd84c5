"""The recipes' data with models of a few weights. The stored runs of reading-1 name these."""

import os
import signal

from torch import nn

from robusttrain.recipes.deeplab import DeepLab
from robusttrain.recipes.detector import Detector


class Stops:
    def on_step_end(self):
        if self.step == 3 and os.environ.get("STOP_EARLY"):
            signal.raise_signal(signal.SIGTERM)


class Pixels(nn.Conv2d):
    def forward(self, images):
        return super().forward(images / 255)


class Segmenter(Stops, DeepLab):
    def build_model(self):
        return Pixels(3, len(self.data.classes), 1)


class Counter(Stops, Detector):
    """Its score is the sum of the validation images' mean colours."""

    def build_model(self):
        return Pixels(3, 1, 1)

    def count_items(self, batch):
        return {}

    def compute_losses(self, model, batch):
        return (model(batch.images) - 1).square().mean()

    def eval_batch(self, model, batch):
        return {"colour": batch.images.float().mean((1, 2, 3)).sum()}

    def summarize(self, totals):
        return {"colour": float(totals["colour"])}
