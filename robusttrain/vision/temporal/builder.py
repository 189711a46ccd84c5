"""A `MemoryDetector` for a list of classes, from whichever weights were asked for."""

from collections.abc import Callable, Sequence

from robusttrain.errors import ConfigError
from robusttrain.vision.detection.models.base import ModelSpec
from robusttrain.vision.detection.sizing import Sizing
from robusttrain.vision.temporal.model import MemoryDetector


def build_memory_detector(
    classes: Sequence[str],
    sizing: Sizing,
    *,
    backbone: str | None = None,
    pretrained: bool | str = True,
    width: int = 32,
    memory: bool = True,
    instances: int = 8,
    max_detections: int = 16,
    load: bool = True,
    notify: Callable[..., None] = lambda message, kind: None,
) -> MemoryDetector:
    """`backbone` is a timm model, or None for a small one, which has no pretrained weights.

    `pretrained` is True for timm's weights, or a file of them. `load=False` downloads nothing.
    """
    if width % 16:
        raise ConfigError(f"options.width: {width} is not a multiple of 16. Try 32 or 128.")
    settings = {"backbone": backbone, "width": width, "memory": memory, "instances": instances}
    spec = ModelSpec("memory", list(classes), sizing, len(classes), list(range(len(classes))))
    spec.architecture, spec.max_detections = settings, max_detections
    if backbone is None:
        if isinstance(pretrained, str):
            raise ConfigError(
                f"options.pretrained: {pretrained} can only be the weights of a timm model. Name "
                "that in options.backbone. To start from an earlier run, use train.init_from."
            )
        return MemoryDetector(spec)
    from robusttrain.vision.detection.models import timm_weights  # timm is slow to import

    timm_weights.use_published_statistics(spec, backbone)
    model = MemoryDetector(spec)
    if load and pretrained:
        tensors = None if pretrained is True else timm_weights.read_file(pretrained, "true, false")
        timm_weights.load_backbone(model, backbone, tensors, str(pretrained), notify)
    return model
