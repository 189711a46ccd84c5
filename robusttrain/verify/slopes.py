"""Each loss term's own gradient, at the last layer that it uses.

A loss that is pooled over a rank's batch can have nearly the right value, and a wrong gradient.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge
from torch.nn.modules.batchnorm import _NormBase


class LayerOutputs:
    def __init__(self) -> None:
        self._edges: dict[Any, tuple[str, Any]] = {}

    def add(self, name: str, module: nn.Module, output: Any) -> None:
        is_layer = next(module.children(), None) is None and (
            module._parameters or isinstance(module, _NormBase)
        )
        if is_layer and isinstance(output, Tensor) and output.grad_fn and not output.is_nested:
            self._edges[output.grad_fn] = name, get_gradient_edge(output)

    def slope(self, term: Tensor) -> tuple[str, Tensor] | None:
        """The layer's name, and the gradient at its output. Only the loss's own graph runs."""
        if (last := self._last_used(term)) is None:
            return None
        name, edge = self._edges[last]
        try:
            (slope,) = torch.autograd.grad(term, [edge], retain_graph=True, allow_unused=True)
        except RuntimeError:  # if the graph is at fault, the real backward pass says so
            return None
        return None if slope is None else (name, slope)

    def _last_used(self, term: Tensor) -> Any:
        stack: list[Any] = [term.grad_fn]
        seen: set[Any] = {None}
        used = []
        while stack:
            if (node := stack.pop()) in seen:
                continue
            seen.add(node)
            if node in self._edges:
                used.append(node)
            elif isinstance(node, BackwardCFunction):
                return None  # it may hold a collective, or be unable to run twice
            else:
                stack += [child for child, _ in node.next_functions]
        return max(used, key=lambda node: node._sequence_nr(), default=None)
