"""DeepLabV3+ for semantic segmentation. docs/segmentation.md explains each option."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from torch import nn

from robusttrain import Summed, Trainer
from robusttrain.vision import (
    DeepLabV3Plus,
    MaskAugmentation,
    SegmentationData,
    SegmentationDataset,
    SegmentationLoss,
    SegmentationOptions,
    balanced_sampler,
    describe_segmenter,
    score_masks,
    summarize_masks,
)

__all__ = ["DeepLab"]


class DeepLab(Trainer):
    @dataclass
    class Options(SegmentationOptions):
        # The network.
        model: Literal["deeplabv3plus", "deeplabv3"] = "deeplabv3plus"
        backbone: str = "resnet18"
        output_stride: Literal[8, 16] = 16
        pretrained: bool | str = True

        # Sizes and augmentation.
        image_size: int | Literal["auto"] = field(default="auto", metadata={"min": 32, "max": 8192})
        resize: bool = True
        tile_size: int | Literal["auto"] = field(default="auto", metadata={"min": 32})
        scale_range: tuple[float, float] = field(default=(0.7, 1.5), metadata={"above": 0})
        flip: Literal["none", "horizontal", "any"] = "horizontal"
        color_jitter: float = field(default=0.2, metadata={"min": 0, "below": 1})

        # The loss.
        loss: Literal["ce", "focal", "dice", "ce+dice", "focal+dice"] = "ce+dice"
        class_weights: list[float] | Literal["balanced"] | None = field(
            default=None, metadata={"min": 0}
        )
        focal_gamma: float = field(default=2.0, metadata={"min": 0})

        # Draw the images of rare classes more often.
        balance_classes: bool = False

        def __post_init__(self) -> None:
            if self.scale_range[0] > self.scale_range[1]:
                raise ValueError("options.scale_range: put the smaller scale first.")
            if len(set(self.classes)) < len(self.classes):
                raise ValueError(
                    "options.classes: a name is there twice. To join classes, give their values "
                    "one name in options.label_map."
                )

    collate = staticmethod(SegmentationDataset.collate)

    @cached_property
    def data(self) -> SegmentationData:
        return SegmentationData(self.options, self.notify)

    @cached_property
    def loss(self) -> SegmentationLoss:
        weights = self.data.class_weights(self.options.class_weights)
        return SegmentationLoss(self.options.loss, weights, self.options.focal_gamma)

    def build_dataset(self, split: str) -> Any:
        options = self.options
        if split == "val" and self.data.val_names:
            return {name: self.data.dataset(f"val/{name}") for name in self.data.val_names}
        if split != "train":
            return self.data.dataset(split)
        self.data.class_weights(options.class_weights)  # checks their number before any step
        augmentation = MaskAugmentation(options.scale_range, options.flip, options.color_jitter)
        return self.data.dataset(split, augmentation)

    def build_sampler(self, dataset: Any) -> Any:
        return balanced_sampler(dataset, self.options, self.notify)

    def build_model(self) -> nn.Module:
        options = self.options
        pretrained = False if self.resuming else options.pretrained
        if pretrained is True and options.data is None:
            self.notify("The demo trains from scratch, so that it needs no download.", kind="data")
            pretrained = False
        return DeepLabV3Plus(
            num_classes=len(self.data.classes),
            backbone=options.backbone,
            output_stride=options.output_stride,
            decoder=options.model == "deeplabv3plus",
            pretrained=pretrained,
        )

    def on_epoch_start(self, epoch: int) -> None:
        if epoch == 0 and self.config.train.epochs and (self.total_steps or 0) < 200:
            self.notify("These epochs come to few steps. train.steps=1000 will learn much more.")

    def count_items(self, batch: Any) -> dict[str, int]:
        _, masks, _ = batch
        return self.loss.count_items(masks)

    def compute_losses(self, model: nn.Module, batch: Any) -> dict[str, Summed]:
        images, masks, _ = batch
        return self.loss(model(images), masks)

    def eval_batch(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        return score_masks(model, batch, self.data)

    def summarize(self, totals: Any) -> dict[str, float]:
        return summarize_masks(self, totals, self.data)

    def describe(self) -> dict[str, Any]:
        return describe_segmenter(self.model, self.data)
