"""Describe a segmentation model in its weights file, and rebuild it from that description."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from robusttrain.checkpoint.weights import class_path
from robusttrain.errors import DataError
from robusttrain.vision.segmentation.data import SegmentationData
from robusttrain.vision.segmentation.deeplab import DeepLabV3Plus

DESCRIPTION_VERSION = 1


def describe_segmenter(model: nn.Module, data: SegmentationData) -> dict[str, Any]:
    """What `describe` returns: all that `predict` and `export` need beside the weights."""
    network = model.describe() if isinstance(model, DeepLabV3Plus) else {}
    heading = {"task": "segmentation", "version": DESCRIPTION_VERSION}
    return {**heading, "model_class": class_path(model), **network, **data.describe()}


def build_segmenter(description: Mapping[str, Any]) -> nn.Module | None:
    """The untrained network, or None if it is the user's own."""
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
