"""The detector: its losses, and its boxes after NMS."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import batched_nms, clip_boxes_to_image

from robusttrain.checkpoint.class_heads import Rows
from robusttrain.engine.losses import Summed
from robusttrain.rundir.console import warn
from robusttrain.vision.detection.batch import BoxBatch, Found, Size
from robusttrain.vision.detection.models.base import DetectionModel, ModelSpec, widened
from robusttrain.vision.detection.models.pyramid import TimmFeatures
from robusttrain.vision.detection.yolo.assignment import assign, candidate_cells, overlaps
from robusttrain.vision.detection.yolo.network import (
    STRIDES,
    CSPBackbone,
    Dimensions,
    Head,
    PANNeck,
)
from robusttrain.vision.folding import fold_batch_norms

OWN_BACKBONE = "csp"
_BOX_WEIGHT = 2.5
_INITIAL_REACH = 2.0  # from a cell to each side of its box, in cells
_LARGEST_EXPONENT = 6.0
_LEAST_SCORE = 0.001
_NMS_IOU = 0.7
_LEAST_CANDIDATES = 1000


class YoloDetector(DetectionModel):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        backbone, size = spec.architecture["backbone"], Dimensions(**spec.architecture["size"])
        self.backbone = CSPBackbone(size) if backbone == OWN_BACKBONE else TimmFeatures(backbone)
        self.neck = PANNeck(self.backbone.channels, size)
        self.head = Head(size, spec.head_size)
        self.adopt(spec)

    def forward(self, batch: BoxBatch) -> dict[str, Summed]:
        return self._losses(*self.predict_cells(batch.images), batch)

    @torch.compiler.disable  # or another number of boxes would compile the whole network again
    def _losses(self, logits: Tensor, predicted: Tensor, batch: BoxBatch) -> dict[str, Summed]:
        logits, predicted = logits.flatten(0, 1), predicted.flatten(0, 1)
        boxes, labels = self.to_device(batch.boxes), self.to_device(self.head_labels(batch))
        candidates = self.to_device(candidate_cells(batch))
        cells, targets = assign(logits, predicted, candidates, boxes, labels)
        # The cross-entropy of a logit x with a target t is softplus(x) - t * x.
        places = (cells * logits.shape[1] + labels[:, None]).flatten()
        chosen = logits.flatten().index_select(0, places)
        classification = functional.softplus(logits).sum() - (targets.flatten() * chosen).sum()
        found = predicted.index_select(0, cells.flatten()).unflatten(0, cells.shape)
        box = _BOX_WEIGHT * (targets * (1 - overlaps(found, boxes[:, None])[1])).sum()
        # One more for each image, or a batch with hardly a box would have a huge loss.
        count = targets.sum() + len(batch.images)
        return {"classification": Summed(classification, per=count), "box": Summed(box, per=count)}

    def predict_cells(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Logits [images, cells, classes], and corners in pixels [images, cells, 4]."""
        levels = self.head(self.neck(self.backbone(self.normalise(images))))
        logits = torch.cat([_by_cell(each) for each, _ in levels], 1)
        corners = [_decode(raw, stride) for (_, raw), stride in zip(levels, STRIDES, strict=True)]
        return widened(logits), torch.cat(corners, 1)

    def find(self, images: Tensor, sizes: Sequence[Size]) -> list[Found]:
        logits, corners = self.predict_cells(images)
        most = max(_LEAST_CANDIDATES, 10 * self.spec.max_detections)
        # The zeros give topk enough to choose from at any image size, also in an ONNX file.
        scores, places = functional.pad(logits.flatten(1).sigmoid(), (0, most)).topk(most)
        return [
            self._suppress(corners[image], scores[image], places[image], size)
            for image, size in enumerate(sizes)
        ]

    def for_inference(self) -> DetectionModel:
        if any(layer._forward_hooks or layer._forward_pre_hooks for layer in self.modules()):
            warn("BatchNorm is not folded, since the model has hooks, such as those of pruning.")
            return self
        with torch.inference_mode(False):  # folding follows the autograd graph
            model = copy.deepcopy(self).requires_grad_()
            example = torch.zeros(1, 3, 64, 64, device=self.pixel_mean.device)
            fold_batch_norms(model, lambda: model.predict_cells(example))
        return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _suppress(self, corners: Tensor, scores: Tensor, places: Tensor, size: Size) -> Found:
        """`places` are indices into one image's cells times classes."""
        keep = torch.where(scores > _LEAST_SCORE)[0]
        scores, places, classes = scores[keep], places[keep], self.spec.head_size
        boxes, labels = clip_boxes_to_image(corners[places // classes], size), places % classes
        keep = torch.where((boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1]))[0]
        keep = keep[batched_nms(boxes[keep], scores[keep], labels[keep], _NMS_IOU)]
        keep = keep[: self.spec.max_detections]
        return boxes[keep], scores[keep], labels[keep]

    def _class_layers(self) -> dict[str, Rows]:
        return {"head.classes": Rows()}


def _by_cell(maps: Tensor) -> Tensor:
    return maps.permute(0, 2, 3, 1).flatten(1, 2)


def _decode(raw: Tensor, stride: int) -> Tensor:
    """From a level's distances to the four sides, to corners."""
    distances = widened(_by_cell(raw))
    rows, columns = (torch.arange(n, device=raw.device) for n in raw.shape[2:])
    middles = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1).flatten(0, 1) + 0.5
    # Down to -0.5, since a thin box need not cover the middle of its cell.
    distances = (_INITIAL_REACH + 0.5) * distances.clamp(max=_LARGEST_EXPONENT).exp() - 0.5
    return stride * torch.cat([middles - distances[..., :2], middles + distances[..., 2:]], -1)
