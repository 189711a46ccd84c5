"""A small detector for clips, with a memory of its instances. See docs/temporal.md."""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from robusttrain import Sequences, Trainer
from robusttrain.vision import (
    BoxAugmentation,
    BoxBatch,
    ClipData,
    DetectionDataset,
    DetectionOptions,
    MemoryDetector,
    Sizing,
    build_memory_detector,
    collate_boxes,
    score_clips,
)

__all__ = ["Temporal"]


class Temporal(Trainer):
    @dataclass
    class Options(DetectionOptions):
        @dataclass
        class ClipAugment:
            flip: float = field(default=0.5, metadata={"min": 0, "max": 1})
            vertical_flip: float = field(default=0.0, metadata={"min": 0, "max": 1})
            color: float = field(default=0.0, metadata={"min": 0, "max": 1})
            zoom_out: float = field(default=0.0, metadata={"min": 0, "max": 1})
            scales: list[float] = field(default_factory=list, metadata={"min": 0.1, "max": 4})

        balance_classes: bool = False

        memory: bool = True
        instances: int = field(default=8, metadata={"min": 1, "max": 1000})
        backbone: str | None = None
        pretrained: bool | str = True
        width: int = field(default=32, metadata={"min": 16, "max": 1024})
        image_size: int | None = field(default=None, metadata={"min": 32, "max": 8192})
        max_detections: int = field(default=16, metadata={"min": 1, "max": 1000})
        augment: ClipAugment = field(default_factory=ClipAugment)

    collate = staticmethod(collate_boxes)

    @cached_property
    def data(self) -> ClipData:
        data = ClipData.from_options(self.options)
        data.announce(self.notify, self.options.max_detections, self.options.instances)
        return data

    @cached_property
    def sizing(self) -> Sizing:
        return Sizing(self.options.image_size or self.data.natural_size(256))

    def build_dataset(self, split: str) -> Any:
        if split == "val" and self.data.val_names:
            return {name: self.build_dataset(f"val/{name}") for name in self.data.val_names}
        if not (frames := self.data.split(split)):
            return None
        # A crop that follows the boxes, or a switch during the run, would jump within a clip.
        augment = BoxAugmentation(**asdict(self.options.augment), iou_crop=0, strong_until=2)
        return Sequences(DetectionDataset(self.data, split, self.sizing, augment), frames.clip_ids)

    def build_model(self) -> MemoryDetector:
        options = self.options
        return build_memory_detector(
            self.data.classes,
            self.sizing,
            backbone=options.backbone,
            pretrained=options.pretrained,
            width=options.width,
            memory=options.memory,
            instances=options.instances,
            max_detections=options.max_detections,
            load=not self.resuming,
            notify=self.notify,
        )

    def count_items(self, batch: BoxBatch) -> dict[str, int]:
        return self.model.count_items(batch)

    def compute_losses(self, model: MemoryDetector, batch: BoxBatch) -> dict[str, Any]:
        losses, memory = model(batch, self.carried())  # no box losses if all frames are empty
        self.carry(memory)
        return losses

    def eval_batch(self, model: MemoryDetector, batch: BoxBatch) -> dict[str, Any]:
        detections, memory = model.follow(batch, self.carried())
        self.carry(memory)
        return {"detections": list(zip(batch.indices, detections, strict=True))}

    def summarize(self, totals: dict[str, Any]) -> dict[str, float]:
        return score_clips(self, self.data, totals["detections"], self.options.max_detections)

    def describe(self) -> dict[str, Any]:
        return self.data.describe(self.model)
