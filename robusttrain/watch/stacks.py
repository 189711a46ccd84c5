"""Find the user's own line in a stack dump."""

import inspect
import itertools
import os
import re
import sysconfig
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

_PACKAGE = str(Path(__file__).resolve().parents[1]) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_OTHER_PYTHON = re.compile(r"/lib(64)?/python3\.\d+t?/")  # of a job in another environment
_MOST_PLACES = 5
_FRAME = re.compile(r'^ +File "(.*)", line (\d+|\?+) in (.*)$', re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")
_DEBUGGER = re.compile(r"/(bdb|pdb|pydevd\w*)\.py$|/(debugpy|_pydevd_bundle|ipdb|pudb)/")
_DEBUGGER_WAITS = ("interaction", "cmdloop", "do_wait_suspend", "_do_wait_suspend")
_COMPILER = re.compile(
    r"/torch/(_dynamo/convert_frame|_inductor/(compile_fx|codecache|async_compile)"
    r"|utils/cpp_extension)\.py$|/triton/(compiler/|runtime/autotuner)"
)


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        inside = self.file.startswith(os.getcwd() + os.sep) and "site-packages" not in self.file
        name = os.path.relpath(self.file) if inside else self.file.split("site-packages/")[-1]
        return f"in {self.function} at {name}:{self.line}"


Stack = list[Frame]  # innermost frame first


def threads_in(dump: str) -> list[Stack]:
    """The stacks of a faulthandler dump. The main thread's is the last."""
    blocks = re.split(r"(?m)^(?:Current thread 0x|Thread 0x|Stack \().*$", dump)[1:]
    return [
        [
            Frame(_unescape(file), int(line) if line.isdigit() else 0, _unescape(function))
            for file, line, function in _FRAME.findall(block)
        ]
        for block in blocks
    ]


def working_stack(dump: str) -> Stack:
    return working_thread(threads_in(dump))


def working_thread(threads: list[Stack]) -> Stack:
    """The main thread's frames. The other threads are idle helpers."""
    if not threads:
        return []
    main = threads[-1]
    if in_autograd_engine(main):
        # On a GPU the backward pass runs on autograd's thread, the only one not started by Python.
        begun_outside = [t for t in threads[:-1] if t and t[-1].function != "_bootstrap"]
        return begun_outside[0] + main if begun_outside else main
    return main


def in_autograd_engine(stack: Stack) -> bool:
    """Whether the innermost frame has handed over to the backward pass, which is C++."""
    is_autograd = bool(stack) and "/torch/autograd/" in stack[0].file
    return is_autograd and stack[0].function in ("_engine_run_backward", "backward")


def from_summary(frames: Iterable[traceback.FrameSummary]) -> Stack:
    return [Frame(frame.filename, frame.lineno or 0, frame.name) for frame in frames][::-1]


def user_frames(stack: Stack) -> Stack:
    """The frames of the user's code that the trainer called, else those of a library's."""
    stack = outside_operators(stack)
    ours = [depth for depth, frame in enumerate(stack) if _is_framework(frame.file)]
    called = stack[: ours[-1]] if ours else stack
    outside = [f for f in called if not _is_framework(f.file) and not _is_torch_or_stdlib(f.file)]
    own = [f for f in outside if "-packages/" not in f.file and not f.file.startswith(_PACKAGE)]
    return own or outside


def place(stack: Stack) -> str:
    return str(next(iter(user_frames(stack)), ""))


def places(stack: Stack, most: int = _MOST_PLACES) -> str:
    """Like `place`, with the lines that led there."""
    return ", called ".join(map(str, user_frames(stack)[:most]))


def place_of_error(error: BaseException) -> str:
    return place(from_summary(traceback.extract_tb(error.__traceback__)))


def place_of_function(function: Callable[..., object]) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return str(Frame(code.co_filename, code.co_firstlineno, code.co_name)) if code else ""


def stray_collective(stack: Stack) -> str:
    """The torch.distributed call that the user's own code is blocked in, if any."""
    name = ""
    for frame in outside_operators(stack):
        if frame.file.endswith("distributed/distributed_c10d.py"):
            name = frame.function
        elif not _is_torch_or_stdlib(frame.file):
            return "" if _is_framework(frame.file) else name
    return ""


def in_debugger(stack: Stack) -> bool:
    return any(_DEBUGGER.search(f.file) and f.function in _DEBUGGER_WAITS for f in stack)


def in_compiler(stack: Stack) -> bool:
    return any(_COMPILER.search(frame.file) for frame in stack)


def in_hook(stack: Stack) -> bool:
    """Whether the trainer has called one of the user's `on_...` methods."""
    return any(
        frame.function.startswith("on_") and _is_framework(caller.file)
        for frame, caller in itertools.pairwise(stack)
    )


def outside_operators(stack: Stack) -> Stack:
    """Without the inside of an operator that is written in Python, as under a dispatch mode."""
    inside = [depth for depth, frame in enumerate(stack) if frame.function == "__torch_dispatch__"]
    return stack[inside[-1] + 1 :] if inside else stack


def _is_framework(file: str) -> bool:
    inside = file.removeprefix(_PACKAGE)
    return inside != file and not inside.startswith(("recipes", "vision"))


def is_stdlib(file: str) -> bool:
    standard = file.startswith(_STANDARD_LIBRARY) or bool(_OTHER_PYTHON.search(file))
    return (standard and "-packages/" not in file) or file.startswith("<frozen")


def _is_torch_or_stdlib(file: str) -> bool:
    return is_stdlib(file) or "-packages/torch/" in file


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int("".join(match.groups("")), 16)), text)
