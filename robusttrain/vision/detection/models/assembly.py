"""Build an untrained torchvision detector from its `ModelSpec`."""

from functools import partial
from typing import Any

from timm.layers import freeze_batch_norm_2d
from torch import nn
from torchvision.models import get_model
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.fcos import FCOSHead
from torchvision.models.detection.retinanet import RetinaNetHead
from torchvision.ops import MultiScaleRoIAlign
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool, LastLevelP6P7
from torchvision.ops.poolers import LevelMapper

from robusttrain.vision.detection.models import torchvision_models
from robusttrain.vision.detection.models.anchors import STRIDES, Anchors
from robusttrain.vision.detection.models.base import DetectionModel, ModelSpec
from robusttrain.vision.detection.models.pyramid import TimmPyramid

COCO_ARCHITECTURES = {
    "fcos": "fcos_resnet50_fpn",
    "retinanet": "retinanet_resnet50_fpn_v2",
    "faster_rcnn": "fasterrcnn_resnet50_fpn_v2",
}
_SHAPES = (0.5, 1.0, 2.0)
_LEAST_SCORE = 0.02

Parts = dict[str, Any]


def assemble(spec: ModelSpec) -> DetectionModel:
    """On a timm backbone, or as torchvision's COCO model when the spec names none."""
    kind, own_parts = {
        "fcos": (torchvision_models.FcosDetector, _fcos_parts),
        "retinanet": (torchvision_models.RetinaNetDetector, _retinanet_parts),
        "faster_rcnn": (torchvision_models.FasterRcnnDetector, _faster_rcnn_parts),
    }[spec.model]
    parts = own_parts(spec.head_size, **spec.architecture) if spec.architecture else _coco(spec)
    # A checkpoint's head also finds classes that the data lacks, which are dropped afterwards.
    spare_outputs = spec.head_size > len(spec.classes) + 1
    limit = "box_detections_per_img" if spec.model == "faster_rcnn" else "detections_per_img"
    model = kind(**parts, **{limit: spec.max_detections * (3 if spare_outputs else 1)})
    model.adopt(spec)
    return model


def _fcos_parts(outputs: int, backbone: str, width: int, head_depth: int) -> Parts:
    head = FCOSHead(width, 1, outputs, num_convs=head_depth)
    # Distances pass through a ReLU. With a bias of zero, half of them would get no gradient.
    nn.init.constant_(head.regression_head.bbox_reg.bias, 2.0)
    return {
        "backbone": TimmPyramid(backbone, width, LastLevelP6P7(width, width)),
        "num_classes": outputs,
        "head": head,
        "anchor_generator": Anchors([(s,) for s in STRIDES], [(1.0,)] * 5, true_strides=True),
        "score_thresh": 0.05,  # FCOS's score is a square root
    }


def _retinanet_parts(outputs: int, backbone: str, width: int, head_depth: int) -> Parts:
    sizes = [tuple(round(3 * s * 2 ** (third / 3)) for third in range(3)) for s in STRIDES]
    head = RetinaNetHead(width, 3 * len(_SHAPES), outputs, partial(nn.GroupNorm, 32))
    for tower in (head.classification_head, head.regression_head):
        tower.conv = tower.conv[:head_depth]
    return {
        "backbone": TimmPyramid(backbone, width, LastLevelP6P7(width, width)),
        "num_classes": outputs,
        "head": head,
        "anchor_generator": Anchors(sizes, [_SHAPES] * 5, true_strides=True),
        "score_thresh": _LEAST_SCORE,
    }


def _faster_rcnn_parts(outputs: int, backbone: str, width: int, head_depth: int) -> Parts:
    sizes = [(round(2.5 * stride), 4 * stride) for stride in STRIDES[:4]]
    return {
        "backbone": TimmPyramid(backbone, width, LastLevelMaxPool()),
        "rpn_anchor_generator": Anchors(sizes, [_SHAPES] * 4, true_strides=True),
        "rpn_pre_nms_top_n_train": 1000,
        "rpn_post_nms_top_n_train": 1000,
        "rpn_post_nms_top_n_test": 500,
        "box_roi_pool": _region_pool(finest=3),
        "box_head": TwoMLPHead(width * 7 * 7, 4 * width),
        "box_predictor": FastRCNNPredictor(4 * width, outputs),
        "box_batch_size_per_image": width,
        "box_score_thresh": _LEAST_SCORE,
    }


def _coco(spec: ModelSpec) -> Parts:
    name = COCO_ARCHITECTURES[spec.model]
    model = get_model(name, weights=None, weights_backbone=None, num_classes=spec.head_size)
    given = model.rpn.anchor_generator if spec.model == "faster_rcnn" else model.anchor_generator
    anchors = Anchors(given.sizes, given.aspect_ratios, true_strides=False)
    if spec.model == "faster_rcnn":
        return {
            "backbone": model.backbone,
            "rpn_anchor_generator": anchors,
            "rpn_head": model.rpn.head,
            "box_roi_pool": _region_pool(finest=2),
            "box_head": model.roi_heads.box_head,
            "box_predictor": model.roi_heads.box_predictor,
        }
    if spec.model == "fcos":
        freeze_batch_norm_2d(model.backbone)  # as it was trained
    return {
        "backbone": model.backbone,
        "num_classes": spec.head_size,
        "head": model.head,
        "anchor_generator": anchors,
    }


def _region_pool(finest: int) -> MultiScaleRoIAlign:
    """Pools from strides 2**finest to 32."""
    levels = range(finest, 6)
    pool = MultiScaleRoIAlign([str(place) for place in range(len(levels))], 7, 2)
    # Otherwise torchvision infers these from the first batch, wrongly if it has much padding.
    pool.scales = [2.0**-level for level in levels]
    pool.map_levels = LevelMapper(finest, 5)
    return pool
