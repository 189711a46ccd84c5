"""Choose the precision, and provide its autocast."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
BY_SAFETY = ("fp32", "fp16", "bf16")  # if ranks choose differently, the first of these wins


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
    if wanted != "auto":
        return wanted
    if any(p.is_floating_point() and p.dtype != torch.float32 for p in model.parameters()):
        return "fp32"  # the user chose the model's dtype
    if device.type == "cuda":
        return "bf16" if capability >= 8 else "fp16" if capability == 7 else "fp32"
    return "bf16" if cpu_has_bf16() else "fp32"


def only_emulates_bf16(device: torch.device) -> bool:
    """True on GPUs such as the T4 and V100, where bf16 is slower than fp32."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8


def cpu_has_bf16() -> bool:
    """Whether the CPU has bf16 in hardware. Emulated bf16 is slower than fp32."""
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)())
