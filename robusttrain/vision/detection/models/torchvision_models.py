"""torchvision's FCOS, RetinaNet and Faster R-CNN, fed with padded uint8 batches.

They keep torchvision's layers and state_dict names. Its resizing step is not used: the loader has
done that work in uint8.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torchvision.models.detection import FCOS, FasterRCNN, RetinaNet
from torchvision.models.detection.image_list import ImageList

from robusttrain.checkpoint.class_heads import Rows
from robusttrain.engine.losses import Summed
from robusttrain.vision.detection.batch import BoxBatch, Found, Size
from robusttrain.vision.detection.models.base import DetectionModel, ModelSpec, widen_output
from robusttrain.vision.detection.models.fcos_loss import assign_cells, fcos_loss_sums


class _TorchvisionDetector(DetectionModel):
    backbone: nn.Module

    def _features(
        self, images: torch.Tensor, sizes: Sequence[Size]
    ) -> tuple[ImageList, dict[str, torch.Tensor]]:
        pixels = self.normalise(images)
        return ImageList(pixels, list(sizes)), self.backbone(pixels)

    def _training_inputs(self, batch: BoxBatch) -> tuple[ImageList, Any, list[dict[str, Any]]]:
        boxes = self.per_image(batch.boxes, batch)
        labels = self.per_image(self.head_labels(batch), batch)
        targets = [{"boxes": b, "labels": c} for b, c in zip(boxes, labels, strict=True)]
        return *self._features(batch.images, batch.sizes.tolist()), targets

    def _own_classes(self, detections: dict[str, torch.Tensor]) -> Found:
        labels = self.class_of_output[detections["labels"]]
        boxes = detections["boxes"]
        has_area = (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
        keep = torch.where((labels >= 0) & has_area)[0][: self.spec.max_detections]
        return boxes[keep], detections["scores"][keep], labels[keep]


class _OneStageDetector(_TorchvisionDetector):
    head: nn.Module
    anchor_generator: Any
    postprocess_detections: Any

    def adopt(self, spec: ModelSpec) -> None:
        super().adopt(spec)
        self.head.register_forward_hook(widen_output)

    def _class_layers(self) -> dict[str, Rows]:
        anchors = self.anchor_generator.num_anchors_per_location()[0]
        return {"head.classification_head.cls_logits": Rows(anchors)}

    def find(self, images: torch.Tensor, sizes: Sequence[Size]) -> list[Found]:
        image_list, features = self._features(images, sizes)
        levels = list(features.values())
        per_cell = self.anchor_generator.num_anchors_per_location()[0]
        counts = [level.shape[2] * level.shape[3] * per_cell for level in levels]
        outputs = {name: values.split(counts, 1) for name, values in self.head(levels).items()}
        anchors = [each.split(counts) for each in self.anchor_generator(image_list, levels)]
        detections = self.postprocess_detections(outputs, anchors, image_list.image_sizes)
        return [self._own_classes(each) for each in detections]


class FcosDetector(_OneStageDetector, FCOS):
    def count_items(self, batch: BoxBatch) -> dict[str, int]:
        return {"positives": len(assign_cells(batch, self.anchor_generator).cells)}

    def forward(self, batch: BoxBatch) -> dict[str, Summed]:
        outputs = self.head(list(self.backbone(self.normalise(batch.images)).values()))
        positives = assign_cells(batch, self.anchor_generator)
        wanted = positives.cells, self.head_labels(batch)[positives.boxes], positives.distances
        sums = fcos_loss_sums(outputs, *map(self.to_device, wanted))
        return {name: Summed(total, per="positives") for name, total in sums.items()}


class RetinaNetDetector(_OneStageDetector, RetinaNet):
    compute_loss: Any

    def forward(self, batch: BoxBatch) -> dict[str, torch.Tensor]:
        """Image means, each normalised by its own positives, so the sharding has no effect."""
        image_list, features, targets = self._training_inputs(batch)
        levels = list(features.values())
        anchors = self.anchor_generator(image_list, levels)
        return self.compute_loss(targets, self.head(levels), anchors)


class FasterRcnnDetector(_TorchvisionDetector, FasterRCNN):
    rpn: Any
    roi_heads: Any

    def adopt(self, spec: ModelSpec) -> None:
        super().adopt(spec)
        self.rpn.head.register_forward_hook(widen_output)
        self.roi_heads.box_predictor.register_forward_hook(widen_output)

    def _class_layers(self) -> dict[str, Rows]:
        predictor = "roi_heads.box_predictor"
        return {f"{predictor}.cls_score": Rows(), f"{predictor}.bbox_pred": Rows(width=4)}

    def forward(self, batch: BoxBatch) -> dict[str, torch.Tensor]:
        """Means over sampled regions. All images have as many, so these are image means."""
        image_list, features, targets = self._training_inputs(batch)
        proposals, proposal_losses = self.rpn(image_list, features, targets)
        _, box_losses = self.roi_heads(features, proposals, image_list.image_sizes, targets)
        losses = proposal_losses | box_losses
        return {name.removeprefix("loss_"): value for name, value in losses.items()}

    def find(self, images: torch.Tensor, sizes: Sequence[Size]) -> list[Found]:
        image_list, features = self._features(images, sizes)
        proposals, _ = self.rpn(image_list, features)
        detections, _ = self.roi_heads(features, proposals, image_list.image_sizes)
        return [self._own_classes(each) for each in detections]
