"""The default optimizer and schedule."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from robusttrain.config.schema import OptimConfig
from robusttrain.optim.module_names import modules_named

_LONGEST_AUTO_WARMUP = 500


def default_optimizer(model: nn.Module, config: OptimConfig) -> Optimizer:
    """Frozen parameters are included, so that they train once they are unfrozen."""
    named = [
        (path, config.lr_multipliers[name])
        for name in config.lr_multipliers
        for path in modules_named(model, [name], "optim.lr_multipliers", or_parameters=True)
    ]
    inside: dict[nn.Parameter, list[tuple[int, float]]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):  # under each alias
        inside[parameter] += [
            (path.count(".") - name.count("."), multiplier)
            for path, multiplier in named
            if f"{name}.".startswith(f"{path}.")
        ]
    # The innermost name wins.
    multipliers = {p: max(found)[1] if found else 1.0 for p, found in inside.items()}
    in_norms = {
        parameter
        for module in model.modules()
        if isinstance(module, nn.LayerNorm | nn.RMSNorm)
        for parameter in module.parameters()
    }
    grouped = defaultdict(list)
    for parameter, multiplier in multipliers.items():
        decays = parameter.dim() > 1 and parameter not in in_norms  # not norms, nor biases
        grouped[multiplier != 1, multiplier, not decays].append(parameter)
    groups: list[dict[str, Any]] = [
        {
            "params": parameters,
            "lr": config.lr * multiplier,
            "weight_decay": 0.0 if exempt else config.weight_decay,
        }
        for (_, multiplier, exempt), parameters in sorted(grouped.items(), key=lambda g: g[0])
    ]
    fused = _can_fuse(model)
    if config.name == "adamw":
        return torch.optim.AdamW(groups, lr=config.lr, betas=config.betas, fused=fused)
    optimizer = torch.optim.SGD(
        groups, lr=config.lr, momentum=config.momentum, nesterov=config.nesterov, fused=fused
    )
    if fused and config.momentum:
        # Fused SGD cannot mix parameters that have a momentum buffer with ones that have none yet.
        for parameter in multipliers:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def _can_fuse(model: nn.Module) -> bool | None:
    is_sparse = any(getattr(module, "sparse", False) is True for module in model.modules())
    is_plain = all(p.dtype in (torch.float32, torch.float64) for p in model.parameters())
    return True if is_plain and not is_sparse else None


def align_state(optimizer: Optimizer) -> None:
    """Give restored state the memory layout of its parameter, as fused kernels assume."""
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            is_per_element = isinstance(value, torch.Tensor) and value.shape == parameter.shape
            if is_per_element and not value.is_sparse and value.stride() != parameter.stride():
                state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def lr_scaling(config: OptimConfig, optimizer: Optimizer, world_size: int) -> tuple[str, float]:
    rule: str = config.lr_scaling
    if rule == "auto":
        rule = "linear" if isinstance(optimizer, torch.optim.SGD) else "sqrt"
    return rule, {"linear": world_size, "sqrt": math.sqrt(world_size), "none": 1}[rule]


def warmup_steps(config: OptimConfig, total_steps: int | None) -> int:
    if config.warmup_steps == "auto":
        return min((total_steps or 0) // 10, _LONGEST_AUTO_WARMUP)
    return config.warmup_steps


def lr_factor(config: OptimConfig, total_steps: int | None, step: int) -> float:
    """The factor on the learning rate at `step`, counted from 0."""
    warmup = warmup_steps(config, total_steps)
    if step < warmup:
        return (step + 1) / warmup
    if total_steps is None or config.schedule == "constant":
        return 1.0
    if config.schedule == "step":
        # Rounded, since 0.07 * 100 is a little over 7.
        drops = sum(step >= round(part * total_steps, 6) for part in config.step_milestones)
        return config.step_gamma**drops
    done = min((step - warmup) / max(total_steps - warmup, 1), 1.0)
    is_cosine = config.schedule == "cosine"
    shape = (1 + math.cos(math.pi * done)) / 2 if is_cosine else (1 - done) ** config.poly_power
    return config.final_lr_ratio + (1 - config.final_lr_ratio) * shape


def default_scheduler(optimizer: Optimizer, config: OptimConfig, total_steps: int | None) -> Any:
    return torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: lr_factor(config, total_steps, step)
    )
