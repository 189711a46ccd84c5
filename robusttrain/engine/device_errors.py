"""Recognise a failed kernel and a lack of memory."""

import gc
import re

import torch

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|ALLOC_FAILED", re.IGNORECASE)


def device_error(error: BaseException, device: torch.device) -> str:
    """CUDA's message, if a kernel has failed. This process can then no longer use its GPU."""
    if device.type == "cuda" and isinstance(error, Exception):
        try:
            torch.cuda.current_stream(device).query()
        except RuntimeError as lasting:  # whatever `error` says, such as that cuDNN or NCCL failed
            return str(lasting).splitlines()[0]
    return ""


def is_out_of_memory(error: BaseException) -> bool:
    by_type = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return by_type or (isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error))))


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
