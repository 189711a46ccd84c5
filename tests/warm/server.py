"""Import the slow libraries once, then fork a process for each request."""

import contextlib
import ctypes
import functools
import gc
import importlib
import os
import pickle
import pkgutil
import signal
import socket
import sys
import threading
import time
import weakref

from . import interpreter, launching
from .request import start_up_settings

# None of these may start a thread or CUDA.
LIBRARIES = [
    "torch",
    "torch._dynamo",
    "torch.distributed.run",
    "torch.utils.tensorboard",
    "torchvision",
    "timm",
    "bs4",
]
# The optional libraries. Few jobs need them, and onnxruntime starts a thread.
LEFT_OUT = ["onnx", "onnxruntime", "transformers"]
_MOST_BYTES, _MOST_DESCRIPTORS = 2**18, 64
_MADV_COLLAPSE, _HUGE_PAGE = 25, 2**21


def main(descriptor, optional):
    settings = start_up_settings(os.environ)
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are meant for others
    _preload(optional)
    control = socket.socket(fileno=descriptor)
    while True:
        request, answer, descriptors = _serve(control)
        # This is now a new process. It leaves an untouched copy as the server of its own launches.
        os.setsid() if request.process_group is None else os.setpgid(0, request.process_group)
        ours, control = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if os.fork():
            break
        ours.close()
        _close([answer, *descriptors])
    control.close()
    with ours:
        own_server = interpreter.move_above(ours.fileno(), request.descriptors)
    interpreter.set_up(request, descriptors, answer)
    launching.take_every_launch(socket.socket(fileno=own_server), settings)
    interpreter.run(request.words)


def _preload(optional):
    gc.disable()
    path = sys.path.copy()
    for name in LIBRARIES:
        importlib.import_module(name)
    _import_the_product()
    for name in optional:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    _look_for_backend_plugins_once()
    sys.path[:] = path  # torch 2.6 adds a temporary folder
    assert threading.active_count() == 1, f"an import started {threading.enumerate()[1:]}"
    _keep_operators_at_exit()
    gc.freeze()  # or each collection in a fork would copy every page
    gc.enable()
    _use_huge_pages()


def _import_the_product():
    sys.modules.update(dict.fromkeys(LEFT_OUT))  # so that importing one of them fails
    product = importlib.import_module("robusttrain")
    for module in pkgutil.walk_packages(product.__path__, "robusttrain.", lambda _: None):
        if not module.name.endswith("__main__"):
            with contextlib.suppress(Exception):  # a job that needs it will import it itself
                importlib.import_module(module.name)
    for name in LEFT_OUT:
        del sys.modules[name]


def _look_for_backend_plugins_once():
    """For each new process group, torch reads the metadata of every installed package."""
    backend = sys.modules["torch.distributed"].Backend
    if look_for := getattr(backend, "_ensure_backend_registered", None):
        backend._ensure_backend_registered = staticmethod(functools.cache(look_for))
        for name in ("gloo", "nccl"):
            backend._ensure_backend_registered(name)


def _keep_operators_at_exit():
    """torch unregisters its Python operators one by one, which copies many pages in each fork."""
    for finalizer, details in list(weakref.finalize._registry.items()):
        if getattr(details.func, "__module__", "") == "torch.library":
            finalizer.atexit = False


def _use_huge_pages():
    """Each fork and each exit goes through all pages. Linux before 6.1 refuses, which is fine."""
    with open("/proc/self/maps") as maps:
        regions = [line.split() for line in maps]
    for addresses, access, _, _, inode, *_ in regions:
        if (access, inode) == ("rw-p", "0"):  # private memory, not a file
            start, end = (int(address, 16) for address in addresses.split("-"))
            for page in range(start + -start % _HUGE_PAGE, end - _HUGE_PAGE + 1, _HUGE_PAGE):
                ctypes.CDLL(None).madvise(ctypes.c_void_p(page), _HUGE_PAGE, _MADV_COLLAPSE)


def _serve(control):
    """Returns only in a new process, once the caller has adopted it."""
    while True:
        message, descriptors, *_ = socket.recv_fds(control, _MOST_BYTES, _MOST_DESCRIPTORS)
        if not message:
            os._exit(0)
        if middle := os.fork():
            _close(descriptors)
            os.waitpid(middle, 0)
            continue
        middle = os.getpid()
        if os.fork():
            os._exit(0)
        control.close()
        while os.getppid() == middle:
            time.sleep(0.002)
        return pickle.loads(message), descriptors[0], descriptors[1:]


def _close(descriptors):
    for descriptor in descriptors:
        os.close(descriptor)
