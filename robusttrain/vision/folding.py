"""Fold each BatchNorm into the convolution before it, for inference."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from timm.layers import BatchNormAct2d, Conv2dSame
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

# Exact types: a subclass may do more, such as standardising its weights.
_CONVOLUTIONS = (nn.Conv2d, Conv2dSame)
_NORMS = (nn.BatchNorm2d, BatchNormAct2d)


def fold_batch_norms(model: nn.Module, run: Callable[[], Sequence[Tensor]]) -> None:
    """In place. `run` makes one forward pass, which shows how the layers are connected."""
    names = {module: name for name, module in model.named_modules()}
    for conv, norm in _foldable_pairs(model.eval(), run):
        statistics = norm.running_mean, norm.running_var, norm.eps
        # New tensors, since several convolutions may share one weight.
        conv.weight, conv.bias = fuse_conv_bn_weights(
            conv.weight, conv.bias, *statistics, norm.weight, norm.bias
        )
        rest = norm.act if isinstance(norm, BatchNormAct2d) else nn.Identity()
        parent, _, name = names[norm].rpartition(".")
        setattr(model.get_submodule(parent), name, rest)


def _foldable_pairs(model: nn.Module, run: Callable[[], Sequence[Tensor]]) -> list[tuple[Any, Any]]:
    """Each layer runs once, and nothing but the norm reads the convolution's output."""
    calls = Counter[nn.Module]()
    conv_of, norm_of = {}, {}  # by the autograd node of the tensor between them

    def note(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        calls[module] += 1
        if type(module) in _CONVOLUTIONS:
            conv_of[output.grad_fn] = module
        elif module.running_mean is not None:
            norm_of[inputs[0].grad_fn] = module

    layers = [module for module in model.modules() if type(module) in _CONVOLUTIONS + _NORMS]
    handles = [layer.register_forward_hook(note) for layer in layers]
    with torch.enable_grad():
        readers = _count_readers([output.grad_fn for output in run()])
    for handle in handles:
        handle.remove()
    pairs = [(conv, norm_of[n]) for n, conv in conv_of.items() if n in norm_of and readers[n] == 1]
    return [(conv, norm) for conv, norm in pairs if calls[conv] == calls[norm] == 1]


def _count_readers(outputs: list[Any]) -> Counter[Any]:
    readers, pending = Counter[Any](), outputs
    while pending:
        if (node := pending.pop()) is not None:
            readers[node] += 1
            if readers[node] == 1:
                pending += [source for source, _ in node.next_functions]
    return readers
