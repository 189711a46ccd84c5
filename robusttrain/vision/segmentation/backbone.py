"""Build a dilated timm backbone, with weights from the hub or from a file."""

import difflib
import re
from pathlib import Path
from typing import Any

import timm

from robusttrain.errors import ConfigError, DataError
from robusttrain.vision.pretrained import Tensors, download_backbone, read_state_dict

_FAMILIES = {
    "resnet": "resnet50",
    "mobilenet": "mobilenetv2_100",
    "mobilenetv2": "mobilenetv2_100",
    "mobilenet_v2": "mobilenetv2_100",
    "xception": "xception41",  # timm's own "xception" is the original, which cannot dilate
    "res2net": "res2net50_26w_4s",
    "res2net50": "res2net50_26w_4s",
}
_KNOWN_TO_WORK = "resnet18, resnet50, mobilenetv2_100, xception41 or res2net50_26w_4s"


def build_backbone(name: str, output_stride: int, pretrained: bool | str) -> Any:
    """A module that gives a list of feature maps, which its `feature_info` describes."""
    name = _FAMILIES.get(name.lower(), name)
    if ":" in name or not timm.is_model(name):
        close = difflib.get_close_matches(name, timm.list_models(), 1)
        hint = f"Did you mean {close[0]}?" if close else f"Try {_KNOWN_TO_WORK}."
        raise ConfigError(f"options.backbone: timm has no model named {name!r}. {hint}")
    backbone = _untrained(name, output_stride)
    if pretrained is False:
        return backbone
    if pretrained is True:
        weights = download_backbone(name, output_stride=output_stride)
    else:
        weights = _from_file(pretrained)
    _load(backbone, weights, f"{pretrained}: does not hold the weights of {name}")
    return backbone


def _untrained(name: str, output_stride: int) -> Any:
    problem = f"options.backbone: {name} cannot be dilated to output stride {output_stride}"
    try:
        backbone: Any = timm.create_model(name, features_only=True, output_stride=output_stride)
    except (AssertionError, TypeError, ValueError, RuntimeError) as error:
        if "pretrained tag" in str(error):
            raise ConfigError(f"options.backbone: {error} Leave out the tag.") from None
        raise ConfigError(f"{problem}. Try {_KNOWN_TO_WORK}.") from None
    strides = backbone.feature_info.reduction()
    if strides[-1] != output_stride or 4 not in strides:
        raise ConfigError(f"{problem} (its strides are {strides}). Try {_KNOWN_TO_WORK}.")
    return backbone


def _from_file(text: str) -> Tensors:
    path = Path(text).expanduser()
    if path.is_dir():
        path /= "model.safetensors"
    if not path.is_file():
        raise DataError(
            f"options.pretrained: {path} does not exist. Give a weights file, true for the "
            "hub's weights, or false to train from scratch."
        )
    return read_state_dict(path, "state_dict_ema", "state_dict", "model")


def _load(backbone: Any, weights: Tensors, problem: str) -> None:
    """Every tensor must be there: timm itself would silently leave some backbones untrained."""

    def plain(key: str) -> str:  # timm flattens `stem.0` to `stem_0` in a feature extractor
        return re.sub(r"^((module|backbone|encoder)\.)+", "", str(key)).replace(".", "_")

    offered = {plain(key): value for key, value in weights.items()}
    own = backbone.state_dict()
    needed = [key for key in own if not key.endswith("num_batches_tracked")]
    for key in needed:
        if getattr(offered.get(plain(key)), "shape", None) != own[key].shape:
            raise DataError(
                f"{problem}: {key} is missing or has another shape. Set options.backbone to the "
                "file's architecture, as timm names it, or set options.pretrained=false."
            )
    backbone.load_state_dict({key: offered.get(plain(key), value) for key, value in own.items()})
