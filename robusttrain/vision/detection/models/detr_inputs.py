"""The input that a DETR-family model was trained on: its size, and its normalisation.

`config` is the model's own, and `processing` holds the settings of its image processor, if any.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from robusttrain.errors import ConfigError
from robusttrain.vision.detection.models.base import IMAGENET_MEAN, IMAGENET_STD
from robusttrain.vision.detection.models.detr import GROUPED_TYPES, REAL_TIME_TYPES
from robusttrain.vision.detection.sizing import Sizing

_SQUARE_TYPES = (*REAL_TIME_TYPES, *GROUPED_TYPES)
_DEFAULT_SIZE = 640
_COARSEST_STRIDE = 32


def sizing_for(config: Any, processing: Mapping[str, Any], image_size: int | None) -> Sizing:
    own = processing.get("size")
    own = own if isinstance(own, dict) else {"shortest_edge": own}
    if config.model_type in _SQUARE_TYPES:
        multiple = _window_step(config) or _COARSEST_STRIDE
        side = image_size or own.get("height") or _side_in_config(config, multiple)
        sizing = Sizing(side, stretch=True, multiple=multiple)
        _refuse_too_few_cells(config, sizing)
        return sizing
    if image_size is None and own.get("shortest_edge"):
        longest = own.get("longest_edge") or processing.get("max_size") or 1333
        return Sizing(longest, own["shortest_edge"], multiple=1)
    return Sizing(image_size or _DEFAULT_SIZE, multiple=1)


def require_whole_windows(config: Any, sizing: Sizing) -> None:
    """For a `Sizing` that the user made. Otherwise a reshape would fail inside the backbone."""
    step = _window_step(config)
    if step and (not sizing.stretch or sizing.resized(1, 1)[0] % step):
        raise ConfigError(
            f"{config.model_type} splits a square image into windows, so its side must be a "
            f"multiple of {step} px, which {sizing} does not ensure. Use checkpoint.sizing(size)."
        )


def rounding_notice(sizing: Sizing) -> str | None:
    side = sizing.resized(1, 1)[0]
    if not sizing.stretch or side == sizing.longer_side:
        return None
    return (
        f"The image size is rounded up from {sizing.longer_side} to {side} px, since the model "
        f"needs a multiple of {sizing.multiple}."
    )


def normalisation(
    config: Any, processing: Mapping[str, Any]
) -> tuple[Sequence[float], Sequence[float]]:
    # The real-time models take plain fractions, except those of DEIMv2 that are built on a ViT.
    by_default = config.model_type not in REAL_TIME_TYPES or (
        config.model_type == "deimv2" and config.backbone_config.model_type == "dinov3_vit"
    )
    if not processing.get("do_normalize", by_default):
        return (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)
    mean, std = processing.get("image_mean"), processing.get("image_std")
    return mean or IMAGENET_MEAN, std or IMAGENET_STD


def _window_step(config: Any) -> int | None:
    """The side, in pixels, at which each attention window of the backbone holds one patch."""
    if config.model_type not in GROUPED_TYPES:
        return None
    backbone = config.backbone_config
    # LW-DETR's `num_windows` counts all windows, and RF-DETR's those along one side.
    return backbone.patch_size * getattr(backbone, "num_windows_side", backbone.num_windows)


def _side_in_config(config: Any, multiple: int) -> int:
    """For a folder without an image processor. LW-DETR's `image_size` is not its training size."""
    own = None
    if config.model_type == "rf_detr":
        own = config.backbone_config.image_size
    elif config.model_type == "deimv2":
        own = config.eval_size
    side = (own[0] if isinstance(own, Sequence) else own) or _DEFAULT_SIZE
    return math.ceil(side / multiple) * multiple


def _strides(config: Any) -> list[float]:
    """Of the feature maps from whose cells the queries are chosen."""
    if config.model_type in GROUPED_TYPES:
        scales = getattr(config, "projector_scale_factors", None) or [1]
        return [config.backbone_config.patch_size / scale for scale in scales]
    strides = list(config.feat_strides)
    further = range(1, config.num_feature_levels - len(strides) + 1)
    return strides + [strides[-1] * 2**level for level in further]


def _refuse_too_few_cells(config: Any, sizing: Sizing) -> None:
    side, strides = sizing.resized(1, 1)[0], _strides(config)
    least = sizing.multiple
    while sum(math.ceil(least / stride) ** 2 for stride in strides) < config.num_queries:
        least += sizing.multiple
    if side < least:
        raise ConfigError(
            f"options.image_size: {sizing.longer_side} px has fewer feature cells than the "
            f"model's {config.num_queries} queries. Set it to at least {least}."
        )
