"""Tell from the source whether a thread that keeps waking up is getting anywhere."""

import ast
import enum
import functools
import linecache
import re

from robusttrain.watch.stacks import Frame, Stack, is_stdlib, user_frames

_TIMED_WAIT = re.compile(r"\b(sleep|wait|select|poll|acquire|lock)\(")
_TALK = re.compile(r"\b(print|sleep|debug|info|warning|flush|format|time)$")
_CLOCK = re.compile(r"\b(time|monotonic|perf_counter|now)\(")
_WAYS_OUT = (ast.Break, ast.Return, ast.Raise, ast.Yield, ast.YieldFrom, ast.Await)


class Looping(enum.Enum):
    ADVANCING = "advancing"  # or unknown
    POLLING = "polling"  # it sleeps until something else changes
    IDLING = "idling"  # the same, and it does nothing else but say so
    SPINNING = "spinning"  # it computes in a loop that it cannot leave by itself


def looping(stack: Stack) -> Looping:
    """Of the innermost loop. A `for` loop ends by itself, as does a `while` loop that counts."""
    for frame in stack:
        if loop := _loop_around(frame):
            statement, is_in_try = loop
            if not isinstance(statement, ast.While) or _counts(statement):
                return Looping.ADVANCING
            if _only_sleeps_and_talks(statement):
                return Looping.IDLING
            if _TIMED_WAIT.search(source_line(stack[0])):
                return Looping.POLLING
            is_stuck = frame is stack[0] and _is_endless(statement, is_in_try)
            return Looping.SPINNING if is_stuck else Looping.ADVANCING
        if not is_stdlib(frame.file):  # a loop further out, such as a pool's, hands out the work
            break
    return Looping.ADVANCING


def is_retrying(stack: Stack) -> bool:
    """Whether it is in a `while` loop that catches errors and does not count its tries."""
    for frame in user_frames(stack):
        loop, _ = _loop_around(frame) or (None, False)
        if isinstance(loop, ast.While) and not _counts(loop):
            return any(isinstance(statement, ast.Try) for statement in loop.body)
        if frame.function == "__getitem__":
            break
    return False


def source_line(frame: Frame) -> str:
    return linecache.getline(frame.file, frame.line)


def _loop_around(frame: Frame) -> tuple[ast.AST, bool] | None:
    """The innermost loop of the frame's own function, and whether an exception can end it."""
    node, found, is_in_try = _parsed(frame.file), None, False
    while node:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            found, is_in_try = None, False
        elif isinstance(node, ast.Try | ast.With):
            is_in_try = True
        elif isinstance(node, ast.While | ast.For | ast.ListComp | ast.DictComp | ast.GeneratorExp):
            found = node, is_in_try
        node = next((one for one in ast.iter_child_nodes(node) if _holds(one, frame.line)), None)
    return found


def _holds(node: ast.AST, line: int) -> bool:
    return getattr(node, "lineno", line + 1) <= line <= getattr(node, "end_lineno", 0)


@functools.lru_cache(maxsize=64)
def _parsed(file: str) -> ast.AST | None:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError, RecursionError):
        return None


def _counts(loop: ast.While) -> bool:
    """Whether it has a deadline, or its body steps or empties something that its test reads."""
    tested = {ast.unparse(one) for one in ast.walk(loop.test) if isinstance(one, ast.expr)}
    for node in (node for statement in loop.body for node in ast.walk(statement)):
        if isinstance(node, ast.AugAssign) and ast.unparse(node.target) in tested:
            return True
        is_pop = isinstance(node, ast.Attribute) and node.attr.startswith("pop")
        if is_pop and ast.unparse(node.value) in tested:  # type: ignore[attr-defined]
            return True
    return bool(_CLOCK.search(ast.unparse(loop.test)))


def _only_sleeps_and_talks(loop: ast.While) -> bool:
    inside = (node for statement in loop.body for node in ast.walk(statement))
    called = [ast.unparse(node.func) for node in inside if isinstance(node, ast.Call)]
    return any(name.endswith("sleep") for name in called) and all(map(_TALK.search, called))


def _is_endless(loop: ast.While, is_in_try: bool) -> bool:
    inside = [node for statement in loop.body for node in ast.walk(statement)]
    if any(isinstance(node, _WAYS_OUT) for node in inside) or "exit(" in ast.unparse(loop):
        return False
    if isinstance(loop.test, ast.Constant):
        return not is_in_try or not any(isinstance(node, ast.Call) for node in inside)
    return all(isinstance(statement, ast.Pass | ast.Continue) for statement in loop.body)
