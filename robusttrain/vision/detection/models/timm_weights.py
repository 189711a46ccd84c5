"""Give a detector on a timm backbone that backbone's pretrained weights and input statistics."""

from collections.abc import Callable
from pathlib import Path

import timm
from torch import nn

from robusttrain.errors import ConfigError, DataError
from robusttrain.vision.detection.models import fine_tuning
from robusttrain.vision.detection.models.base import ModelSpec
from robusttrain.vision.pretrained import Tensors, download_backbone, read_state_dict


def read_file(pretrained: str, other_choices: str) -> Tensors:
    if not (path := Path(pretrained).expanduser()).is_file():
        fix = f"Give {other_choices} or a weights file."
        raise ConfigError(f"options.pretrained: {path} is not a file. {fix}")
    return read_state_dict(path, "state_dict", "model")


def use_published_statistics(spec: ModelSpec, backbone: str) -> None:
    try:
        published = timm.is_model(backbone) and timm.models.get_pretrained_cfg(backbone)
    except RuntimeError as error:  # an unknown tag after the dot
        raise ConfigError(f"options.backbone: {error} Leave out the part after the dot.") from None
    if published:
        spec.mean, spec.std = published.mean, published.std


def load_backbone(
    detector: nn.Module,
    backbone: str,
    tensors: Tensors | None,
    file: str,
    notify: Callable[..., None],
) -> None:
    """`tensors` were read from `file`. Without them, timm's own weights are downloaded."""
    source = f"timm's {backbone}" if tensors is None else file
    body = detector.get_submodule("backbone.body")
    tensors = download_backbone(backbone) if tensors is None else tensors
    missed = fine_tuning.load_fitting(body, tensors)
    if len(missed) > len(body.state_dict()) / 20:
        raise DataError(
            f"options.pretrained: {source} does not hold the weights of {backbone}: it lacks "
            f"{len(missed)} tensors, such as {min(missed)}. Set options.backbone to its model."
        )
    new = {name for name in detector.state_dict() if not name.startswith("backbone.body.")}
    new |= {f"backbone.body.{name}" for name in missed}
    notify(fine_tuning.loading_summary(source, detector, new, head_kept=False), kind="data")
