"""The published losses of RT-DETR, DETR, Deformable DETR and LW-DETR, with one host sync a step.

transformers' versions wait for the device several times for each image and decoder layer. These
take the same arguments, as a model's `loss_function`, and give the same terms. Predictions are
stacked as [images, layers, queries, ...], so that each term is computed once for all layers.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import sigmoid_focal_loss

from robusttrain.vision.detection.models.base import upload, widened
from robusttrain.vision.detection.models.detr_matching import Objects, Pairs, match, overlaps

Labels = Sequence[Mapping[str, Tensor]]
Terms = dict[str, Tensor]
Result = tuple[Tensor, Terms, None]  # the total, the terms, and no auxiliary outputs

_OVER_ALL_BUT_LAYERS = (0, 2, 3)


def rtdetr_loss(
    logits: Tensor,
    labels: Labels,
    device: torch.device,
    pred_boxes: Tensor,
    config: Any,
    outputs_class: Tensor,
    outputs_coord: Tensor,
    *,
    enc_topk_logits: Tensor,
    enc_topk_bboxes: Tensor,
    denoising_meta_values: Mapping[str, Any] | None,
    **unused: Any,
) -> Result:
    """Weighted varifocal, L1 and GIoU terms for each decoder layer and the encoder's proposals."""
    objects, denoising = Objects(labels), denoising_meta_values
    all_logits, all_boxes = widened(outputs_class), widened(outputs_coord)
    layers = all_logits.shape[1]
    noised = denoising["dn_num_split"][0] if denoising else 0  # these queries come first

    def matched(decoded: Tensor, proposed: Tensor) -> Tensor:
        last = decoded[:, -1:, noised:]
        if not config.auxiliary_loss:
            return last
        return torch.cat([last, decoded[:, :-1, noised:], widened(proposed)[:, None]], dim=1)

    logits, boxes = matched(all_logits, enc_topk_logits), matched(all_boxes, enc_topk_bboxes)
    if config.use_focal_loss:
        cost = _focal_cost(logits, objects, config.matcher_alpha, config.matcher_gamma)
    else:
        cost = _softmax_cost(logits, objects)
    weights = config.matcher_bbox_cost, config.matcher_giou_cost
    pairs = match(config.matcher_class_cost * cost, boxes, objects, *weights)
    suffixes = ["", *(f"_aux_{layer}" for layer in range(logits.shape[1] - 1))]
    groups = [(_rtdetr_terms(logits, boxes, objects, pairs, config, len(objects)), suffixes)]
    if denoising and config.auxiliary_loss:
        logits, boxes = all_logits[:, :, :noised], all_boxes[:, :, :noised]
        pairs = _denoising_pairs(objects, denoising)
        terms = _rtdetr_terms(logits, boxes, objects, pairs, config, len(pairs.objects))
        groups.append((terms, [f"_dn_{layer}" for layer in range(layers)]))
    total = torch.cat([values for terms, _ in groups for values in terms.values()]).sum()
    return total, {k: v for group in groups for k, v in _by_layer(*group).items()}, None


def detr_loss(
    compute: Callable[[Tensor, Tensor, Objects, Any], Result],
    logits: Tensor,
    labels: Labels,
    device: torch.device,
    pred_boxes: Tensor,
    config: Any,
    outputs_class: Tensor | None,
    outputs_coord: Tensor | None,
) -> Result:
    """Stack the layers, and `compute` the terms of one of the two models below."""
    logits = _last_layer_first(logits, outputs_class, config)
    boxes = _last_layer_first(pred_boxes, outputs_coord, config)
    return compute(logits, boxes, Objects(labels), config)


def group_detr_loss(
    logits: Tensor,
    labels: Labels,
    device: torch.device,
    pred_boxes: Tensor,
    config: Any,
    outputs_class: Tensor | None,
    outputs_coord: Tensor | None,
    proposed_logits: Tensor,
    proposed_boxes: Tensor,
) -> Result:
    """LW-DETR and RF-DETR: IoU-aware, L1 and GIoU terms, with each group of queries matched alone.

    A group is stacked as if it were one more layer. The encoder's proposals come last.
    """

    def stacked(last: Tensor, every_layer: Tensor | None, proposed: Tensor) -> Tensor:
        layers = [_last_layer_first(last, every_layer, config), widened(proposed)[:, None]]
        return torch.cat(layers, dim=1).unflatten(2, (-1, config.num_queries)).flatten(1, 2)

    objects, groups = Objects(labels), logits.shape[1] // config.num_queries
    logits = stacked(logits, outputs_class, proposed_logits)
    boxes = stacked(pred_boxes, outputs_coord, proposed_boxes)
    cost = config.class_cost * _focal_cost(logits, objects, alpha=0.25, gamma=2.0)
    pairs = match(cost, boxes, objects, config.bbox_cost, config.giou_cost)
    places = _places(logits, objects, pairs)
    l1, giou, iou = _box_sums(boxes[places], objects.boxes[pairs.objects])
    positives = (*places, objects.classes[pairs.objects])
    entropy = _iou_aware_entropy(logits, positives, iou, config.focal_alpha)
    count = max(1, groups * len(objects))
    entropy, l1, giou = (sums.view(-1, groups).sum(1) / count for sums in (entropy, l1, giou))
    total = getattr(config, "class_loss_coefficient", 1) * entropy  # not in transformers 5.0
    total = total + config.bbox_loss_coefficient * l1 + config.giou_loss_coefficient * giou
    suffixes = ["", *(f"_{layer}" for layer in range(len(total) - 2)), "_enc"]
    terms = {"loss_ce": entropy, "loss_bbox": l1, "loss_giou": giou}
    return total.sum(), _by_layer(terms, suffixes), None


def _softmax_terms(logits: Tensor, boxes: Tensor, objects: Objects, config: Any) -> Result:
    """DETR: a cross-entropy whose last class is "no object", with L1 and GIoU terms."""
    cost = config.class_cost * _softmax_cost(logits, objects)
    pairs = match(cost, boxes, objects, config.bbox_cost, config.giou_cost)
    places, no_object = _places(logits, objects, pairs), logits.shape[-1] - 1
    wanted = objects.classes.new_full(logits.shape[:3], no_object)
    wanted[places] = objects.classes[pairs.objects]
    weights = torch.ones_like(logits[..., 0]).masked_fill(
        wanted == no_object, config.eos_coefficient
    )
    log_p = logits.log_softmax(-1).gather(3, wanted[..., None])[..., 0]
    entropy = -(weights * log_p).sum((0, 2)) / weights.sum((0, 2))
    return _with_box_terms(entropy, boxes[places], objects, pairs, config)


def _focal_terms(logits: Tensor, boxes: Tensor, objects: Objects, config: Any) -> Result:
    """Deformable DETR: focal, L1 and GIoU terms."""
    cost = config.class_cost * _focal_cost(logits, objects, alpha=0.25, gamma=2.0)
    pairs = match(cost, boxes, objects, config.bbox_cost, config.giou_cost)
    places, wanted = _places(logits, objects, pairs), torch.zeros_like(logits)
    wanted[(*places, objects.classes[pairs.objects])] = logits.new_ones(())
    focal = sigmoid_focal_loss(logits, wanted, config.focal_alpha).sum(_OVER_ALL_BUT_LAYERS)
    return _with_box_terms(focal / max(1, len(objects)), boxes[places], objects, pairs, config)


# By model type. The rest of the family keeps transformers' loss.
LOSSES: dict[str, Callable[..., Result]] = {
    "rt_detr": rtdetr_loss,
    "rt_detr_v2": rtdetr_loss,
    "detr": partial(detr_loss, _softmax_terms),
    "conditional_detr": partial(detr_loss, _focal_terms),
    "deformable_detr": partial(detr_loss, _focal_terms),
    "lw_detr": group_detr_loss,
    "rf_detr": group_detr_loss,
}


def _softmax_cost(logits: Tensor, objects: Objects) -> Tensor:
    return -logits.detach().softmax(-1)[objects.images, :, :, objects.classes]


def _focal_cost(logits: Tensor, objects: Objects, alpha: float, gamma: float) -> Tensor:
    """How much the focal loss grows if a query is given an object, and not the background."""
    yes = logits.detach()[objects.images, :, :, objects.classes].sigmoid()
    no = 1 - yes
    return (1 - alpha) * yes**gamma * (no + 1e-8).log() - alpha * no**gamma * (yes + 1e-8).log()


def _places(logits: Tensor, objects: Objects, pairs: Pairs) -> tuple[Tensor, Tensor, Tensor]:
    """The image, layer and query of each pair's prediction."""
    layers = torch.arange(logits.shape[1], device=logits.device)
    return objects.images[pairs.objects], layers, pairs.queries


def _box_sums(predicted: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each layer's L1 and GIoU losses, and each pair's IoU."""
    iou, giou = overlaps(predicted, wanted)
    return (predicted - wanted).abs().sum((0, 2)), (1 - giou).sum(0), iou.detach()


def _denoising_pairs(objects: Objects, denoising: Mapping[str, Any]) -> Pairs:
    """No matching is needed: each group of noised queries repeats the objects in order."""
    repeated = np.concatenate([np.tile(r, denoising["dn_num_group"]) for r in objects.by_image])
    queries = torch.cat(list(denoising["dn_positive_idx"]))
    return Pairs(upload(repeated, queries.device)[:, None], queries[:, None])


def _rtdetr_terms(
    logits: Tensor, boxes: Tensor, objects: Objects, pairs: Pairs, config: Any, count: int
) -> Terms:
    places = _places(logits, objects, pairs)
    l1, giou, iou = _box_sums(boxes[places], objects.boxes[pairs.objects])
    # Varifocal loss: a paired query's score should be its IoU, which is also its weight.
    positives = (*places, objects.classes[pairs.objects])
    wanted = torch.zeros_like(logits)
    weights = config.focal_loss_alpha * logits.detach().sigmoid() ** config.focal_loss_gamma
    wanted[positives] = weights[positives] = iou
    entropy = functional.binary_cross_entropy_with_logits(logits, wanted, weights, reduction="none")
    count = max(1, count)
    return {
        "loss_vfl": entropy.sum(_OVER_ALL_BUT_LAYERS) * (config.weight_loss_vfl / count),
        "loss_bbox": l1 * (config.weight_loss_bbox / count),
        "loss_giou": giou * (config.weight_loss_giou / count),
    }


def _iou_aware_entropy(
    logits: Tensor, positives: tuple[Tensor, ...], iou: Tensor, alpha: float
) -> Tensor:
    """A paired query's score should be a geometric mean of its present score and its IoU."""
    scores = logits.sigmoid()
    quality = (scores.detach()[positives] ** alpha * iou ** (1 - alpha)).clamp(min=0.01)
    yes = torch.zeros_like(logits).index_put(positives, quality)
    no = scores.square().index_put(positives, 1 - quality)
    # Not the logarithm of a score, which rounds to 1 from a logit of about 6 in bf16.
    entropy = -yes * functional.logsigmoid(logits) - no * functional.logsigmoid(-logits)
    return entropy.sum(_OVER_ALL_BUT_LAYERS)


def _last_layer_first(last: Tensor, every_layer: Tensor | None, config: Any) -> Tensor:
    earlier = every_layer[:-1] if config.auxiliary_loss and every_layer is not None else ()
    return widened(torch.stack([last, *earlier], dim=1))


def _with_box_terms(
    class_loss: Tensor, predicted: Tensor, objects: Objects, pairs: Pairs, config: Any
) -> Result:
    """The terms stay unweighted, and only the total has the weights."""
    l1, giou, _ = _box_sums(predicted, objects.boxes[pairs.objects])
    l1, giou = l1 / max(1, len(objects)), giou / max(1, len(objects))
    total = class_loss + config.bbox_loss_coefficient * l1 + config.giou_loss_coefficient * giou
    suffixes = ["", *(f"_{layer}" for layer in range(len(total) - 1))]
    terms = {"loss_ce": class_loss, "loss_bbox": l1, "loss_giou": giou}
    return total.sum(), _by_layer(terms, suffixes), None


def _by_layer(terms: Terms, suffixes: Sequence[str]) -> Terms:
    layers = zip(suffixes, *(values.unbind() for values in terms.values()), strict=True)
    return {
        name + suffix: value
        for suffix, *values in layers
        for name, value in zip(terms, values, strict=True)
    }
