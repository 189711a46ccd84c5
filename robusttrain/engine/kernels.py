"""Which GPU kernels run: the quickest, or those that give the same bits every time."""

import contextlib
import os
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

_INEXACT = re.compile(r"(.+?) does not have a deterministic implementation")
_DEVICE_ERROR = re.compile(r"CUDA error: (?!out of memory|CUBLAS_STATUS_)")
_MOST_TUNED_SHAPES = 4


@contextlib.contextmanager
def deterministic(device: torch.device, announce: Callable[[str], None]) -> Iterator[None]:
    """Enter it before cuBLAS or a process group is started: both read their settings once."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cudnn.benchmark = False
    # Refusing an operation that has no deterministic kernel would rule out whole models.
    torch.use_deterministic_algorithms(True, warn_only=True)
    show, told = warnings.showwarning, set()

    def name_inexact(message: Any, *details: Any, **more: Any) -> None:
        if not (match := _INEXACT.match(str(message))):
            show(message, *details, **more)
        elif match[1] not in told:
            told.add(match[1])
            announce(
                f"train.deterministic is set, but {match[1]} has no deterministic kernel. "
                "A repeated or resumed run can differ in the last bits, unless the model avoids it."
            )

    warnings.showwarning = name_inexact
    warnings.filterwarnings("always", _INEXACT.pattern)
    try:
        # With warn_only, the fused attention kernels keep their inexact backward passes.
        with sdpa_kernel(SDPBackend.MATH) if device.type == "cuda" else contextlib.nullcontext():
            yield
    finally:
        warnings.showwarning = show


@contextlib.contextmanager
def autotuning(enabled: bool) -> Iterator[None]:
    """Whether cuDNN times its convolution kernels for each new shape, and keeps the quickest."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, enabled
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


class ShapeWatch:
    """Tuning takes seconds for each new shape, so it is ended if the batches keep changing size."""

    def __init__(self, announce: Callable[[str], None]) -> None:
        self.announce = announce
        self.seen: set[torch.Size] = set()

    def see(self, batch: list[torch.Tensor]) -> None:
        if not torch.backends.cudnn.benchmark:
            return
        # The largest tensor is the input. Targets, which vary anyway, meet no convolution.
        if batch:
            self.seen.add(max(batch, key=torch.numel).shape)
        if not batch or len(self.seen) > _MOST_TUNED_SHAPES:
            torch.backends.cudnn.benchmark = False
            self.announce("The batches have no fixed size, so cuDNN does not tune its kernels.")


def device_error(error: BaseException, device: torch.device) -> str:
    """CUDA's words, if a kernel has failed. This process can then do nothing more on its GPU."""
    if device.type != "cuda" or not isinstance(error, Exception):
        return ""
    try:
        torch.cuda.current_stream(device).query()
    except RuntimeError as lasting:  # whatever `error` says, such as that cuDNN or NCCL failed
        error = lasting
    return str(error).splitlines()[0] if _DEVICE_ERROR.match(str(error)) else ""
