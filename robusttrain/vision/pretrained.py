"""Read pretrained weights, from timm's hub or from a file."""

from pathlib import Path
from typing import Any

import timm
import torch

from robusttrain.checkpoint.weights import read_weights
from robusttrain.errors import DataError
from robusttrain.wording import first_line

Tensors = dict[str, torch.Tensor]


def download_backbone(name: str, **settings: Any) -> Tensors:
    try:
        # On a forked generator, so that the head's initial weights do not depend on the source.
        with torch.random.fork_rng(devices=[]):
            model = timm.create_model(name, pretrained=True, features_only=True, **settings)
    except Exception as error:  # the hub's client raises many kinds
        raise DataError(
            f"The pretrained weights of {name} could not be loaded ({first_line(error)}). Set "
            "HF_ENDPOINT to a mirror; or download model.safetensors from huggingface.co/timm on "
            "another machine and set options.pretrained=FILE; or train from scratch with "
            "options.pretrained=false."
        ) from None
    return model.state_dict()


def read_state_dict(path: Path, *keys: str) -> Tensors:
    """The file's tensors. A training checkpoint may hold them under one of `keys`."""
    try:
        weights = read_weights(path)
    except DataError as error:
        raise DataError(f"options.pretrained: {error} Or set options.pretrained=false.") from None
    prefix = ""
    for key in keys:
        if any(entry.startswith(f"{prefix}{key}.") for entry in weights.entries or ()):
            prefix += f"{key}."
    inside = (name for name in weights.tensors if name.startswith(prefix))
    return {name[len(prefix) :].removeprefix("module."): weights.tensors[name] for name in inside}
