"""Readers, models, losses and metrics for images, and the way from weights to predictions."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from robusttrain.vision.boxes import Boxes
    from robusttrain.vision.datasets.audit import Audit, Finding
    from robusttrain.vision.deploy.predictor import BoxPredictor, MaskPredictor, Predictor
    from robusttrain.vision.detection.augmentation import BoxAugmentation
    from robusttrain.vision.detection.batch import BoxBatch, collate_boxes
    from robusttrain.vision.detection.data import DetectionData
    from robusttrain.vision.detection.dataset import DetectionDataset
    from robusttrain.vision.detection.models.base import DetectionModel
    from robusttrain.vision.detection.models.detr_checkpoint import DetrCheckpoint
    from robusttrain.vision.detection.models.torchvision_builder import build_torchvision_detector
    from robusttrain.vision.detection.scoring import score_detections
    from robusttrain.vision.detection.sizing import Sizing
    from robusttrain.vision.drawing import draw_labels
    from robusttrain.vision.evaluation import record_evaluation
    from robusttrain.vision.segmentation.augmentation import MaskAugmentation
    from robusttrain.vision.segmentation.data import SegmentationData
    from robusttrain.vision.segmentation.dataset import SegmentationDataset
    from robusttrain.vision.segmentation.deeplab import DeepLabV3Plus
    from robusttrain.vision.segmentation.description import describe_segmenter
    from robusttrain.vision.segmentation.losses import SegmentationLoss
    from robusttrain.vision.segmentation.scoring import score_masks, summarize_masks

__all__ = [
    "Audit",
    "BoxAugmentation",
    "BoxBatch",
    "BoxPredictor",
    "Boxes",
    "DeepLabV3Plus",
    "DetectionData",
    "DetectionDataset",
    "DetectionModel",
    "DetrCheckpoint",
    "Finding",
    "MaskAugmentation",
    "MaskPredictor",
    "Predictor",
    "SegmentationData",
    "SegmentationDataset",
    "SegmentationLoss",
    "Sizing",
    "build_torchvision_detector",
    "collate_boxes",
    "describe_segmenter",
    "draw_labels",
    "record_evaluation",
    "score_detections",
    "score_masks",
    "summarize_masks",
]

# Loaded on first use: segmentation should not pay for importing the detectors, nor the reverse.
_HOMES = {
    "Audit": "datasets.audit",
    "BoxAugmentation": "detection.augmentation",
    "BoxBatch": "detection.batch",
    "BoxPredictor": "deploy.predictor",
    "Boxes": "boxes",
    "DeepLabV3Plus": "segmentation.deeplab",
    "DetectionData": "detection.data",
    "DetectionDataset": "detection.dataset",
    "DetectionModel": "detection.models.base",
    "DetrCheckpoint": "detection.models.detr_checkpoint",
    "Finding": "datasets.audit",
    "MaskAugmentation": "segmentation.augmentation",
    "MaskPredictor": "deploy.predictor",
    "Predictor": "deploy.predictor",
    "SegmentationData": "segmentation.data",
    "SegmentationDataset": "segmentation.dataset",
    "SegmentationLoss": "segmentation.losses",
    "Sizing": "detection.sizing",
    "build_torchvision_detector": "detection.models.torchvision_builder",
    "collate_boxes": "detection.batch",
    "describe_segmenter": "segmentation.description",
    "draw_labels": "drawing",
    "record_evaluation": "evaluation",
    "score_detections": "detection.scoring",
    "score_masks": "segmentation.scoring",
    "summarize_masks": "segmentation.scoring",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'robusttrain.vision' has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
