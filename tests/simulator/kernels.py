"""Picks the CPU code that does the work of a CUDA operation."""

import functools

import torch

from . import sync_bn
from .device import device_assert

_HALF = (torch.float16, torch.bfloat16)
_PRODUCTS = {"convolution", "convolution_backward", "mm", "addmm", "bmm", "baddbmm"}
_TAKE_INDICES = (
    *("nll_loss", "index", "_index_put", "_unsafe_index"),
    *("gather", "scatter", "embedding", "take"),
)


def kernel_for(name, operation):
    if name in sync_bn.KERNELS:
        return sync_bn.KERNELS[name]
    if name in _PRODUCTS:
        return functools.partial(_in_float32, operation)
    if name in ("_softmax", "_log_softmax"):
        return functools.partial(_softmax, operation)
    if name.endswith("softmax_backward_data"):
        return functools.partial(_softmax_backward, operation)
    if name.startswith(_TAKE_INDICES):
        return functools.partial(_asserting_on_indices, operation)
    if name == "_assert_async":
        return _assert_async
    return operation


def _in_float32(operation, *args, **kwargs):
    """A GPU adds 16-bit products in 32 bits. On most CPUs that is also much faster."""
    dtypes = {value.dtype for value in args if isinstance(value, torch.Tensor)}
    if len(dtypes) > 1 or (dtype := dtypes.pop()) not in _HALF or "out" in kwargs:
        return operation(*args, **kwargs)
    wide = [value.float() if isinstance(value, torch.Tensor) else value for value in args]
    result = operation(*wide, **kwargs)
    if isinstance(result, torch.Tensor):
        return result.to(dtype)
    return tuple(None if part is None else part.to(dtype) for part in result)


def _softmax(operation, values, dim, half_to_float, **kwargs):
    """Only CUDA can widen within the kernel."""
    return operation(values.float() if half_to_float else values, dim, False, **kwargs)


def _softmax_backward(operation, gradient, output, dim, input_dtype, **kwargs):
    return operation(gradient, output, dim, gradient.dtype, **kwargs).to(input_dtype)


def _asserting_on_indices(operation, *args, **kwargs):
    """A kernel cannot raise an error. It trips an assertion, and its result is garbage."""
    try:
        return operation(*args, **kwargs)
    except (IndexError, RuntimeError) as error:
        if "out of bounds" not in str(error) and "out of range" not in str(error):
            raise
    # If valid indices fail too, the mistake is in a shape, which CUDA checks on the host.
    result = operation(args[0], *map(_zero_indices, args[1:]), **kwargs)
    is_class = "nll_loss" in operation.name()
    device_assert("t >= 0 && t < n_classes" if is_class else "index out of bounds")
    return result


def _zero_indices(value):
    if isinstance(value, list):
        return [_zero_indices(item) for item in value]
    is_index = isinstance(value, torch.Tensor) and value.dtype in (torch.int32, torch.int64)
    return torch.zeros_like(value) if is_index else value


def _assert_async(value, message="input[0] != 0"):
    if not value:
        device_assert(message)
