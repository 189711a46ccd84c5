"""Rebuild a detector from its weights file's description, and run it on one image."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from robusttrain.errors import DataError
from robusttrain.vision.detection.batch import Found
from robusttrain.vision.detection.models.base import DESCRIPTION_VERSION, DetectionModel, ModelSpec
from robusttrain.vision.detection.sizing import PADDING_COLOR, Sizing


def build_detector(
    description: Mapping[str, Any], build: Callable[[ModelSpec], DetectionModel] | None = None
) -> DetectionModel:
    if description.get("version") != DESCRIPTION_VERSION:
        raise DataError(
            f"The weights describe a detector in version {description.get('version')!r}, and "
            f"this robusttrain reads version {DESCRIPTION_VERSION}. Upgrade robusttrain."
        )
    try:
        values = {each.name: description[each.name] for each in fields(ModelSpec)}
        spec = ModelSpec(**{**values, "sizing": Sizing(**values["sizing"])})
        if build is not None:
            return build(spec)
        # Imported late: each takes seconds, and transformers is optional.
        if spec.model == "transformers":
            from robusttrain.vision.detection.models.detr_checkpoint import build_untrained

            return build_untrained(spec)
        if spec.model == "yolo":
            from robusttrain.vision.detection.yolo.model import YoloDetector

            return YoloDetector(spec)
        from robusttrain.vision.detection.models.assembly import assemble

        return assemble(spec)
    except (KeyError, TypeError, IndexError, AttributeError) as error:
        raise DataError(
            f"The weights' description of their detector is damaged ({error!r}). "
            "Copy the file again."
        ) from None


class SingleImageDetector(nn.Module):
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
