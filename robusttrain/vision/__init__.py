"""Datasets, models, losses and metrics for images, with prediction and ONNX export."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# ruff: noqa: F401
if TYPE_CHECKING:
    from robusttrain.config.data_options import DetectionOptions, SegmentationOptions
    from robusttrain.vision.balancing import balanced_sampler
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
    from robusttrain.vision.detection.mosaic import MosaicAugmentation
    from robusttrain.vision.detection.scoring import score_detections
    from robusttrain.vision.detection.sizing import Sizing
    from robusttrain.vision.detection.yolo.builder import build_yolo_detector
    from robusttrain.vision.drawing import draw_labels
    from robusttrain.vision.evaluation import record_evaluation
    from robusttrain.vision.segmentation.augmentation import MaskAugmentation
    from robusttrain.vision.segmentation.data import SegmentationData
    from robusttrain.vision.segmentation.dataset import SegmentationDataset
    from robusttrain.vision.segmentation.deeplab import DeepLabV3Plus
    from robusttrain.vision.segmentation.description import describe_segmenter
    from robusttrain.vision.segmentation.losses import SegmentationLoss
    from robusttrain.vision.segmentation.scoring import score_masks, summarize_masks
    from robusttrain.vision.temporal.builder import build_memory_detector
    from robusttrain.vision.temporal.data import ClipData
    from robusttrain.vision.temporal.model import MemoryDetector
    from robusttrain.vision.temporal.scoring import score_clips

# Imported on first use, so that one task does not wait for the other's libraries to load.
_EXPORTS = {
    "balancing": ["balanced_sampler"],
    "boxes": ["Boxes"],
    "datasets.audit": ["Audit", "Finding"],
    "datasets.settings": ["DetectionOptions", "SegmentationOptions"],
    "deploy.predictor": ["BoxPredictor", "MaskPredictor", "Predictor"],
    "detection.augmentation": ["BoxAugmentation"],
    "detection.batch": ["BoxBatch", "collate_boxes"],
    "detection.data": ["DetectionData"],
    "detection.dataset": ["DetectionDataset"],
    "detection.models.base": ["DetectionModel"],
    "detection.models.detr_checkpoint": ["DetrCheckpoint"],
    "detection.models.torchvision_builder": ["build_torchvision_detector"],
    "detection.mosaic": ["MosaicAugmentation"],
    "detection.scoring": ["score_detections"],
    "detection.sizing": ["Sizing"],
    "detection.yolo.builder": ["build_yolo_detector"],
    "drawing": ["draw_labels"],
    "evaluation": ["record_evaluation"],
    "segmentation.augmentation": ["MaskAugmentation"],
    "segmentation.data": ["SegmentationData"],
    "segmentation.dataset": ["SegmentationDataset"],
    "segmentation.deeplab": ["DeepLabV3Plus"],
    "segmentation.description": ["describe_segmenter"],
    "segmentation.losses": ["SegmentationLoss"],
    "segmentation.scoring": ["score_masks", "summarize_masks"],
    "temporal.builder": ["build_memory_detector"],
    "temporal.data": ["ClipData"],
    "temporal.model": ["MemoryDetector"],
    "temporal.scoring": ["score_clips"],
}
__all__ = sorted(name for names in _EXPORTS.values() for name in names)


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module 'robusttrain.vision' has no attribute {name!r}")
