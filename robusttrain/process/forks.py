"""Make a user's fork of a rank or a worker, such as a pool's process, an ordinary process.

It gets back the signal handlers that ours replaced, so that its parent can terminate it. It has no
heartbeat, and does not hold the run's lock.
"""

import contextlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import NoReturn

from robusttrain.process import descendants, signals
from robusttrain.watch import control_dir

_forking = threading.local()
_private: list[Callable[[], int | None]] = []


def fork_helper() -> int:
    """`os.fork` for our own processes, which keep our handlers and the process group."""
    flush_streams()
    _forking.is_ours = True
    try:
        return os.fork()
    finally:
        _forking.is_ours = False


@contextlib.contextmanager
def not_inherited(descriptor: Callable[[], int | None]) -> Iterator[None]:
    _private.append(descriptor)
    try:
        yield
    finally:
        _private.remove(descriptor)


def exit_as_python_would(error: BaseException) -> NoReturn:
    """For a fork whose exception has come up to our code, which must not go on in it."""
    code = error.code if isinstance(error, SystemExit) else error
    if not isinstance(code, int | None):
        traceback.print_exception(error)
        code = 1
    flush_streams()
    os._exit(code or 0)


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()


def _before() -> None:
    _forking.mask = None
    if not getattr(_forking, "is_ours", False) and signals.has_our_handlers():
        # A signal that reached the child before its handlers are reset would be lost.
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOP_SIGNALS)


def _in_parent() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    control_dir.forget_registration()
    for descriptor in filter(None, (get() for get in _private)):
        with open(os.devnull, "rb") as nothing:  # its owner may still close this number
            os.dup2(nothing.fileno(), descriptor, inheritable=False)
    if _forking.mask is not None:
        descendants.leave_process_group()
        signals.restore_handlers()
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
