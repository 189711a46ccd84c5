"""FCOS, RetinaNet or Faster R-CNN, from torchvision. docs/detection.md explains each option."""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, Literal

from torch import nn

from robusttrain import Trainer
from robusttrain.vision import (
    BoxAugmentation,
    BoxBatch,
    DetectionData,
    DetectionDataset,
    DetectionModel,
    DetectionOptions,
    Sizing,
    balanced_sampler,
    build_torchvision_detector,
    collate_boxes,
    score_detections,
)

__all__ = ["Detector"]


class Detector(Trainer):
    @dataclass
    class Options(DetectionOptions):
        @dataclass
        class Augment:
            flip: float = field(default=0.5, metadata={"min": 0, "max": 1})
            vertical_flip: float = field(default=0.0, metadata={"min": 0, "max": 1})
            color: float = field(default=0.5, metadata={"min": 0, "max": 1})
            zoom_out: float = field(default=0.2, metadata={"min": 0, "max": 1})
            iou_crop: float = field(default=0.2, metadata={"min": 0, "max": 1})
            scales: list[float] = field(
                default_factory=lambda: [0.8, 0.9, 1.0, 1.1, 1.2], metadata={"min": 0.1, "max": 4}
            )
            strong_until: float = field(default=0.75, metadata={"min": 0, "max": 1})

        model: Literal["fcos", "retinanet", "faster_rcnn"] = "fcos"
        backbone: str = "resnet18"
        pretrained: bool | str = True
        width: int = field(default=96, metadata={"min": 64, "max": 1024})
        head_depth: int = field(default=2, metadata={"min": 1, "max": 4})
        image_size: int | None = field(default=None, metadata={"min": 32, "max": 8192})
        max_detections: int = field(default=100, metadata={"min": 1, "max": 10_000})
        augment: Augment = field(default_factory=Augment)
        balance_classes: bool = False

        def __post_init__(self) -> None:
            if self.width % 32:
                raise ValueError(f"options.width: {self.width} is not a multiple of 32. Try 128.")

    collate = staticmethod(collate_boxes)

    @cached_property
    def data(self) -> DetectionData:
        data = DetectionData.from_options(self.options)
        data.announce(self.notify, self.options.max_detections)
        return data

    @cached_property
    def sizing(self) -> Sizing:
        limit = 1024 if self.options.pretrained == "coco" else 512
        return Sizing(self.options.image_size or self.data.natural_size(limit))

    def build_dataset(self, split: str) -> Any:
        if split == "val" and (names := self.data.val_names):
            return {n: DetectionDataset(self.data, f"val/{n}", self.sizing) for n in names}
        if not self.data.split(split):
            return None
        augmentation = BoxAugmentation(**asdict(self.options.augment))
        return DetectionDataset(self.data, split, self.sizing, augmentation)

    def build_sampler(self, dataset: Any) -> Any:
        return balanced_sampler(dataset, self.options, self.notify)

    def build_model(self) -> nn.Module:
        options = self.options
        demo_default = self.data.is_demo and options.pretrained is True
        return build_torchvision_detector(
            options.model,
            self.data.classes,
            self.sizing,
            backbone=options.backbone,
            width=options.width,
            head_depth=options.head_depth,
            pretrained=False if demo_default else options.pretrained,
            max_detections=options.max_detections,
            load=not self.resuming,
            notify=self.notify,
        )

    def count_items(self, batch: BoxBatch) -> dict[str, int]:
        return self.model.count_items(batch)

    def compute_losses(self, model: DetectionModel, batch: BoxBatch) -> dict[str, Any]:
        return model(batch)

    def eval_batch(self, model: DetectionModel, batch: BoxBatch) -> dict[str, Any]:
        return {"detections": list(zip(batch.indices, model.detect(batch), strict=True))}

    def summarize(self, totals: dict[str, Any]) -> dict[str, float]:
        return score_detections(self, self.data, totals["detections"], self.options.max_detections)

    def describe(self) -> dict[str, Any]:
        return self.data.describe(self.model)
