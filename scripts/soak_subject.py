"""The soak's trainer: the DeepLab recipe, which hangs when its run folder has a stall-* file."""

import time
from typing import Any

from torch import nn

from robusttrain import Summed
from robusttrain.recipes.deeplab import DeepLab


class Stallable(DeepLab):
    def build_model(self) -> nn.Module:
        self.stall_if_told("start")
        return super().build_model()

    def compute_losses(self, model: nn.Module, batch: Any) -> dict[str, Summed]:
        losses = super().compute_losses(model, batch)
        self.stall_if_told("step")  # after the forward pass, which has changed the buffers
        return losses

    def stall_if_told(self, when: str) -> None:
        order = self.run_dir / f"stall-{self.rank}-{when}"
        if order.exists():
            order.unlink()
            time.sleep(3600)
