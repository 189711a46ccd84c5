"""Choose the precision, and provide its autocast."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from robusttrain.errors import ConfigError

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
BY_SAFETY = ("fp32", "fp16", "bf16")  # ranks with unlike hardware take the earliest


@dataclass(frozen=True)
class Precision:
    name: str
    device: torch.device

    def autocast(self) -> Any:
        if self.name == "fp32":
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, _DTYPES[self.name])

    def new_scaler(self) -> torch.amp.GradScaler | None:
        return torch.amp.GradScaler(self.device.type) if self.name == "fp16" else None


def resolve_precision(wanted: str, device: torch.device, model: nn.Module) -> str:
    capability = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
    if wanted == "bf16" and 0 < capability < 8 and not torch.cuda.is_bf16_supported():
        raise ConfigError("train.precision is bf16, which this GPU lacks. Set it to auto or fp16.")
    if wanted != "auto":
        return wanted
    if any(p.is_floating_point() and p.dtype != torch.float32 for p in model.parameters()):
        return "fp32"  # the user chose the model's dtype
    if device.type == "cuda":
        return "bf16" if capability >= 8 else "fp16" if capability == 7 else "fp32"
    return "bf16" if cpu_has_bf16() else "fp32"


def cpu_has_bf16() -> bool:
    """In hardware. Emulated bf16 is slower than fp32."""
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)())
