"""Make `subprocess.Popen` fork from a warm server where it would start a new Python."""

import contextlib
import ctypes
import inspect
import os
import pickle
import socket
import subprocess
import sys
import threading

from . import request as requests

TAG = "JOB_TAG"
TAG_LENGTH = 16
_PR_SET_CHILD_SUBREAPER = 36
_PIPE_ENDS = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")

_execute_cold = getattr(subprocess.Popen, "_execute_child", None)
_servers = {}  # by their start-up settings
_is_on = False
_takes_every_launch = False


class Server:
    """The caller's end of a server. The server exits when this end is closed."""

    def __init__(self, control, process=None):
        self.control = control
        self.process = process
        self.lock = threading.Lock()

    def fork(self, request):
        """The pid of a new child of this process."""
        answer, theirs = os.pipe()
        with self.lock, _adopting_orphans(), open(answer, "rb") as pipe:
            try:
                descriptors = [theirs, *request.descriptors.values()]
                socket.send_fds(self.control, [pickle.dumps(request)], descriptors)
            finally:
                os.close(theirs)
            pid = pipe.read()
        if not pid:
            raise RuntimeError("The warm server failed: see standard error, or run with --cold.")
        return int(pid)

    def close(self):
        self.control.close()
        if self.process:
            self.process.kill()
            self.process.wait()


def turn_on():
    """From now on, the product's own launches use a server if one is running."""
    global _is_on
    if sys.platform == "linux" and _set_subreaper(False):
        _is_on = True
        subprocess.Popen._execute_child = _execute_child


def take_every_launch(control, settings):
    """In a forked process: start every Python through `control`."""
    global _takes_every_launch
    _servers[settings] = Server(control)
    _takes_every_launch = True
    turn_on()


def launch_only_on_request():
    """In a forked process that runs tests, some of which need a new interpreter."""
    global _takes_every_launch
    _takes_every_launch = False


@contextlib.contextmanager
def warm(environment=os.environ, optional=()):
    """Fork each Python that this block starts, if it has the start-up settings of `environment`.

    If that needs a new server, it also imports those modules of `optional` that are installed.
    """
    global _takes_every_launch
    settings = requests.start_up_settings(environment)
    if _is_on and settings not in _servers:
        _servers[settings] = _start_server(environment, optional)
    before, _takes_every_launch = _takes_every_launch, True
    try:
        yield
    finally:
        _takes_every_launch = before


@contextlib.contextmanager
def cold():
    """Every Python that this block starts is a new interpreter, also inside `warm()`."""
    global _is_on
    before, _is_on = _is_on, False
    try:
        yield
    finally:
        _is_on = before


def close_servers():
    while _servers:
        _servers.popitem()[1].close()


def _start_server(environment, optional):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    own = {TAG: "-" * TAG_LENGTH, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}  # CUDA must not start
    code = f"from warm.server import main; main({theirs.fileno()}, {optional!r})"
    with theirs, cold():
        process = subprocess.Popen(
            [sys.executable, "-c", code],
            env={**environment, **own},
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
        )
    return Server(ours, process)


def _execute_child(popen, *arguments):
    call = inspect.signature(_execute_cold).bind(popen, *arguments).arguments
    caller = sys._getframe(2).f_globals.get("__name__", "")  # of `Popen()`
    is_wanted = _is_on and (_takes_every_launch or caller.startswith("robusttrain."))
    request = is_wanted and requests.from_popen(call)
    server = request and _servers.get(requests.start_up_settings(request.environment))
    if not server:
        return _execute_cold(popen, *arguments)
    popen.pid = server.fork(request)
    popen._child_created = True
    popen._close_pipe_fds(*(call[name] for name in _PIPE_ENDS))


@contextlib.contextmanager
def _adopting_orphans():
    """The server forks twice and the middle process exits, so the new one becomes our child."""
    _set_subreaper(True)
    try:
        yield
    finally:
        _set_subreaper(False)


def _set_subreaper(is_on):
    return ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, int(is_on), 0, 0, 0) == 0


def _forget_servers():
    """A fork of the caller is not an ancestor of the servers, and so cannot adopt from them."""
    while _servers:
        _servers.popitem()[1].control.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_servers)
