"""BatchNorm over the whole global batch, on any device, with no module replaced.

During a training step each BatchNorm layer runs its own `forward`, and only its call to
`F.batch_norm` is redirected. So a subclass keeps whatever it adds, and the state_dict is untouched.
"""

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from robusttrain.distributed.team import Team
from robusttrain.errors import TrainingFailed
from robusttrain.watch import heartbeat, stacks
from robusttrain.watch.verdict import SYNC_BN
from robusttrain.watch.wording import SYNC_BN_FIX

_HEADER = 2  # which layer and direction, and how many values per channel
# One collective, under its new name and its old one.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


def batch_norm_layers(model: nn.Module, enabled: bool, exclude: list[str]) -> dict[str, Any]:
    """The layers to synchronise. An `nn.SyncBatchNorm` asks for it, whatever the config says."""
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
    def __init__(self, layers: dict[str, Any], team: Team, entry_place: str) -> None:
        self.layers = layers
        self.names = list(layers)
        self.team = team
        self.entry_place = entry_place
        # Every message has one size, since gloo aborts the process when sizes differ.
        self.channels = max(layer.num_features for layer in layers.values())
        self.disagreement: Tensor | None = None
        self.ties: list[Tensor] = []
        self.forwards = [self._redirected(i, layer) for i, layer in enumerate(layers.values())]

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        self.disagreement, self.ties = None, []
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

    def tie(self, loss: Tensor) -> Tensor:
        """`loss`, made to reach every layer of this pass. A rank may have no term on some branch,
        yet its samples shaped the statistics that the other ranks' terms used."""
        ties, self.ties = self.ties, []
        return loss + torch.stack(ties).sum() if ties else loss

    def exchange(self, call: int, count: int, first: Tensor, second: Tensor) -> tuple[Tensor, ...]:
        """All ranks' counts and two vectors, a row each. `call` is 2 * layer + is_backward."""
        channels = len(first)
        own = first.new_zeros(_HEADER + 2 * self.channels, dtype=torch.float64)
        own[0].fill_(call)
        own[1].fill_(count)
        own[_HEADER : _HEADER + channels] = first
        own[_HEADER + channels : _HEADER + 2 * channels] = second
        heartbeat.current().count_collective()
        if self.team.backend == "nccl":
            rows = own.new_empty(self.team.size, len(own))
            _all_gather(rows, own, group=self.team.sync_bn)
            # Reading the header now would stall the GPU at every layer; the verdict reads it.
            differs = (rows[:, 0] != call).any()
            earlier = self.disagreement
            self.disagreement = differs if earlier is None else earlier | differs
        else:
            name = f"{SYNC_BN} layer {self.names[call // 2][-60:]}"
            rows = self.team.gather(own, self.team.sync_bn, name)
            if any(other != call for other in rows[:, 0].tolist()):
                self._report_mismatch(call)
        return rows[:, 1 : _HEADER + 2 * channels].split([1, channels, channels], dim=1)

    def _redirected(self, index: int, layer: Any) -> Callable[..., Any]:
        is_torchs = type(layer).forward is nn.SyncBatchNorm.forward
        original = functools.partial(_BatchNorm.forward, layer) if is_torchs else layer.forward
        redirect = _Redirect(self, index)

        @torch.compiler.disable
        def forward(*arguments: Any, **keywords: Any) -> Any:
            with redirect:
                return original(*arguments, **keywords)

        return forward

    def _report_mismatch(self, call: int) -> None:
        place = stacks.place(stacks.from_summary(traceback.extract_stack())) or self.entry_place
        layer = self.names[call // 2]
        doing = f"waits in {SYNC_BN} layer {layer}, {place}"
        if call % 2:
            doing = f"never came: it went on to the backward pass of {layer}, {place}"
        everyone = self.team.share(doing, "the report of a SyncBN mismatch")
        rows = "".join(f"\n  rank {rank}  {text}" for rank, text in enumerate(everyone))
        raise TrainingFailed(f"The ranks reached different BatchNorm layers.{rows}\n{SYNC_BN_FIX}")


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
        if not training:
            statistics = running_mean, running_var
            return functional.batch_norm(input, *statistics, weight, bias, False, momentum, eps)
        with torch.no_grad():
            mean, variance, count = self.global_statistics(input)
            if running_mean is not None and running_var is not None:
                unbiased = variance * (count / (count - 1).clamp(min=1))
                running_mean.lerp_(mean.to(running_mean.dtype), momentum)
                running_var.lerp_(unbiased.to(running_var.dtype), momentum)
        output, tie = _Normalize.apply(input, weight, bias, mean, variance, count, eps, self)
        if input.requires_grad and tie.requires_grad:
            self.sync.ties.append(tie)
        return output

    def global_statistics(self, input: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        dtype = torch.promote_types(input.dtype, torch.float32)
        count = input.numel() // input.shape[1]
        mean, variance = input.new_zeros(2, input.shape[1], dtype=dtype)
        if count:
            # The running arguments only tell the kernel to answer in `dtype`.
            mean, variance = torch.batch_norm_update_stats(input, mean, variance, 0.0)
        counts, means, variances = self.sync.exchange(2 * self.index, count, mean, variance)
        total = counts.sum()
        shares = counts / total.clamp(min=1)
        mean = (shares * means).sum(0)
        variance = (shares * (variances + (means - mean).square())).sum(0)
        return mean.to(dtype), variance.to(dtype), total.to(dtype)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        variance: Tensor,
        count: Tensor,
        eps: float,
        layer: _Redirect,
    ) -> tuple[Tensor, Tensor]:
        context.set_materialize_grads(False)
        scale = torch.ones_like(mean) if weight is None else weight.to(mean.dtype)
        shift = torch.zeros_like(mean) if bias is None else bias.to(mean.dtype)
        context.save_for_backward(input, scale, mean, variance, count)
        context.eps, context.layer = eps, layer
        output = torch.batch_norm(input, scale, shift, mean, variance, False, 0.0, eps, True)
        return output, mean.new_zeros(())

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor | None, _tie: Any) -> tuple[Tensor | None, ...]:
        input, scale, mean, variance, count = context.saved_tensors
        inverse_std = (variance + context.eps).rsqrt()
        is_used = gradient is not None
        if is_used and input.numel():
            _, of_scale, of_shift = torch.ops.aten.native_batch_norm_backward(
                gradient, input, scale, None, None, mean, inverse_std, True, context.eps, _SUMS_ONLY
            )
        else:
            of_scale, of_shift = torch.zeros_like(mean), torch.zeros_like(mean)
        of_input = None
        if context.needs_input_grad[0]:
            layer = context.layer
            call = 2 * layer.index + 1
            users, scales, shifts = layer.sync.exchange(call, is_used, of_scale, of_shift)
            if not is_used and not users.any():
                return (None,) * 8  # no gradient is not a zero gradient, to an optimizer
            gain = scale * inverse_std
            factor = -gain / count.clamp(min=1)
            slope, offset = (factor * sums.sum(0).to(mean.dtype) for sums in (scales, shifts))
            # gain * (gradient - mean(gradient) - normalised * mean(gradient * normalised))
            of_input = torch.batch_norm(
                input, slope, offset, mean, variance, False, 0.0, context.eps, True
            )
            if gradient is not None and gradient.is_cpu and gradient.dtype != gain.dtype:
                # The same product as below, which with two dtypes is several times slower.
                neutral = torch.zeros_like(gain), torch.ones_like(gain)
                of_input += torch.batch_norm(gradient, gain, None, *neutral, False, 0.0, 0.0, False)
            elif gradient is not None:
                of_input.addcmul_(gradient, gain.view(-1, *[1] * (input.dim() - 2)))
        _, needs_scale, needs_shift = context.needs_input_grad[:3]
        own = of_scale if needs_scale else None, of_shift if needs_shift else None
        return of_input, *own, None, None, None, None, None


_SUMS_ONLY = [False, True, True]
