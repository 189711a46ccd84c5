"""A small real-time detector of the YOLO kind. docs/yolo.md explains each option."""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, Literal

from torch import nn

from robusttrain import Trainer
from robusttrain.vision import (
    BoxBatch,
    DetectionData,
    DetectionDataset,
    DetectionModel,
    DetectionOptions,
    MosaicAugmentation,
    Sizing,
    balanced_sampler,
    build_yolo_detector,
    collate_boxes,
    score_detections,
)

__all__ = ["YOLO"]


class YOLO(Trainer):
    @dataclass
    class Options(DetectionOptions):
        @dataclass
        class Augment:
            flip: float = field(default=0.5, metadata={"min": 0, "max": 1})
            vertical_flip: float = field(default=0.0, metadata={"min": 0, "max": 1})
            color: float = field(default=0.5, metadata={"min": 0, "max": 1})
            mosaic: float = field(default=1.0, metadata={"min": 0, "max": 1})
            mixup: float = field(default=0.1, metadata={"min": 0, "max": 1})
            zoom_out: float = field(default=0.0, metadata={"min": 0, "max": 1})
            iou_crop: float = field(default=0.0, metadata={"min": 0, "max": 1})
            scales: list[float] = field(
                default_factory=lambda: [0.6, 0.8, 1.0, 1.2, 1.4], metadata={"min": 0.1, "max": 4}
            )
            strong_until: float = field(default=0.85, metadata={"min": 0, "max": 1})

        size: Literal["nano", "tiny", "small", "medium", "large"] = "nano"
        backbone: str = "csp"
        pretrained: bool | str = True
        image_size: int | None = field(default=None, metadata={"min": 64, "max": 8192})
        max_detections: int = field(default=100, metadata={"min": 1, "max": 10_000})
        augment: Augment = field(default_factory=Augment)
        balance_classes: bool = False

    collate = staticmethod(collate_boxes)

    @cached_property
    def data(self) -> DetectionData:
        data = DetectionData.from_options(self.options)
        data.announce(self.notify, self.options.max_detections)
        return data

    @cached_property
    def sizing(self) -> Sizing:
        return Sizing(self.options.image_size or self.data.natural_size(640))

    def build_dataset(self, split: str) -> Any:
        if split == "val" and (names := self.data.val_names):
            return {name: self.build_dataset(f"val/{name}") for name in names}
        if not self.data.split(split):
            return None
        augmentation = MosaicAugmentation(**asdict(self.options.augment))
        return DetectionDataset(self.data, split, self.sizing, augmentation, rectangular=True)

    def build_sampler(self, dataset: Any) -> Any:
        return balanced_sampler(dataset, self.options, self.notify)

    def build_model(self) -> nn.Module:
        options = self.options
        demo_default = self.data.is_demo and options.pretrained is True
        return build_yolo_detector(
            options.size,
            self.data.classes,
            self.sizing,
            backbone=options.backbone,
            pretrained=False if demo_default else options.pretrained,
            max_detections=options.max_detections,
            load=not self.resuming,
            notify=self.notify,
        )

    def compute_losses(self, model: DetectionModel, batch: BoxBatch) -> dict[str, Any]:
        return model(batch)

    def eval_batch(self, model: DetectionModel, batch: BoxBatch) -> dict[str, Any]:
        return {"detections": list(zip(batch.indices, model.detect(batch), strict=True))}

    def summarize(self, totals: dict[str, Any]) -> dict[str, float]:
        return score_detections(self, self.data, totals["detections"], self.options.max_detections)

    def describe(self) -> dict[str, Any]:
        return self.data.describe(self.model)
