"""Steps that meet NaN or infinity: find the rank, sample and layer at fault."""

import contextlib
import math
import re
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from robusttrain.data.reading import Reader, StepBatches
from robusttrain.distributed.gradients import GradientReducer
from robusttrain.engine.state import Components
from robusttrain.engine.step import StepResult
from robusttrain.wording import listed

WINDOW = 100
_WINDOW_FACTOR = 5
_SHOWN_SAMPLES = 16
_NAN_WORDS = re.compile(r"\bnan\b|non-?finite|invalid numeric|matrix is infeasible", re.IGNORECASE)


def is_over_budget(skips: list[int], allowed: int, window: int = WINDOW) -> bool:
    """More than `allowed` in a row, or more than five times that in the last `window` steps."""
    in_a_row = len(skips) > allowed and skips[-1] - skips[-1 - allowed] == allowed
    return in_a_row or sum(skips[-1] - step < window for step in skips) > _WINDOW_FACTOR * allowed


def is_caused_by_nan(error: Exception) -> bool:
    """Whether code such as a matcher raised this because it was handed NaN."""
    if isinstance(error, FloatingPointError):
        return True
    if not isinstance(error, ValueError | RuntimeError | AssertionError):
        return False
    if _NAN_WORDS.search(str(error)):
        return True
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    ours = [depth for depth, frame in enumerate(frames) if frame.f_code.co_name == "compute_losses"]
    with contextlib.suppress(RuntimeError):  # a device in an error state
        for frame in frames[ours[0] :][-2:] if ours else []:
            if any(bool(tensor.isnan().any()) for tensor in _floats(dict(frame.f_locals))):
                return True
    return False


def name_samples(reader: Reader, indices: list[int]) -> str:
    if reader.is_stream:
        return f"stream positions {indices[0]} to {indices[-1]}"
    shown = indices[:_SHOWN_SAMPLES]
    names = [f"{i} ({file})" if (file := reader.file_of(i)) else str(i) for i in shown]
    return f"sample{'s' * (len(indices) > 1)} {listed(names, _SHOWN_SAMPLES, len(indices))}"


def own_finding(
    result: StepResult,
    fetched: StepBatches,
    components: Components,
    reducer: GradientReducer | None,
    reader: Reader,
) -> tuple[bool, str]:
    """Whether this rank's batch holds NaN or infinity, and what is not finite here, if anything."""
    if result.spoilt:
        return True, result.spoilt
    indices, bad_input = fetched.all_indices, not _is_finite(fetched.batches)
    for term, number, value in result.terms:
        if term.is_trained and not math.isfinite(value):
            what, indices = f"the loss '{term.name}' is {value}", fetched.indices[number]
            break
    else:
        if buffers := components.buffers.not_finite():
            what = f"the buffer {buffers[0]} is not finite"
        elif reducer is None or not reducer.own_gradient_is_finite():
            parameter = _last_bad_gradient(components.model)
            what = f"the loss is finite, but the gradient of {parameter} is not"
        else:
            return False, ""
    cause = "; the batch itself holds NaN or infinity" if bad_input else ""
    return bad_input, f"{what}, on {name_samples(reader, indices)}{cause}"


def blame(findings: list[tuple[bool, str]]) -> tuple[int | None, str]:
    """SyncBN spreads one rank's NaN to all, so a rank with bad input is blamed first."""
    found = [(rank, text) for rank, (is_source, text) in enumerate(findings) if is_source]
    found = found or [(rank, text) for rank, (_, text) in enumerate(findings) if text]
    if not found:
        return None, "the sum of the ranks' gradients is too large"
    return found[0][0], "; ".join(f"on rank {rank}, {text}" for rank, text in found[:3])


class LayerTrace:
    """Finds the first layer whose output is not finite. Slow, so used only on the last try."""

    def __init__(self) -> None:
        self.finding = ""

    @contextlib.contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        self.finding = ""
        names = {module: name or "the model" for name, module in model.named_modules()}

        @torch.compiler.disable
        def check(module: nn.Module, inputs: Any, output: Any) -> None:
            if not self.finding and not _is_finite(output):
                cause = ""
                if not _is_finite(inputs):
                    cause = ", whose input was already not finite"
                elif not _is_finite(list(module.parameters(recurse=False))):
                    cause = ", whose weights are not finite"
                self.finding = f"{names[module]} ({type(module).__name__}){cause}"

        scripted = torch.jit.ScriptModule
        handles = [m.register_forward_hook(check) for m in names if not isinstance(m, scripted)]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()


def largest_value(batch: Any) -> float:
    return max((float(t.abs().max()) for t in _floats(batch) if t.numel()), default=0.0)


def _last_bad_gradient(model: nn.Module) -> str:
    """The last, since the backward pass spreads NaN from there to the earlier layers."""
    named = reversed(list(model.named_parameters()))
    return next((name for name, p in named if not _is_finite(p.grad)), "the model")


def _floats(value: Any) -> list[torch.Tensor]:
    tensors = [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]
    return [t for t in tensors if t.is_floating_point() and t.layout == torch.strided]


def _is_finite(value: Any) -> bool:
    return all(bool(tensor.isfinite().all()) for tensor in _floats(value))
