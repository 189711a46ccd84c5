"""The five kernels of a synchronised BatchNorm. torch has them for CUDA only; here for the CPU."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor


def kernels_for(input: Tensor) -> Any:
    return torch if input.is_cuda else _ON_CPU


def _stats(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    # The running arguments only tell the kernel which dtype to answer in.
    dtype = torch.promote_types(input.dtype, torch.float32)
    first, second = input.new_zeros(2, input.shape[1], dtype=dtype)
    mean, variance = torch.batch_norm_update_stats(input, first, second, 0.0)
    return mean, (variance + eps).rsqrt()


def _gather_stats(
    input: Tensor,
    means: Tensor,
    inverse_stds: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    total = counts.sum()
    local_sizes = (counts / total)[:, None]
    mean = (local_sizes * means).sum(0)
    variance = (local_sizes * (inverse_stds**-2 - eps + (means - mean).square())).sum(0)
    running_mean.lerp_(mean, momentum)
    running_var.lerp_(variance * (total / (total - 1)), momentum)
    return mean, (variance + eps).rsqrt()


def _normalize(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    inverse_std: Tensor,
    eps: float,
) -> Tensor:
    return _affine(input, mean, inverse_std if weight is None else inverse_std * weight, bias)


def _backward_sums(
    gradient: Tensor,
    input: Tensor,
    mean: Tensor,
    inverse_std: Tensor,
    weight: Tensor | None,
    *wanted: bool,
) -> tuple[Tensor, ...]:
    """The sums of `gradient` and `gradient * (input - mean)`; the weight's and bias's gradients."""
    ones = torch.ones_like(mean)
    _, centred, plain = torch.ops.aten.native_batch_norm_backward(
        gradient, input, ones, None, None, mean, ones, True, 0.0, [False, True, True]
    )
    return plain, centred, centred * inverse_std, plain


def _input_gradient(
    gradient: Tensor,
    input: Tensor,
    mean: Tensor,
    inverse_std: Tensor,
    weight: Tensor | None,
    plain_sum: Tensor,
    centred_sum: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    gain = inverse_std if weight is None else inverse_std * weight
    slope = gain * inverse_std.square() * centred_sum / total
    return _affine(gradient, plain_sum / total, gain, None).sub_(_affine(input, mean, slope, None))


def _affine(input: Tensor, centre: Tensor, scale: Tensor, shift: Tensor | None) -> Tensor:
    """`(input - centre) * scale + shift` for each channel, in one pass and in `input`'s dtype."""
    ones = torch.ones_like(scale)
    return torch.batch_norm(input, scale, shift, centre, ones, False, 0.0, 0.0, False)


_ON_CPU = SimpleNamespace(
    batch_norm_stats=_stats,
    batch_norm_gather_stats_with_counts=_gather_stats,
    batch_norm_elemt=_normalize,
    batch_norm_backward_reduce=_backward_sums,
    batch_norm_backward_elemt=_input_gradient,
)
