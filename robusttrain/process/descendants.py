"""Find the processes that descend from a rank, and end them when it ends, even by SIGKILL.

A daemon leaves its parent, its session and perhaps its environment, but it keeps its resource
limits. So descendants are marked by a number in RLIMIT_LOCKS, which Linux has not enforced since
2.4. The reaper, a small process that runs this file, kills the marked ones after the rank's death.
It starts quickly because this file imports only the standard library.
"""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Iterator

if sys.platform == "linux":
    import resource

_RLIMIT_LOCKS = 10
# A mark is three numbers: a random one, the reaper's process group, and a loader worker's pid or 0.
_PIDS = 2**22
_LEAST_RANDOM = 2**17
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 1.0


@contextlib.contextmanager
def ended_with_this_process() -> Iterator[bool]:
    """Processes that start in this block do not outlive this one. Yields whether that holds."""
    if sys.platform != "linux":
        yield False
        return
    before = resource.getrlimit(_RLIMIT_LOCKS)
    with contextlib.suppress(OSError):
        command = [sys.executable, "-I", "-S", __file__, str(os.getpid())]
        blocked = signal.valid_signals()  # a scheduler signals every process of the job
        reaper = os.posix_spawn(
            sys.executable, command, os.environ, setpgroup=0, setsigmask=blocked
        )
        os.waitpid(reaper, 0)
    try:
        yield resource.getrlimit(_RLIMIT_LOCKS) != before
    finally:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(_RLIMIT_LOCKS, before)


def leave_process_group() -> None:
    """Move out of reach of Ctrl-C and of other signals to the rank's whole group.

    It joins the reaper's group: the leader of a new one could not call `setsid`.
    """
    if mark := _mark_of(0):
        with contextlib.suppress(OSError):
            os.setpgid(0, mark // _PIDS % _PIDS)
            for number in (signal.SIGTTIN, signal.SIGTTOU):  # or using the terminal would stop it
                signal.signal(number, signal.SIG_IGN)


def begin_branch() -> None:
    """In a loader worker: let `end_branch` find what this process starts."""
    if mark := _mark_of(0):
        _set_mark(0, mark - mark % _PIDS + os.getpid())


def end_branch(pid: int) -> None:
    if pid and (mark := _mark_of(0)):
        branch = mark - mark % _PIDS + pid
        _kill_all(range(branch, branch + 1))


def exempt_this_process() -> None:
    """For a helper that must outlive the rank that started it."""
    if _mark_of(0):
        _set_mark(0, resource.RLIM_INFINITY)


def _mark_of(pid: int) -> int:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            limit = resource.prlimit(pid, _RLIMIT_LOCKS)[0]
            return limit if limit >= _LEAST_RANDOM * _PIDS**2 else 0
    return 0


def _set_mark(pid: int, mark: int) -> None:
    resource.prlimit(pid, _RLIMIT_LOCKS, (mark, resource.RLIM_INFINITY))


def _is_alive(pid: int) -> bool:
    with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()[0] not in b"ZX"
    return False


def _marked(marks: range) -> set[int]:
    pids = (int(name) for name in os.listdir("/proc") if name.isdigit())
    return {pid for pid in pids if _mark_of(pid) in marks and _is_alive(pid)}


def _send(pids: set[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def _kill_all(marks: range) -> None:
    killed: set[int] = set()
    while found := _marked(marks) - killed:  # one of them may have forked meanwhile
        _send(found, signal.SIGKILL)
        killed |= found


def _reap(rank: int) -> None:
    exempt_this_process()
    random = _LEAST_RANDOM + int.from_bytes(os.urandom(2), "little")
    mark = (random * _PIDS + os.getpgrp()) * _PIDS
    marks = range(mark, mark + _PIDS)
    try:
        _set_mark(rank, mark)
    except (OSError, ValueError):
        return
    if os.fork():  # so that the rank has no child that the user's `os.wait` could block on
        return
    os.chdir("/")
    os.closerange(0, max(map(int, os.listdir("/proc/self/fd"))) + 1)
    left: set[int] = set()
    while _is_alive(rank):
        # After `fit()` has returned, the script may still use what it started.
        is_over = _mark_of(rank) != mark and not any(map(_is_alive, left))
        if is_over and not (left := _marked(marks)):
            return
        time.sleep(_POLL_SECONDS)
    # The grace lets multiprocessing's resource tracker remove what the others leave in /dev/shm.
    left, deadline = _marked(marks), time.monotonic() + _GRACE_SECONDS
    _send(left, signal.SIGTERM)
    while any(map(_is_alive, left)) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS / 5)
    _kill_all(marks)


if __name__ == "__main__":
    _reap(int(sys.argv[1]))
