"""Host syncs: waiting for the device, and counting where that happens."""

import functools
import os
import sys
import warnings

import torch

from . import library
from .device import syncs

_OURS = ("device", "dispatch", "kernels", "library", "memory", "pinned", "waiting")
_NOT_THE_PROGRAM = (
    os.path.dirname(torch.__file__) + os.sep,
    *(os.path.join(os.path.dirname(__file__), f"{name}.py") for name in _OURS),
)
_synchronize_device = torch._C._cuda_synchronize


def place(otherwise="autograd"):
    """The innermost line of the program. The autograd thread often has none."""
    frame = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(_NOT_THE_PROGRAM):
        frame = frame.f_back
    if frame is None:
        return otherwise
    return f"{'/'.join(frame.f_code.co_filename.split('/')[-2:])}:{frame.f_lineno}"


def count(name):
    syncs[f"{place()} {name}"] += 1


def wait_for(stream, name):
    """The sync inside an operation that needs a value from the device."""
    count(name)
    if mode := torch._C._cuda_get_sync_debug_mode():
        message = "called a synchronizing CUDA operation"
        if mode == 2:
            raise RuntimeError(message)
        warnings.warn(message, stacklevel=2)
    if library.synchronize(stream):
        raise_device_error()


def raise_device_error():
    _synchronize_device()  # fails, so that torch raises its own error


def count_explicit_syncs():
    for owner, attribute, name in [
        (torch._C, "_cuda_synchronize", "device.synchronize"),
        (torch._C, "_accelerator_synchronizeDevice", "device.synchronize"),
        (torch.cuda.Stream, "synchronize", "stream.synchronize"),
        (torch.cuda.Event, "synchronize", "event.synchronize"),
    ]:
        setattr(owner, attribute, _counted(getattr(owner, attribute), name))


def _counted(function, name):
    @functools.wraps(function)
    def counted(*arguments):
        count(name)
        return function(*arguments)

    return counted
