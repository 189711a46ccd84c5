"""Checks the host's use of pinned memory against the copies that may still be using it."""

import functools

import torch

from . import library
from .memory import extent


def check_host_use(tensor, name, writes):
    if type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout is torch.strided:
        library.touch_on_host(name, tensor.data_ptr(), extent(tensor), writes)


def forget_last_owner(tensor):
    library.allocated_pinned(tensor.data_ptr(), extent(tensor))


def check_direct_reads():
    """These methods read a CPU tensor without an operation that the dispatcher would see."""
    for name in ("tolist", "numpy"):
        setattr(torch.Tensor, name, _checked(getattr(torch.Tensor, name), name.encode()))


def _checked(method, name):
    @functools.wraps(method)
    def checked(tensor, *arguments, **options):
        check_host_use(tensor, name, writes=False)
        return method(tensor, *arguments, **options)

    return checked
