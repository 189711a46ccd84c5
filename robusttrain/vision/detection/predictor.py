"""A trained detector, rebuilt from its weights file's description."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from robusttrain.errors import DataError
from robusttrain.vision.deploy.predictor import BoxPredictor
from robusttrain.vision.detection.models.base import (
    DESCRIPTION_VERSION,
    DetectionModel,
    Found,
    ModelSpec,
)
from robusttrain.vision.detection.sizing import PADDING_COLOR, Sizing


class DetectionPredictor(BoxPredictor):
    model: DetectionModel

    @classmethod
    def build_model(cls, description: Mapping[str, Any]) -> nn.Module:
        if description.get("version") != DESCRIPTION_VERSION:
            raise DataError(
                f"The weights describe a detector in version {description.get('version')!r}, and "
                f"this robusttrain reads version {DESCRIPTION_VERSION}. Upgrade robusttrain."
            )
        try:
            values = {each.name: description[each.name] for each in fields(ModelSpec)}
            spec = ModelSpec(**{**values, "sizing": Sizing(**values["sizing"])})
            # Imported late: each takes seconds, and transformers is an extra.
            if spec.model == "transformers":
                from robusttrain.vision.detection.models.detr_checkpoint import build_untrained

                return build_untrained(spec)
            from robusttrain.vision.detection.models.assembly import assemble

            return assemble(spec)
        except (KeyError, TypeError, IndexError, AttributeError) as error:
            raise DataError(
                f"The weights' description of their detector is damaged ({error!r}). "
                "Copy the file again."
            ) from None

    @property
    def input_note(self) -> str:
        return self.model.spec.sizing.describe()

    def prepare(self, image: np.ndarray) -> torch.Tensor:
        return self.model.spec.sizing.resize(image)[None]

    def exported(self) -> nn.Module:
        return _OneImage(self.model).eval()


class _OneImage(nn.Module):
    """Pads one resized image as the validation loader does, and detects."""

    def __init__(self, model: DetectionModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: torch.Tensor) -> Found:
        height, width = image.shape[2], image.shape[3]
        rows, columns = self.model.spec.sizing.padded(height, width)
        color = torch.tensor(PADDING_COLOR, dtype=torch.float32).view(1, 3, 1, 1).to(image.device)
        padded = functional.pad(image.float() - color, (0, columns - width, 0, rows - height))
        return self.model.find(padded + color, [(height, width)])[0]
