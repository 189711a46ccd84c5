"""BatchNorm over the whole global batch, on any device, with no module replaced.

During a training step each BatchNorm layer runs its own `forward`, and only its call to
`F.batch_norm` is redirected. So a subclass keeps whatever it adds, and the state_dict is untouched.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from robusttrain.distributed.batch_norm_kernels import kernels_for
from robusttrain.distributed.communicator import Communicator
from robusttrain.distributed.sync_bn_calls import CallLog
from robusttrain.watch import heartbeat
from robusttrain.watch.stalls import SYNC_BN

# The count of a rank with no input. CUDA's merge divides by zero if the first count is 0, and
# dropping such rows, as torch does, costs a host sync. This is too small to change any bit.
_NOTHING = 1e-30


def batch_norm_layers(model: nn.Module, enabled: bool, exclude: list[str]) -> dict[str, Any]:
    """The layers to synchronise. An `nn.SyncBatchNorm` always is, whatever the config says."""
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.SyncBatchNorm)
        or (
            enabled
            and isinstance(module, _BatchNorm)
            and not any(f"{name}.".startswith(f"{prefix}.") for prefix in exclude)
        )
    }


class SyncBN:
    def __init__(self, layers: dict[str, Any], comm: Communicator, entry_place: str) -> None:
        self.layers = layers
        self.comm = comm
        self.calls = CallLog(list(layers), comm, entry_place)
        self.channels = max(layer.num_features for layer in layers.values())
        self.is_left_out = False
        self.forwards = [self._redirected(i, layer) for i, layer in enumerate(layers.values())]

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        own = [vars(layer).get("forward") for layer in self.layers.values()]
        for layer, forward in zip(self.layers.values(), self.forwards, strict=True):
            if layer.training or layer.running_mean is None:
                vars(layer)["forward"] = forward
        try:
            yield
        finally:
            for layer, before in zip(self.layers.values(), own, strict=True):
                vars(layer).pop("forward", None)
                if before:
                    vars(layer)["forward"] = before

    @contextlib.contextmanager
    def left_out(self) -> Iterator[None]:
        """This rank's input is normalised, but is not in the statistics and gets no gradient."""
        self.is_left_out = True
        try:
            yield
        finally:
            self.is_left_out = False

    def exchange(self, index: int, first: Tensor, second: Tensor, count: float) -> Tensor:
        """A row for each rank: its two vectors, then its count."""
        # Every message has one size. If ranks reach different layers, unequal sizes would abort the
        # process. With one size, the mismatch is found and reported before the backward pass.
        length = 2 * max(self.channels - len(first), 0) + 1
        own = torch.cat([first, second, _filled(length, count, first.dtype, first.device)])
        heartbeat.current().count_collective()
        name = f"{SYNC_BN} layer {self.calls.names[index][-60:]}"
        return self.comm.all_gather(own, self.comm.sync_bn_group, name)

    def _redirected(self, index: int, layer: Any) -> Callable[..., Any]:
        is_torchs = type(layer).forward is nn.SyncBatchNorm.forward
        original = functools.partial(_BatchNorm.forward, layer) if is_torchs else layer.forward
        redirect = _Redirect(self, index)

        @torch.compiler.disable
        def forward(*arguments: Any, **keywords: Any) -> Any:
            with redirect:
                return original(*arguments, **keywords)

        return forward


class _Redirect(TorchFunctionMode):
    def __init__(self, sync: SyncBN, index: int) -> None:
        super().__init__()
        self.sync = sync
        self.index = index

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return (self.batch_norm if func is functional.batch_norm else func)(*args, **kwargs or {})

    def batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        running = running_mean, running_var
        if not training or self.sync.comm.world_size == 1:
            return functional.batch_norm(input, *running, weight, bias, training, momentum, eps)
        call = self.sync.calls.note(self.index, torch.is_grad_enabled() and input.requires_grad)
        output, call.handle = _Normalize.apply(input, weight, bias, running, momentum, eps, self)
        return output


class _Normalize(torch.autograd.Function):
    """Returns the output, and an empty tensor that can be added to a loss to reach this node."""

    @staticmethod
    def forward(
        context: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running: tuple[Any, Any],
        momentum: float,
        eps: float,
        layer: _Redirect,
    ) -> tuple[Tensor, Tensor]:
        input, kernels, channels = _dense(input), kernels_for(input), input.shape[1]
        dtype = torch.promote_types(input.dtype, torch.float32)
        weight, bias = (v if v is None else v.to(dtype).contiguous() for v in (weight, bias))
        count = 0 if layer.sync.is_left_out else input.numel() // channels
        if count:
            mean, inverse_std = kernels.batch_norm_stats(input, eps)
        else:
            mean, inverse_std = (_filled(channels, v, dtype, input.device) for v in (0.0, 1.0))
        rows = layer.sync.exchange(layer.index, mean, inverse_std, count or _NOTHING)
        parts = rows[:, :channels], rows[:, channels : 2 * channels]
        counts = rows[:, 2 * channels]
        with _updating(running, mean, None if count > 1 else counts) as targets:
            mean, inverse_std = kernels.batch_norm_gather_stats_with_counts(
                input, *parts, *targets, momentum, eps, counts
            )
        context.set_materialize_grads(False)
        context.save_for_backward(input, weight, mean, inverse_std, counts)
        context.layer, context.count = layer, count
        if not input.numel():
            return torch.empty_like(input), mean.new_empty(0)
        output = kernels.batch_norm_elemt(input, weight, bias, mean, inverse_std, eps)
        return output, mean.new_empty(0)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
        input, weight, mean, inverse_std, counts = context.saved_tensors
        needed = context.needs_input_grad[:3]
        kernels, layer, channels = kernels_for(input), context.layer, len(mean)
        # None, if only other ranks have a loss on this branch.
        gradient = torch.zeros_like(input) if gradient is None else _dense(gradient)
        saved = gradient, input, mean, inverse_std, weight
        if context.count:
            plain, centred, *of_affine = kernels.batch_norm_backward_reduce(*saved, *needed)
        else:
            plain, centred, *of_affine = (torch.zeros_like(mean) for _ in range(4))
        of_input = gradient
        if needed[0]:
            rows = layer.sync.exchange(layer.index, plain, centred, 0.0)
            sums = rows[:, : 2 * channels].sum(0).split(channels)
            if context.count:
                of_input = kernels.batch_norm_backward_elemt(*saved, *sums, counts.int())
        found = zip((of_input, *of_affine), needed, strict=True)
        return *(value if is_needed else None for value, is_needed in found), *[None] * 4


@contextlib.contextmanager
def _updating(running: tuple[Any, Any], like: Tensor, counts: Tensor | None) -> Iterator[Any]:
    """The running statistics for the kernel to update, converted to `like`'s dtype. The kernel
    reads the counts in that dtype, and 16 bits are too few. With `counts`, the update is dropped if
    all ranks together had fewer than two values, since there is then no variance."""
    if running[0] is None:
        yield like.new_empty(2, len(like)).unbind()
    elif running[0].dtype == like.dtype and counts is None:
        yield running
    else:
        copies = [buffer.to(like.dtype, copy=True) for buffer in running]
        yield copies
        for buffer, copy in zip(running, copies, strict=True):
            buffer.copy_(copy if counts is None else copy.where(counts.sum() >= 2, buffer))


@functools.lru_cache(maxsize=256)
def _filled(length: int, value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.full((length,), value, dtype=dtype, device=device)


def _dense(tensor: Tensor) -> Tensor:
    """In one of the layouts that the kernels read."""
    layouts = torch.channels_last, torch.channels_last_3d
    is_channels_last = any(tensor.is_contiguous(memory_format=layout) for layout in layouts)
    if not is_channels_last:
        return tensor.contiguous()
    if len(tensor) != 1:
        return tensor
    # An axis of length 1 may have any stride. torch's CPU kernel guesses the layout from it, and
    # then sums the wrong elements.
    return tensor.as_strided(tensor.shape, (tensor.numel(), *tensor.stride()[1:]))
