"""Choose between the fastest GPU kernels and deterministic ones."""

import contextlib
import os
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

_INEXACT = re.compile(r"(.+?) does not have a deterministic implementation")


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
        # With warn_only, the fused attention kernels keep their nondeterministic backward.
        with sdpa_kernel(SDPBackend.MATH) if device.type == "cuda" else contextlib.nullcontext():
            yield
    finally:
        warnings.showwarning = show


@contextlib.contextmanager
def autotuning() -> Iterator[None]:
    """Let cuDNN time its convolution kernels. It then keeps using the fastest for those shapes.

    Tuning takes seconds for each new shape, and shapes may never stop changing. So use this
    for the first step only.
    """
    cudnn = torch.backends.cudnn
    was_off = not cudnn.benchmark
    is_exact = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    cudnn.benchmark = cudnn.benchmark or not is_exact
    try:
        yield
    finally:
        cudnn.benchmark = cudnn.benchmark and not was_off
