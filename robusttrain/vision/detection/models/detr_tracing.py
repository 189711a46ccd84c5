"""Stand in for the operations of the DETR family that the ONNX tracer cannot export."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class ExportableResizing(TorchFunctionMode):
    """An antialiased bicubic resize becomes two matrix products, for the traced size only.

    RF-DETR resizes its position embeddings in this way, and its input always has one size.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_smooth = kwargs.get("antialias") and kwargs.get("mode") == "bicubic"
        if func is not functional.interpolate or not is_smooth:
            return func(*args, **kwargs)
        (maps,) = args
        sides = zip(maps.shape[2:], kwargs["size"], strict=True)
        rows, columns = (_weights(int(old), int(new)).to(maps) for old, new in sides)
        return rows @ maps @ columns.T


def _weights(old: int, new: int) -> Tensor:
    """[new, old]. Pillow's filter is the same as torch's, and the tracer does not see it."""
    identity = Image.fromarray(np.eye(old, dtype=np.float32))
    return torch.tensor(np.asarray(identity.resize((old, new), Image.Resampling.BICUBIC)))
