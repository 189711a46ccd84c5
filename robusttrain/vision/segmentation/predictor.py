"""What a segmentation weights file says of itself, and the predictor that it gives."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from robusttrain.errors import DataError
from robusttrain.vision.deploy.predictor import MaskPredictor, class_path
from robusttrain.vision.segmentation.data import SegmentationData
from robusttrain.vision.segmentation.deeplab import DeepLabV3Plus
from robusttrain.vision.segmentation.inference import Sizing, best_classes, class_scores, upsample

DESCRIPTION_VERSION = 1


def describe_segmenter(model: nn.Module, data: SegmentationData) -> dict[str, Any]:
    """What `describe` returns: all that `predict` and `export` need beside the weights."""
    network = model.describe() if isinstance(model, DeepLabV3Plus) else {}
    heading = {"task": "segmentation", "version": DESCRIPTION_VERSION}
    return {**heading, "model_class": class_path(model), **network, **data.describe()}


class SegmentationPredictor(MaskPredictor):
    @classmethod
    def build_model(cls, description: Mapping[str, Any]) -> nn.Module | None:
        if "model" not in description:
            return None
        try:
            network = description["model"]
            arguments = (network["backbone"], network["output_stride"], network["decoder"])
            model = DeepLabV3Plus(len(description["classes"]), *arguments)
            model.normalise_with(description["mean"], description["std"])
        except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
            raise DataError(f"Its description of the model cannot be used ({error}).") from None
        return model

    @cached_property
    def sizing(self) -> Sizing:
        """A trainer of the user's own may describe no sizing: then pictures pass as they are."""
        return Sizing(**self.description.get("sizing", vars(Sizing(0, False, 2**31))))

    @property
    def input_note(self) -> str:  # type: ignore[override]
        size, tile = self.sizing.image_size, self.sizing.tile_size
        scale = (
            f"The picture scaled (bilinear, antialiased) to {size} px on its shorter side, or to "
            f"{4 * size} px on its longer side if that is smaller"
        )
        scale = scale if self.sizing.resize else "The picture at its own size"
        return f"{scale}. Beyond {tile} px, robusttrain blends tiles of that size."

    def prepare(self, image: np.ndarray) -> torch.Tensor:
        return super().prepare(np.asarray(self.sizing.to_working_size(Image.fromarray(image))))

    def logits(self, image: np.ndarray) -> torch.Tensor:
        return upsample(self._scores(image), image.shape[:2])

    def predict(self, image: np.ndarray) -> np.ndarray:
        return best_classes(self._scores(image), image.shape[:2]).cpu().numpy()

    def _scores(self, image: np.ndarray) -> torch.Tensor:
        pixels = self.prepare(image)[0].to(self.device)
        return class_scores(self.model, pixels, self.sizing.tile_size)
