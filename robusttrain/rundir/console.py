"""Print without ever blocking or failing: a full pipe or a closed terminal must not stop a rank."""

import atexit
import contextlib
import os
import queue
import select
import sys
import threading
import time
from pathlib import Path
from typing import TextIO

from robusttrain.rundir.ownership import located
from robusttrain.wording import printable

_BACKLOG = 2000
_PROMPT_SECONDS = 0.2
_CLEAR_LINE = "\r\x1b[K"


class _Console:
    def __init__(self) -> None:
        self.pending: queue.Queue[tuple[TextIO, str, threading.Event]] = queue.Queue(_BACKLOG)
        self.thread: threading.Thread | None = None
        self.last = threading.Event()
        self.last.set()
        self.closed = False
        self.log: Path | None = None

    def write(self, stream: TextIO, text: str, timeout: float) -> None:
        if self.thread is None:
            self.thread = threading.Thread(target=self.drain, name="console", daemon=True)
            self.thread.start()
        keeping_up, done = self.last.is_set(), threading.Event()
        with contextlib.suppress(queue.Full):
            self.pending.put_nowait((stream, text, done))
            self.last = done
            # Waiting a moment keeps our lines in order with the user's own and with other ranks'.
            if keeping_up and timeout:
                done.wait(timeout)

    def drain(self) -> None:
        while True:
            stream, text, done = self.pending.get()
            try:
                _emit(stream, text)
            except OSError:
                _silence(stream)
            except (ValueError, AttributeError):  # the stream was closed or replaced by its owner
                pass
            done.set()


def _emit(stream: TextIO, text: str) -> None:
    encoding = getattr(stream, "encoding", None) or "utf-8"
    data = text.encode(encoding, "backslashreplace")
    if os.name == "posix" and stream in (sys.__stdout__, sys.__stderr__):
        # Bypass the buffer: a blocked thread would hold its lock, and Python could not exit.
        while data:
            try:
                data = data[os.write(stream.fileno(), data) :]
            except BlockingIOError:
                time.sleep(0.05)
    else:
        stream.write(data.decode(encoding))
        stream.flush()


_console = _Console()


def _reset() -> None:
    global _console
    _console = _Console()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset)


def say(text: str) -> None:
    _line(sys.stdout, text)


def warn(text: str) -> None:
    _line(sys.stderr, text)


def draw(text: str) -> None:
    """Write part of a progress bar. It is dropped if the terminal is behind."""
    if _console.pending.qsize() < 10:
        _console.write(sys.stdout, text, 0)


def is_terminal(stream: TextIO | None = None) -> bool:
    try:
        return (stream or sys.stdout).isatty()
    except (AttributeError, ValueError):
        return False


def is_closed() -> bool:
    """Whether the terminal or pipe has gone away."""
    return _console.closed


def notice_if_closed() -> bool:
    """Check whether stdout or stderr is dead. Call it after the user's own print has raised."""
    for stream in (sys.__stdout__, sys.__stderr__):
        if stream and hasattr(select, "poll"):
            waiter = select.poll()
            waiter.register(stream, select.POLLERR | select.POLLHUP)
            if waiter.poll(0):
                _silence(stream)
    return _console.closed


def _silence(stream: TextIO) -> None:
    """Redirect a dead stream to the null device, so that later prints do not raise."""
    _console.closed = True
    with contextlib.suppress(OSError, ValueError), open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def copy_to(log: Path | None) -> None:
    _console.log = log


def flush(timeout: float = 2.0) -> None:
    _console.last.wait(timeout)


def _line(stream: TextIO, text: str) -> None:
    text = printable(text)
    prefix = _CLEAR_LINE if is_terminal(stream) else ""
    _console.write(stream, f"{prefix}{text}\n", _PROMPT_SECONDS)
    if _console.log:
        with contextlib.suppress(OSError), located(_console.log).open("ab") as file:
            file.write(f"{text}\n".encode(errors="backslashreplace"))


atexit.register(flush)
