"""Read pretrained weights, from timm's hub or from a file."""

from pathlib import Path
from typing import Any

import timm
import torch
from safetensors.torch import load_file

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
        is_safe = path.suffix == ".safetensors"
        found: Any = load_file(path) if is_safe else torch.load(path, "cpu", weights_only=True)
        for key in keys:
            found = found[key] if isinstance(found.get(key), dict) else found
        return {k.removeprefix("module."): v for k, v in found.items() if torch.is_tensor(v)}
    except Exception as error:  # a damaged pickle raises many kinds
        raise DataError(
            f"options.pretrained: {path} is not a state dict that loads without running code "
            f"({first_line(error)}). Download it again, save only the tensors, or set "
            "options.pretrained=false."
        ) from None
