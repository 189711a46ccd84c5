"""Run a command so that it gets each signal exactly once, as if it had been started directly.

It stays in our process group, so that it keeps the terminal. A signal to the whole group, such as
Ctrl-C, then reaches it by itself, and only one that was sent to us alone must be passed on. The
kernel does not say which it was. So a witness, an idle process in the group, reports what it gets.
"""

import contextlib
import ctypes
import errno
import functools
import os
import resource
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

import psutil

from robusttrain.watch.observer import process_state

_PR_SET_CHILD_SUBREAPER = 36
_WITNESS_SECONDS = 0.1
_STOPS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")
_OTHERS = ("SIGUSR1", "SIGUSR2", "SIGALRM", "SIGWINCH", "SIGXCPU")
_WITNESS = """
import os, select, signal, sys
while not select.select([0], [], [], 0)[0]:
    got = signal.sigtimedwait(map(int, sys.argv[1:]), 0.25)
    if got:
        os.write(1, bytes([got.si_signo]))
"""


class SignalRelay:
    """Make it before any thread starts, so that all of them block the signals."""

    def __init__(self) -> None:
        self.stop_signal = 0  # the last one that asked the job to stop
        self.signals = {getattr(signal, name) for name in _STOPS + _OTHERS}
        self.signals |= set(range(signal.SIGRTMIN, signal.SIGRTMAX + 1))
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, no status can be read
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*self.signals, signal.SIGCHLD})
        (lifeline, self._lifeline), (self._reports, reports) = os.pipe(), os.pipe()
        streams = [(os.POSIX_SPAWN_DUP2, lifeline, 0), (os.POSIX_SPAWN_DUP2, reports, 1)]
        streams.append((os.POSIX_SPAWN_DUP2, reports, 2))
        words = [sys.executable, "-I", "-S", "-c", _WITNESS, *map(str, map(int, self.signals))]
        self._witness = os.posix_spawn(sys.executable, words, os.environ, file_actions=streams)
        os.close(lifeline)
        os.close(reports)
        self._witnessed: dict[int, float] = {}
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    def start(self, command: Sequence[str], environment: Mapping[str, str]) -> int:
        def spawn(words: Sequence[str]) -> int:
            unblock = functools.partial(signal.pthread_sigmask, signal.SIG_SETMASK, self._mask)
            child = subprocess.Popen(words, env=environment, close_fds=False, preexec_fn=unblock)
            child.returncode = 0  # so that only `wait` below reaps it
            return child.pid

        try:
            return spawn(command)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
        return spawn(["sh", "-c", '"$0" "$@"', *command])  # a script without a #! line

    def wait(self, pid: int, seconds: float, on_exit: Callable[[int, int], None]) -> None:
        """Pass on signals to `pid`, unless it is 0. `on_exit` gets each child that has ended."""
        got = signal.sigtimedwait({*self.signals, signal.SIGCHLD}, seconds)
        if got and got.si_signo in self.signals:
            self._relay(pid, got.si_signo)
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                on_exit(ended[0], os.waitstatus_to_exitcode(ended[1]))

    def close(self) -> None:
        os.close(self._lifeline)
        with contextlib.suppress(ChildProcessError):
            if not os.waitpid(self._witness, os.WNOHANG)[0]:
                os.kill(self._witness, signal.SIGKILL)
                os.waitpid(self._witness, 0)

    def _relay(self, pid: int, number: int) -> None:
        is_stop = number in [getattr(signal, name) for name in _STOPS]
        if is_stop and signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            self.stop_signal = number
        with contextlib.suppress(OSError):
            if pid and not (self._went_to_group(number) and os.getpgid(pid) == os.getpgrp()):
                os.kill(pid, number)

    def _went_to_group(self, number: int) -> bool:
        start = time.monotonic()
        # On a busy machine, a witness that has got the signal may not have run yet.
        while self._witnessed.get(number, 0) < start - 5 * _WITNESS_SECONDS:
            is_over = time.monotonic() > start + _WITNESS_SECONDS and self._witness_is_idle()
            if select.select([self._reports], [], [], 0 if is_over else 0.01)[0]:
                if not (numbers := os.read(self._reports, 256)):
                    return False
                self._witnessed |= dict.fromkeys(numbers, time.monotonic())
            elif is_over:
                return False
        return True

    def _witness_is_idle(self) -> bool:
        return process_state(self._witness) not in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)


def die_of(number: int) -> NoReturn:
    """End as the command did, so that a shell or a scheduler sees the same."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):  # SIGKILL has no handler
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.raise_signal(number)
    os._exit(128 + number)  # the first process of a container cannot kill itself
