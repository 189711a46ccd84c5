"""Keep the gradients of bf16 convolutions right on a CPU.

On a feature map with a side shorter than the kernel or the stride, oneDNN's bf16 kernels can read
stray memory: the weight's gradient is garbage that is often finite, or the process crashes. The
last levels of a network meet such maps on small images. Those gradients are taken in float32.
"""

import functools
from typing import Any

import torch
from torch import Tensor


@functools.cache  # the library must stay alive, and can be registered only once
def guard_narrow_maps() -> torch.library.Library:
    # In the dispatcher, so that it also covers functional calls and compiled models.
    library = torch.library.Library("aten", "IMPL")
    library.impl("convolution_backward", _backward, "CPU")
    return library


def _backward(
    gradient: Tensor, features: Tensor, weight: Tensor, bias_sizes: Any, stride: Any, *rest: Any
) -> Any:
    operands, settings = (gradient, features, weight), (bias_sizes, stride, *rest)
    sides = zip(features.shape[2:], weight.shape[2:], strict=True)
    is_narrow = any(side < max(kernel, *stride) for side, kernel in sides)
    if features.dtype != torch.bfloat16 or not is_narrow:
        return _torchs_backward(*operands, *settings)
    results = _torchs_backward(*(operand.float() for operand in operands), *settings)
    return tuple(None if result is None else result.bfloat16() for result in results)


def _torchs_backward(*arguments: Any) -> Any:
    # torch.library.get_kernel is the public way to reach it, but only from torch 2.9 on.
    key = torch.DispatchKey.CompositeExplicitAutograd
    return torch.ops.aten.convolution_backward.default._op_dk(key, *arguments)
