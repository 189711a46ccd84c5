"""The DeepLab recipe with a one-layer model, which notes the images of each step."""

from pathlib import Path

import subjects
from torch import nn

from robusttrain.recipes.deeplab import DeepLab


class OneLayer(nn.Conv2d):
    def forward(self, images):
        return super().forward(images / 255)


class Noting(DeepLab):
    def build_model(self):
        return OneLayer(3, len(self.data.classes), 1)

    def compute_losses(self, model, batch):
        list(subjects.strike(["SIGKILL@step:5:1"], "step", self.step, self.rank))
        file = Path(self.run_dir, f"drawn-{self.step:02}-{self.rank}.txt")
        file.write_text("".join(f"{index} " for index in batch[2].tolist()))
        return super().compute_losses(model, batch)

    def describe(self):
        return {}
