"""Make a fork of the server look and act like a new `python`."""

import atexit
import builtins
import contextlib
import ctypes
import fcntl
import importlib
import multiprocessing.process
import os
import runpy
import signal
import sys
import tempfile
import threading
import types

from . import namespaces
from .launching import TAG, TAG_LENGTH


def move_above(descriptor, taken):
    """A copy of `descriptor` with a number that is higher than all in `taken`."""
    return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, max(taken) + 1)


def set_up(request, descriptors, answer):
    """Apply the request, and write this process's pid to `answer`."""
    received = [answer, *descriptors]
    answer, *copies = (move_above(descriptor, request.descriptors) for descriptor in received)
    for descriptor in received:
        os.close(descriptor)
    for number, copy in zip(request.descriptors, copies, strict=True):
        os.dup2(copy, number)
        os.close(copy)
    sys.stdout.reconfigure(line_buffering=request.is_unbuffered or os.isatty(1))
    namespaces.follow(os.getppid())
    os.chdir(request.folder)
    _set_environment(request.environment)
    _renew_what_imports_have_set()
    _set_signals(request)
    os.write(answer, b"%d" % os.getpid())
    os.close(answer)
    signal.pthread_sigmask(signal.SIG_SETMASK, request.blocked_signals)


def run(words):
    main = types.ModuleType("__main__")
    main.__builtins__ = builtins
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main
    if words[0] == "-m":
        sys.argv[:], sys.path[0] = ["-m", *words[2:]], os.getcwd()
        if not hasattr(sys.modules.get(words[1]), "__path__"):
            sys.modules.pop(words[1], None)  # runpy warns of a module that is already imported
        with _quick_exit():
            runpy._run_module_as_main(words[1])
    elif words[0] == "-c":
        sys.argv[:] = ["-c", *words[2:]]
        with _quick_exit():
            exec(compile(words[1], "<string>", "exec"), vars(main))
    else:  # A script keeps Python's whole exit, where torch's destructors may warn or hang.
        main.__file__ = file = os.path.abspath(words[0])
        sys.argv[:], sys.path[0] = words, os.path.dirname(os.path.realpath(file))
        with open(file, "rb") as source:
            code = compile(source.read(), file, "exec")
        exec(code, vars(main))


@contextlib.contextmanager
def _quick_exit():
    """Exit as Python does, but without unloading torch, which takes most of a second."""
    status = 0
    try:
        yield
    except SystemExit as stop:
        if not isinstance(stop.code, int | None):
            raise
        status = stop.code or 0
    threading._shutdown()
    atexit._run_exitfuncs()
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except (OSError, ValueError):
        sys.exit(status)  # Python has its own way to report this
    os._exit(status)


def _set_environment(environment):
    # /proc/PID/environ shows the memory that the server started with, so write the tag there.
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    tag = environment.get(TAG, "").encode().ljust(TAG_LENGTH, b"-")
    ctypes.memmove(getenv(TAG.encode()), tag, TAG_LENGTH)
    os.environ.clear()
    os.environ.update(environment)


def _renew_what_imports_have_set():
    import numpy
    import torch

    numpy.random.seed()  # `random` does this by itself after a fork
    torch.default_generator.seed()
    tempfile.tempdir = None
    multiprocessing.process.ORIGINAL_DIR = os.getcwd()
    importlib.invalidate_caches()
    if "TORCH_CPP_LOG_LEVEL" in os.environ:
        c10 = ctypes.CDLL(os.path.join(os.path.dirname(torch.__file__), "lib", "libc10.so"))
        c10._ZN3c1011initLoggingEv()  # c10::initLogging(), which reads that variable


def _set_signals(request):
    for number in signal.Signals:
        default = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
        with contextlib.suppress(OSError):  # SIGKILL and SIGSTOP
            signal.signal(number, signal.SIG_IGN if number in request.ignored_signals else default)
