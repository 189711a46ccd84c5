"""A YOLO detector for a list of classes, with its backbone's pretrained weights if it has any."""

from collections.abc import Callable, Sequence
from dataclasses import asdict

from robusttrain.errors import ConfigError
from robusttrain.vision.detection.models import timm_weights
from robusttrain.vision.detection.models.base import DetectionModel, ModelSpec
from robusttrain.vision.detection.sizing import Sizing
from robusttrain.vision.detection.yolo.model import OWN_BACKBONE, YoloDetector
from robusttrain.vision.detection.yolo.network import SIZES


def build_yolo_detector(
    size: str,
    classes: Sequence[str],
    sizing: Sizing,
    *,
    backbone: str = OWN_BACKBONE,
    pretrained: bool | str = True,
    max_detections: int = 100,
    load: bool = True,
    notify: Callable[..., None] = lambda message, kind: None,
) -> DetectionModel:
    """`size` is "nano", "tiny", "small", "medium" or "large". `backbone` is "csp" or timm's.

    `pretrained` is True for a timm backbone's own weights, or a file of them. `load=False`
    downloads nothing, for a model whose weights are about to be replaced.
    """
    if size not in SIZES:
        raise ConfigError(f"options.size: {size!r} is not one of {', '.join(SIZES)}.")
    if sizing.multiple % 32:
        raise ConfigError("A YOLO detector needs images that are padded to a multiple of 32.")
    architecture = {"backbone": backbone, "size": asdict(SIZES[size])}
    outputs = list(range(len(classes)))
    spec = ModelSpec("yolo", list(classes), sizing, len(classes), outputs, architecture)
    spec.max_detections = max_detections
    if backbone == OWN_BACKBONE:
        if isinstance(pretrained, str):
            raise ConfigError(
                f"options.pretrained is {pretrained!r}, but it gives the weights of a timm "
                "backbone, and options.backbone is csp. Name that backbone, or start from an "
                "earlier run's weights with train.init_from."
            )
        if load and pretrained:
            notify(
                "The csp backbone has no pretrained weights. With few images, a pretrained one "
                "learns more: try options.backbone=resnet18.",
                kind="data",
            )
        return YoloDetector(spec)
    tensors = None
    if load and isinstance(pretrained, str):
        tensors = timm_weights.read_file(pretrained, "true, false")
    timm_weights.use_published_statistics(spec, backbone)
    detector = YoloDetector(spec)
    if load and pretrained:
        timm_weights.load_backbone(detector, backbone, tensors, str(pretrained), notify)
    return detector
