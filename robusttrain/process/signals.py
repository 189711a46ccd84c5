"""Turn stop signals into a request, which the ranks then honour together."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from robusttrain.errors import EXIT_INTERRUPTED, EXIT_STOPPED, Stalled
from robusttrain.process.fork_server import STOP_SIGNALS
from robusttrain.watch.control_dir import INTERRUPT_SIGNAL
from robusttrain.watch.outcome import StopReason

_STOP_WORDS = {
    StopReason.RELAUNCH: "to start again with other settings",
    StopReason.SIGNAL: "on a signal",
    StopReason.CONSOLE_CLOSED: "because the terminal or pipe was closed",
    StopReason.MEMORY: "because host memory ran low",
    StopReason.CTRL_C: "on Ctrl-C",
}


def stop_words(reason: int) -> str:
    return _STOP_WORDS[StopReason(reason)]


def stop_status(reason: int) -> int:
    return EXIT_INTERRUPTED if reason == StopReason.CTRL_C else EXIT_STOPPED


def outlives_the_terminal() -> bool:
    """Whether this runs under `nohup`."""
    return hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) is signal.SIG_IGN


def on_stop_signals(
    request: Callable[[StopReason], None],
) -> contextlib.AbstractContextManager[None]:
    def handle(number: int, _frame: FrameType | None) -> None:
        request(StopReason.CTRL_C if number == signal.SIGINT else StopReason.SIGNAL)

    ignored = [signal.SIGHUP] if outlives_the_terminal() else []
    return _handling([number for number in STOP_SIGNALS if number not in ignored], handle)


def interruptible() -> contextlib.AbstractContextManager[None]:
    """Let the watcher raise `Stalled` in whatever line this process is stuck in."""

    def handle(_number: int, _frame: FrameType | None) -> None:
        raise Stalled

    return _handling([INTERRUPT_SIGNAL] if INTERRUPT_SIGNAL else [], handle)


@contextlib.contextmanager
def _handling(numbers: list[Any], handler: Callable[[int, Any], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        numbers = []  # only the main thread may; the caller announces that
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, signal.SIG_DFL if previous is None else previous)
