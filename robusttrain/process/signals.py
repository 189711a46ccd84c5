"""Turn stop signals into a request, so that all ranks stop after the same step."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from robusttrain.errors import Stalled
from robusttrain.rundir import console
from robusttrain.watch.control_dir import INTERRUPT_SIGNAL
from robusttrain.watch.outcome import StopReason

STOP_SIGNALS = [s for s in signal.Signals if s.name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1")]


class StopRequest:
    """The most urgent reason to stop so far. Ctrl-C a second or more after the first forces it."""

    def __init__(self) -> None:
        self.reason = StopReason.NONE
        self.is_forced = False
        self._first_at = math.inf

    def add(self, reason: int) -> None:
        if reason:
            self.reason = StopReason(max(self.reason, reason))
            self._first_at = min(self._first_at, time.monotonic())

    def on_signal(self, reason: StopReason) -> None:
        self.is_forced |= reason is StopReason.CTRL_C and time.monotonic() > self._first_at + 1
        self.add(reason)


@dataclass(frozen=True)
class _Handler:
    """One of our signal handlers. It remembers the one that it replaced, for forks."""

    handle: Callable[[int], None]
    replaced: Any

    def __call__(self, number: int, _frame: FrameType | None) -> None:
        self.handle(number)


def has_our_handlers() -> bool:
    return any(isinstance(signal.getsignal(number), _Handler) for number in STOP_SIGNALS)


def restore_handlers() -> None:
    for number in filter(None, (*STOP_SIGNALS, INTERRUPT_SIGNAL)):
        while isinstance(handler := signal.getsignal(number), _Handler):
            signal.signal(number, handler.replaced)


def console_stop_reason() -> StopReason:
    must_stop = console.is_closed() and not _is_under_nohup()
    return StopReason.CONSOLE_CLOSED if must_stop else StopReason.NONE


def ignore(number: int) -> None:
    """Unlike SIG_IGN, an empty handler is not inherited across exec."""
    if signal.getsignal(number) is not signal.SIG_IGN:
        _install(number, lambda _: None)


def ignore_stop_signals() -> None:
    """For helper processes."""
    for number in STOP_SIGNALS:
        ignore(number)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def on_stop_signals(
    request: Callable[[StopReason], None],
) -> contextlib.AbstractContextManager[None]:
    def handle(number: int) -> None:
        request(StopReason.CTRL_C if number == signal.SIGINT else StopReason.SIGNAL)

    ignored = [signal.SIGHUP] if _is_under_nohup() else []
    return _handling([number for number in STOP_SIGNALS if number not in ignored], handle)


def interruptible() -> contextlib.AbstractContextManager[None]:
    """Let the watcher raise `Stalled` in whatever line this process is stuck in."""

    def handle(_number: int) -> None:
        raise Stalled

    return _handling([INTERRUPT_SIGNAL] if INTERRUPT_SIGNAL else [], handle)


def _is_under_nohup() -> bool:
    return hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) is signal.SIG_IGN


def _install(number: int, handle: Callable[[int], None]) -> Any:
    """Returns the handler that it replaces."""
    replaced = signal.getsignal(number) or signal.SIG_DFL  # None if C code set it
    signal.signal(number, _Handler(handle, replaced))
    return replaced


@contextlib.contextmanager
def _handling(numbers: list[Any], handle: Callable[[int], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        numbers = []  # only the main thread can handle signals; start-up announces this
    before = {number: _install(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
