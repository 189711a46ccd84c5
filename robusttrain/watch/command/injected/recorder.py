"""Publish what one process of a watched job does, in files that outlive it.

    NAME.events    JSON lines: who it is, its call sites, its error, and how its children ended
    NAME.state     counters in shared memory
    NAME.calls     a ring of its latest collectives, in shared memory
    NAME.snapshot  its threads' stacks, written on request
    NAME.stack     faulthandler's dumps: after a crash, or when C code holds the GIL

Nothing here may raise into the job, block it, or keep its objects alive.
"""

from __future__ import annotations

import _thread
import atexit
import contextlib
import faulthandler
import functools
import importlib
import json
import mmap
import os
import signal
import sys
import time

TYPE_CHECKING = False  # importing `typing` would slow down the start of every process
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType, ModuleType
    from typing import Any

# The counters of NAME.state
COUNTERS = range(10)
MOVED_AT, STEPS, BATCH, PASS_LENGTH, FETCHING, SAMPLE = COUNTERS[:6]
SECTION, DDP_GROUP, ASKED, ANSWERED = COUNTERS[6:]
NO_SAMPLE, STREAM_SAMPLE = -1, -2  # as in the heartbeat
# Ignored by default, so it cannot kill a process that has lost the handler.
DUMP_SIGNAL = getattr(signal, "SIGURG", 0)
# The clock by which the kernel dates the start of a thread
now = functools.partial(time.clock_gettime_ns, getattr(time, "CLOCK_BOOTTIME", 0))
_POLL_SECONDS = 0.2
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "SLURM_PROCID")
_MOST_FRAMES = 200

_inherited: list[Any] = []  # closing these in a fork could close a descriptor that the job reuses


class JobRecorder:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.describe_torch: Callable[[], dict[str, Any]] = dict
        self.dumps = 0
        self.dumps_file: tuple[Any, ...] = ()
        self.register()
        if self.dumps and not faulthandler.is_enabled():
            faulthandler.enable(self.dumps)

    def register(self) -> None:
        """At the start, and again in each fork."""
        self.state: Any = [0] * len(COUNTERS)  # if the files cannot be made, nobody reads it
        self.path = os.path.join(self.folder, f"{os.getpid()}-{time.time_ns()}")
        self.main_thread = _thread.get_ident()
        self.is_complete = True
        self.serving, self.keep_serving = _thread.allocate_lock(), _thread.allocate_lock()
        self.keep_serving.acquire()
        self.variables: dict[str, str] = {}
        self.reported = id(getattr(sys, "last_value", None))
        with contextlib.suppress(Exception):
            self.state = memoryview(self.share("state", 8 * len(COUNTERS))).cast("q")
            self.state[SAMPLE] = NO_SAMPLE
            self._open_dumps()
            self.post("start", lineage=_lineage(), cwd=os.getcwd(), torch="torch" in sys.modules)
            self.post_changes()

    def _open_dumps(self) -> None:
        dumps = os.open(self.path + ".stack", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        before, self.dumps_file = self.dumps_file, os.fstat(dumps)[1:3]
        if not self.dumps:
            self.dumps = dumps
            faulthandler.register(DUMP_SIGNAL, dumps, all_threads=False)
            return
        # In a fork, faulthandler keeps the job's settings, and our descriptor gets the new file.
        with contextlib.suppress(OSError):
            if os.fstat(self.dumps)[1:3] == before:  # unless the job has closed and reused it
                os.dup2(dumps, self.dumps, inheritable=False)
        if dumps != self.dumps:
            os.close(dumps)

    def share(self, suffix: str, size: int) -> mmap.mmap:
        with open(f"{self.path}.{suffix}", "w+b") as file:
            file.write(bytes(size))  # not sparse: writing a hole on a full disk raises SIGBUS
            file.flush()
            _inherited.append(mmap.mmap(file.fileno(), size))
        return _inherited[-1]

    def post(self, kind: str, **facts: Any) -> None:
        with contextlib.suppress(Exception), open(self.path + ".events", "ab", 0) as file:
            file.write(json.dumps(dict(facts, kind=kind, at=time.time())).encode() + b"\n")

    def post_error(self, error: BaseException | None) -> None:
        while isinstance(error, SystemExit):
            error = error.__context__
        if error is not None and id(error) != self.reported:
            self.reported = id(error)
            with contextlib.suppress(Exception):
                self.post("error", chain=describe_error(error))

    def post_changes(self) -> None:
        self.post_error(getattr(sys, "last_value", None))  # Python sets it for an uncaught error
        variables = {name: os.environ[name] for name in _RANK_VARIABLES if name in os.environ}
        if variables != self.variables:
            self.variables = variables
            self.post("variables", **variables)

    def finish(self) -> None:
        self.post_changes()
        self.post("finish")
        # A thread that wakes up while Python shuts down can abort the process.
        self.keep_serving.release()
        self.serving.acquire(timeout=1)

    def serve(self) -> None:
        """Start the thread that answers the watcher. `threading` does not list it."""
        if self.serving.acquire(blocking=False):
            with contextlib.suppress(RuntimeError):
                _thread.start_new_thread(self._serve, ())

    def _serve(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are for the job
        self.post("serving", thread=_thread.get_native_id())
        while not self.keep_serving.acquire(timeout=_POLL_SECONDS):
            with contextlib.suppress(Exception):
                self.post_changes()
                asked = self.state[ASKED]
                if asked != self.state[ANSWERED]:
                    snapshot = dict(self.describe_torch(), threads=self._describe_threads())
                    with open(self.path + ".snapshot", "w") as file:
                        json.dump(snapshot, file)
                    self.state[ANSWERED] = asked
        self.serving.release()

    def _describe_threads(self) -> list[dict[str, Any]]:
        """The main thread comes last, as in faulthandler's dumps."""
        threading = sys.modules.get("threading")
        known = {thread.ident: thread for thread in threading.enumerate()} if threading else {}
        frames = sys._current_frames()
        del frames[_thread.get_ident()]
        threads = []
        for ident in sorted(frames, key=lambda ident: ident == self.main_thread):
            thread, is_main = known.get(ident), ident == self.main_thread
            threads.append(
                {
                    "name": getattr(thread, "name", ""),
                    "id": os.getpid() if is_main else getattr(thread, "native_id", None),
                    "daemon": getattr(thread, "daemon", True),
                    "stack": describe_stack(frames[ident]),
                    "file": _file_being_read(frames[ident]),
                }
            )
        return threads


def _lineage() -> list[int]:
    """The nearest ancestors: a shell often stands between two Python processes."""
    lineage = [os.getppid()]
    with contextlib.suppress(OSError):
        while len(lineage) < 4:
            with open(f"/proc/{lineage[-1]}/stat", "rb") as file:
                lineage.append(int(file.read().rpartition(b")")[2].split()[1]))
    return lineage


def describe_stack(frame: FrameType | None) -> list[tuple[str, int, str]]:
    stack: list[tuple[str, int, str]] = []
    while frame and len(stack) < _MOST_FRAMES:
        stack.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return stack


def describe_error(error: BaseException | None) -> list[dict[str, Any]]:
    """The error, and then those during whose handling it was raised."""
    chain: list[dict[str, Any]] = []
    while error is not None and len(chain) < 5:
        stack, entry = [], error.__traceback__
        while entry:
            code = entry.tb_frame.f_code
            stack.append((code.co_filename, entry.tb_lineno or 0, code.co_name))
            entry = entry.tb_next
        text = str(error)[:20000]
        chain.append(
            {"name": type(error).__name__, "text": text, "stack": stack[::-1][:_MOST_FRAMES]}
        )
        error = error.__cause__ or error.__context__
    return chain


def _file_being_read(frame: FrameType | None) -> str:
    """The innermost path among the variables of a dataset's `__getitem__` and what it has called.

    Reading a frame's variables keeps them alive until it returns, and undoes a debugger's edits. So
    no other frames are read.
    """
    inside = []
    while frame and not frame.f_trace:
        if frame.f_code.co_filename.endswith("data/_utils/fetch.py"):
            break
        inside.append(frame)
        frame = frame.f_back
    else:
        return ""
    for called in inside:
        if called.f_code.co_name != "<module>":
            for value in list(called.f_locals.values()):
                is_path = type(value) is str or type(value).__name__ == "PosixPath"
                if is_path and _looks_like_a_file(str(value)):
                    return str(value)
    return ""


def _looks_like_a_file(text: str) -> bool:
    """By the name alone: the disk may be what is stuck."""
    stem, _, suffix = text.rpartition(".")
    is_name = bool(stem) and len(text) < 256 and "\n" not in text and "%" not in text
    return is_name and 1 < len(suffix) < 6 and suffix.isalnum() and not suffix.isdigit()


class AfterImport:
    """An import hook, so that a process pays only for the modules that it imports itself."""

    def __init__(self, hooks: dict[str, Callable[[ModuleType], None]]) -> None:
        self.hooks = hooks
        self._catch_up()
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.hooks:
            self._catch_up()
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                break
        else:
            return None
        loader: Any = spec.loader
        with contextlib.suppress(AttributeError):
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                self._run(module)

            loader.exec_module = exec_module
        return spec

    def _catch_up(self) -> None:
        """For a module that was imported before us, or through another hook."""
        for name in list(self.hooks):
            module = sys.modules.get(name)
            if module and not getattr(getattr(module, "__spec__", None), "_initializing", True):
                self._run(module)

    def _run(self, module: ModuleType) -> None:
        with contextlib.suppress(Exception):
            self.hooks.pop(module.__name__)(module)


def home_mark() -> str:
    """A process on another machine, or in another PID namespace, may see the folder too."""
    return f"{os.uname().nodename}-{os.stat('/proc/self/ns/pid').st_ino}.home"


def start(folder: str) -> None:
    try:
        os.stat(os.path.join(folder, home_mark()))
    except OSError:
        return
    recorder = JobRecorder(folder)
    os.register_at_fork(after_in_child=recorder.register)
    atexit.register(recorder.finish)
    _follow_exits(recorder)
    recorder.serve()

    def load(name: str) -> Any:
        return importlib.import_module(f"{__package__}.{name}")

    def hook_torch(torch: Any) -> None:
        load("torch_hooks").install(sys.modules[__name__], load("loader_hooks"), recorder, torch)

    def hide_hooks(eval_frame: Any) -> None:
        load("torch_hooks").hide_from_compiler(eval_frame, load("loader_hooks"))

    AfterImport(
        {
            "multiprocessing.process": lambda module: _follow_targets(recorder, module.BaseProcess),
            "torch": hook_torch,
            "torch._dynamo.eval_frame": hide_hooks,
        }
    )


class Builtin:
    """Stands in for a built-in function: it pickles by name, and never becomes a method."""

    def __init__(self, module: ModuleType, name: str, call: Callable[..., Any]) -> None:
        functools.update_wrapper(self, getattr(module, name))
        self.__module__, self.name, self.call = module.__name__, name, call
        setattr(module, name, self)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.call(*arguments, **options)

    def __reduce__(self) -> str:
        return self.name


def _follow_exits(recorder: JobRecorder) -> None:
    """Only a process's parent learns its exit status, and only the process itself knows why."""
    waitpid, sys_exit, os_exit = os.waitpid, sys.exit, os._exit

    def noted_waitpid(pid: int, options: int) -> tuple[int, int]:
        child, status = waitpid(pid, options)
        with contextlib.suppress(Exception):  # such as when Python is shutting down
            if child and (os.WIFEXITED(status) or os.WIFSIGNALED(status)):
                code = os.WEXITSTATUS(status) if os.WIFEXITED(status) else -os.WTERMSIG(status)
                recorder.post("reaped", pid=child, status=code)
        return child, status

    def note_exit(status: Any) -> None:
        with contextlib.suppress(Exception):
            if status:
                recorder.post_error(sys.exc_info()[1])
            recorder.post("exit", stack=describe_stack(sys._getframe(1)))

    def noted_sys_exit(*status: Any) -> None:
        note_exit(status and status[0])
        sys_exit(*status)

    def noted_os_exit(status: int) -> None:
        note_exit(status)
        recorder.post("reaped", pid=os.getpid(), status=status)
        os_exit(status)

    Builtin(os, "waitpid", noted_waitpid)
    Builtin(os, "_exit", noted_os_exit)
    Builtin(sys, "exit", noted_sys_exit)


def _follow_targets(recorder: JobRecorder, process_class: Any) -> None:
    """`multiprocessing` starts the ranks of `mp.spawn`, and the loader's workers."""
    run = process_class.run

    @functools.wraps(run)
    def noted_run(self: Any) -> Any:
        target = (
            f"{getattr(self._target, '__module__', '')}.{getattr(self._target, '__name__', '')}"
        )
        if target == "torch.multiprocessing.spawn._wrap":
            recorder.post("spawned", index=self._args[1])
        elif target.endswith("._worker_loop"):
            recorder.post("worker", owner=self._parent_pid)
        recorder.serve()
        try:
            return run(self)
        except BaseException as error:
            recorder.post_error(error)
            raise
        finally:
            recorder.post("finish")  # a fork exits without `atexit`

    process_class.run = noted_run
