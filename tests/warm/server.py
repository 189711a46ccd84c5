"""Import the slow libraries once, then fork a process for each request."""

import contextlib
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
]
# The optional libraries. Few jobs need them, and onnxruntime starts a thread.
LEFT_OUT = ["onnx", "onnxruntime", "transformers"]
_MOST_BYTES, _MOST_DESCRIPTORS = 2**18, 64


def main(descriptor):
    settings = start_up_settings(os.environ)
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are meant for others
    _preload()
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


def _preload():
    gc.disable()
    path = sys.path.copy()
    for name in LIBRARIES:
        importlib.import_module(name)
    _import_the_product()
    sys.path[:] = path  # torch 2.6 adds a temporary folder
    assert threading.active_count() == 1, f"an import started {threading.enumerate()[1:]}"
    gc.freeze()  # or each collection in a fork would copy every page
    gc.enable()


def _import_the_product():
    sys.modules.update(dict.fromkeys(LEFT_OUT))  # so that importing one of them fails
    product = importlib.import_module("robusttrain")
    for module in pkgutil.walk_packages(product.__path__, "robusttrain.", lambda _: None):
        if not module.name.endswith("__main__"):
            with contextlib.suppress(Exception):  # a job that needs it will import it itself
                importlib.import_module(module.name)
    for name in LEFT_OUT:
        del sys.modules[name]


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
