"""Readers, models, losses and metrics for images, and the way from weights to predictions."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from robusttrain.vision.audit import Audit, Finding
    from robusttrain.vision.boxes import Boxes
    from robusttrain.vision.deploy.predictor import BoxPredictor, MaskPredictor, Predictor
    from robusttrain.vision.drawing import draw_labels
    from robusttrain.vision.evaluation import record_evaluation

__all__ = [
    "Audit",
    "BoxPredictor",
    "Boxes",
    "Finding",
    "MaskPredictor",
    "Predictor",
    "draw_labels",
    "record_evaluation",
]

# Loaded on first use: segmentation should not pay for importing the detectors, nor the reverse.
_HOMES = {
    "Audit": "audit",
    "BoxPredictor": "deploy.predictor",
    "Boxes": "boxes",
    "Finding": "audit",
    "MaskPredictor": "deploy.predictor",
    "Predictor": "deploy.predictor",
    "draw_labels": "drawing",
    "record_evaluation": "evaluation",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'robusttrain.vision' has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
