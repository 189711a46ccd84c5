"""Start processes by forking an idle parent that has already imported torch.

Forking a process that is training is unsafe (threads, CUDA, held locks), and a new interpreter
takes seconds. A fork server only imports, forks and reaps. When its owner dies, it
ends its children, so that no process is left behind.
"""

import contextlib
import ctypes
import gc
import importlib
import multiprocessing.spawn
import os
import pickle
import select
import shutil
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from robusttrain.process import descendants
from robusttrain.process.forks import exit_as_python_would, flush_streams, fork_helper
from robusttrain.process.signals import STOP_SIGNALS, ignore_stop_signals
from robusttrain.process.tending import continue_until_exit
from robusttrain.rundir import console

CAN_FORK = sys.platform == "linux"
_NUMBER = struct.Struct("q")
_PR_SET_PDEATHSIG = 1
_MAX_REQUEST = 2**17

Target = Callable[[Connection], object]


def die_with_parent(number: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)


def run_python(code: str, **options: Any) -> subprocess.Popen[bytes]:
    """A new interpreter on this one's import path, with stop signals blocked until it is ready."""
    command = [sys.executable, "-c", f"import sys; sys.path[:] = {sys.path!r}; {code}"]
    if not hasattr(signal, "pthread_sigmask"):
        return subprocess.Popen(command, **options)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        return subprocess.Popen(command, **options)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def script_of(main: ModuleType) -> dict[str, Any]:
    """What `multiprocessing.spawn.prepare` needs to import the running script elsewhere."""
    spec = getattr(main, "__spec__", None)
    if spec and not spec.name.endswith("__main__"):
        return {"init_main_from_name": spec.name, "sys_argv": sys.argv}
    return {"init_main_from_path": os.path.abspath(main.__file__ or ""), "sys_argv": sys.argv}


class Child:
    """A forked process. The server sends its pid, then its exit status, through a pipe."""

    def __init__(self, channel: Connection, reports: int) -> None:
        self.channel = channel
        self.sentinel = reports
        self._pid = 0
        self._status: int | None = None

    @property
    def pid(self) -> int:
        """0 until the server has forked it."""
        if not self._pid:
            self.poll()
        return self._pid

    def poll(self, timeout: float = 0) -> int | None:
        """The exit status, negative for a signal; None while it runs."""
        waiter = select.poll()
        waiter.register(self.sentinel, select.POLLIN)
        while self._status is None and waiter.poll(timeout * 1000):
            report = os.read(self.sentinel, _NUMBER.size)
            if not report:  # the server was killed, and its children die with it
                self._status = -signal.SIGKILL
            elif self._pid:
                self._status = _NUMBER.unpack(report)[0]
            else:
                self._pid = _NUMBER.unpack(report)[0]
        return self._status

    def kill(self) -> None:
        if self.poll() is None and self._pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        descendants.end_branch(self._pid)
        self.channel.close()
        os.close(self.sentinel)


class SpawnedChild(Child):
    """The same, where forking is not safe."""

    def __init__(self, target: Target) -> None:
        context = multiprocessing.get_context("spawn")
        self.channel, theirs = context.Pipe()
        self.process = context.Process(target=target, args=(theirs,))
        self.process.start()
        theirs.close()
        self.sentinel, self._pid = self.process.sentinel, self.process.pid or 0

    def poll(self, timeout: float = 0) -> int | None:
        self.process.join(timeout)
        return self.process.exitcode

    def kill(self) -> None:
        self.process.kill()

    def close(self) -> None:
        self.kill()
        self.channel.close()


class ForkServer:
    """Started as a new interpreter on first use, unless `fork_now` is called before."""

    def __init__(
        self,
        preload: Iterable[str] = (),
        grace: float = 0.0,
        keep_open: Iterable[int] = (),
        environment: dict[str, str] | None = None,
    ) -> None:
        self._keep_open = list(keep_open)  # in the server, which outlives its children
        self._arguments = list(preload), grace, self._keep_open
        self._environment = environment or {}
        self._control: socket.socket | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self.pid = 0
        self.shares_modules = False  # whether its children know this process's __main__

    def fork_now(self) -> "ForkServer":
        """Fork the server from this process. Call it before any thread, device or group starts."""
        if CAN_FORK:
            self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            self.pid = fork_helper()
            if self.pid == 0:
                self._control.close()
                serve(theirs.detach(), *self._arguments)
            theirs.close()
            self.shares_modules = True
            self._tend()
        return self

    def open(self) -> None:
        if self._control or not CAN_FORK:
            return
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = run_python(
                f"from {__name__} import serve; serve({theirs.fileno()}, *{self._arguments!r})",
                pass_fds=[theirs.fileno(), *self._keep_open],
                env={**os.environ, **self._environment},
            )
        self.pid = self._process.pid
        self._tend()
        main = sys.modules["__main__"]
        if self.shares_modules and main.__name__ == "__mp_main__":
            # It replaces a fork of a rank, which had imported the user's script.
            self._request(script_of(main), [])

    def preload(self, modules: Iterable[str]) -> None:
        """Import these before the next fork."""
        if CAN_FORK:
            self._request(list(modules), [])

    def remove_if_orphaned(self, folder: Path) -> None:
        """If this process is killed, remove `folder` once the children have ended."""
        if CAN_FORK:
            self._request(folder, [])

    def start(self, target: Target) -> Child:
        if not CAN_FORK:
            return SpawnedChild(target)
        ours, theirs = multiprocessing.Pipe()
        reports, reporter = os.pipe()
        with theirs:
            self._request(target, [theirs.fileno(), reporter])
        os.close(reporter)
        return Child(ours, reports)

    def close(self) -> None:
        """End the server, and with it any children that are left."""
        if self._control:
            self._control.close()
            self._control = None
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(self.pid, signal.SIGKILL)
                self._process.wait() if self._process else os.waitpid(self.pid, 0)

    def _tend(self) -> None:
        arguments = self.pid, "A fork server"
        threading.Thread(target=continue_until_exit, args=arguments, daemon=True).start()

    def _request(self, request: object, descriptors: list[int]) -> None:
        for is_last_try in (False, True):
            self.open()
            assert self._control
            try:
                socket.send_fds(self._control, [pickle.dumps(request)], descriptors)
                return
            except OSError:  # it was killed
                if is_last_try:
                    raise
                console.warn(f"A fork server (process {self.pid}) was killed. Starting another.")
                self.close()


def serve(descriptor: int, preload: list[str], grace: float, keep_open: list[int]) -> NoReturn:
    try:
        ignore_stop_signals()
        control = socket.socket(fileno=descriptor)
        _Server(control, keep_open).run(preload, grace)
    except BaseException:
        traceback.print_exc()
    os._exit(0)


class _Server:
    def __init__(self, control: socket.socket, keep_open: list[int]) -> None:
        self.control, self.keep_open = control, keep_open
        self.reporters: dict[int, int] = {}
        self.scratch: Path | None = None
        self.wake, self.waker = os.pipe()
        os.set_blocking(self.waker, False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self.waker, warn_on_full_buffer=False)

    def run(self, preload: list[str], grace: float) -> None:
        _import_all(preload)
        waiter = select.poll()
        waiter.register(self.control, select.POLLIN)
        waiter.register(self.wake, select.POLLIN)
        while True:
            ready = dict(waiter.poll())
            if self.wake in ready:
                os.read(self.wake, 4096)
                self.reap()
            if ready.get(self.control.fileno(), 0) & select.POLLHUP:
                break
            if self.control.fileno() in ready:
                request, descriptors, *_ = socket.recv_fds(self.control, _MAX_REQUEST, 2)
                if descriptors:
                    self.fork(request, *descriptors)
                elif request:
                    self.prepare(pickle.loads(request))
        for number, timeout in ((signal.SIGTERM, grace), (signal.SIGKILL, 5.0)):
            for pid in self.reporters:
                os.kill(pid, number)
                os.kill(pid, signal.SIGCONT)
            deadline = time.monotonic() + timeout
            while self.reporters and time.monotonic() < deadline:
                time.sleep(0.02)
                self.reap()
        if self.scratch:
            shutil.rmtree(self.scratch, ignore_errors=True)

    def prepare(self, request: Path | dict[str, Any] | list[str]) -> None:
        if isinstance(request, Path):
            self.scratch = request
        elif isinstance(request, dict):
            with contextlib.suppress(Exception):  # the child that needs it will report the error
                multiprocessing.spawn.prepare(request)
        else:
            _import_all(request)

    def fork(self, request: bytes, channel: int, reporter: int) -> None:
        parent = os.getpid()
        pid = fork_helper()
        if pid == 0:
            self.become_child(request, channel, reporter, parent)
        os.close(channel)
        self.reporters[pid] = reporter
        _report(reporter, pid)

    def become_child(self, request: bytes, channel: int, reporter: int, parent: int) -> NoReturn:
        status = 1
        try:
            die_with_parent(signal.SIGKILL)
            descendants.begin_branch()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            self.control.close()
            own = self.wake, self.waker, reporter, *self.reporters.values(), *self.keep_open
            for descriptor in own:
                os.close(descriptor)
            if os.getppid() == parent:
                pickle.loads(request)(Connection(channel))
                status = 0
        except BaseException as error:
            exit_as_python_would(error)
        finally:
            flush_streams()
            os._exit(status)

    def reap(self) -> None:
        for pid in list(self.reporters):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                reporter = self.reporters.pop(pid)
                _report(reporter, os.waitstatus_to_exitcode(status))
                os.close(reporter)


def _import_all(modules: list[str]) -> None:
    # Garbage collection frees nothing during imports, and in a child it would copy shared pages.
    gc.disable()
    for name in modules:
        with contextlib.suppress(Exception):  # the child that needs it will report the error
            importlib.import_module(name)
    gc.freeze()
    gc.enable()


def _report(reporter: int, number: int) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(reporter, _NUMBER.pack(number))
