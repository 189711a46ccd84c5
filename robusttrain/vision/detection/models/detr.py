"""RT-DETR and the rest of transformers' DETR family, with losses that add up over ranks."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn
from torchvision.ops import box_convert

from robusttrain.checkpoint.class_heads import Rows
from robusttrain.engine.losses import Logged, Summed
from robusttrain.vision.detection.batch import BoxBatch, Found, Size
from robusttrain.vision.detection.models.base import DetectionModel, ModelSpec, widen_output
from robusttrain.vision.detection.models.detr_losses import LOSSES
from robusttrain.vision.detection.models.detr_tracing import ExportableResizing

# These see a stretched square, and return their loss terms already weighted.
REAL_TIME_TYPES = ("rt_detr", "rt_detr_v2", "d_fine", "deimv2")
# These have a ViT with windows, and train several groups of queries, each on all the boxes.
GROUPED_TYPES = ("lw_detr", "rf_detr")
# These have a "no object" class, and a cross-entropy that is a weighted mean over all queries.
SOFTMAX_TYPES = ("detr", "table-transformer", "yolos")
_QUERY_WEIGHT_UNIT = 1000  # counts are integers, and the weight of "no object" is a fraction
_COLLECTIVE_SWITCHES = ("is_accelerate_available", "_is_torch_distributed_initialized")


class DetrDetector(DetectionModel):
    """`network` is transformers' own model."""

    def __init__(self, network: Any, spec: ModelSpec) -> None:
        super().__init__()
        self.network = network
        self.model_type: str = network.config.model_type
        if self.model_type in LOSSES:
            network.loss_function = LOSSES[self.model_type]
        for layer in self._anchor_layers():
            layer.register_forward_hook(widen_output)
        self.adopt(spec)

    @property
    def backbone(self) -> nn.Module | None:
        """The backbone, if transformers has given it another name, as in DEIMv2 with HGNetV2."""
        encoder = getattr(getattr(self.network, "model", None), "conv_encoder", None)
        return getattr(encoder, "model", None)

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        """Lists `backbone` as an alias, so that a config can name it in every model.

        It is not registered as a submodule, which would change the names in weights files.
        """
        yield from super().named_modules(memo, prefix, remove_duplicate)
        if not remove_duplicate and self.backbone is not None:
            path = f"{prefix}.backbone" if prefix else "backbone"
            yield from self.backbone.named_modules(memo, path, remove_duplicate)

    def count_items(self, batch: BoxBatch) -> dict[str, int]:
        counts = {"boxes": len(batch.labels)}
        if self.model_type in GROUPED_TYPES:
            counts["group_boxes"] = counts["boxes"] * self.network.config.group_detr
        if self.model_type in SOFTMAX_TYPES:
            config = self.network.config
            queries = getattr(config, "num_queries", None) or config.num_detection_tokens
            matched = int(np.minimum(batch.box_counts, queries).sum())
            unmatched = queries * len(batch.box_counts) - matched
            empty_weight = round(_QUERY_WEIGHT_UNIT * config.eos_coefficient)
            counts["query_weight"] = _QUERY_WEIGHT_UNIT * matched + empty_weight * unmatched
        return counts

    def forward(self, batch: BoxBatch) -> dict[str, Summed | Logged]:
        """The network divides by this batch's counts. Undo that: the trainer uses global ones."""
        sides = np.repeat(self._box_scales(batch), batch.box_counts, axis=0)[:, ::-1]
        corners = batch.boxes / np.tile(sides, 2)
        centers = np.hstack(
            [(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]]
        )
        columns = self.per_image(self.head_labels(batch), batch), self.per_image(centers, batch)
        targets = [{"class_labels": c, "boxes": b} for c, b in zip(*columns, strict=True)]
        with _local_box_counts():
            output = self.network(**self._inputs(batch.images, batch.sizes), labels=targets)
        counts = self.count_items(batch)
        per = "group_boxes" if self.model_type in GROUPED_TYPES else "boxes"
        boxes = max(1, counts[per])
        terms = {name.removeprefix("loss_"): value for name, value in output.loss_dict.items()}
        if self.model_type in REAL_TIME_TYPES:
            return {name: Summed(value * boxes, per) for name, value in terms.items()}
        losses: dict[str, Summed | Logged] = {
            name: Logged(terms[name].detach()) for name in ("bbox", "giou") if name in terms
        }
        rest = output.loss
        if self.model_type in SOFTMAX_TYPES:
            entropy = sum(value for name, value in terms.items() if name.split("_")[0] == "ce")
            losses["ce"] = Summed(entropy * counts["query_weight"], per="query_weight")
            rest = rest - entropy
        return {**losses, "matched": Summed(rest * boxes, per)}

    def find(self, images: torch.Tensor, sizes: Sequence[Size]) -> list[Found]:
        """Post-process as transformers does. Outside training there is no padding."""
        with ExportableResizing() if torch.jit.is_tracing() else nullcontext():
            output = self.network(pixel_values=self.normalise(images))
        logits, boxes = output.logits.float(), output.pred_boxes.float()
        outputs = torch.where(self.class_of_output >= 0)[0]
        if self.model_type in SOFTMAX_TYPES:
            scores, best = logits.softmax(-1)[..., outputs].max(-1)
            scores, queries = scores.topk(min(self.spec.max_detections, int(scores.shape[1])))
            best = best.gather(1, queries)
        else:
            scores = logits[..., outputs].sigmoid().flatten(1)
            scores, pairs = scores.topk(min(self.spec.max_detections, int(scores.shape[1])))
            queries, best = pairs // len(self.spec.classes), pairs % len(self.spec.classes)
        labels = self.class_of_output[outputs][best]
        fractions = box_convert(boxes, "cxcywh", "xyxy").gather(
            1, queries[..., None].repeat(1, 1, 4)
        )
        x, y = fractions[..., 0::2] * images.shape[3], fractions[..., 1::2] * images.shape[2]
        corners = torch.stack([x, y], dim=3).flatten(2)
        return [(corners[image], scores[image], labels[image]) for image in range(len(sizes))]

    def _class_layers(self) -> dict[str, Rows]:
        return {f"network.{name}": Rows() for name in class_layers(self.network)}

    def _anchor_layers(self) -> Sequence[nn.Module]:
        """The anchors, and so all boxes, take their dtype from the output of these layers."""
        if self.model_type in GROUPED_TYPES:
            return [self.network.model.backbone.projector]
        if self.model_type in REAL_TIME_TYPES:
            return getattr(self.network.model, "decoder_input_proj", ())
        return ()

    @property
    def _masks_padding(self) -> bool:
        return not self.spec.sizing.stretch and self.model_type != "yolos"

    def _box_scales(self, batch: BoxBatch) -> np.ndarray:
        """The heights and widths that the model's boxes are fractions of."""
        canvas = np.broadcast_to(batch.images.shape[-2:], batch.sizes.shape)
        return batch.sizes if self._masks_padding else canvas

    def _inputs(self, images: torch.Tensor, sizes: np.ndarray) -> dict[str, torch.Tensor]:
        inputs = {"pixel_values": self.normalise(images)}
        if self._masks_padding:
            limits = self.to_device(sizes)
            rows, columns = (
                torch.arange(length, device=images.device) < limits[:, axis, None]
                for axis, length in enumerate(images.shape[-2:])
            )
            inputs["pixel_mask"] = (rows[:, :, None] & columns[:, None, :]).long()
        return inputs


@contextmanager
def _local_box_counts() -> Iterator[None]:
    """Some of transformers' losses all-reduce their box count, on a group without our timeouts."""
    module = sys.modules.get("transformers.loss.loss_for_object_detection")
    names = vars(module) if module else {}
    originals = {switch: names[switch] for switch in _COLLECTIVE_SWITCHES if switch in names}
    names.update(dict.fromkeys(originals, lambda: False))
    try:
        yield
    finally:
        names.update(originals)


def class_layers(network: nn.Module) -> list[str]:
    """The names of the layers whose size follows the number of classes."""
    marks = ("class_embed", "class_labels_classifier", "score_head")
    return [
        name
        for name, layer in network.named_modules(remove_duplicate=False)
        if isinstance(layer, nn.Linear | nn.Embedding) and any(mark in name for mark in marks)
    ]
