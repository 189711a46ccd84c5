"""Tell slow from stuck, for a process that neither draws a batch nor calls a collective.

A scan, a download or a long metric computes, reads, or at least wakes up. So do the threads of
loggers while the training itself is stuck, which is why it matters who shows the sign.
"""

import contextlib
import enum
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from robusttrain.watch import stacks
from robusttrain.watch.command.loops import Looping, is_retrying, looping
from robusttrain.watch.command.processes import Sighting, ThreadStack

_BUSY_SHARE_OF_A_CORE = 0.1
_MANY_BYTES_A_SECOND = 2**17
_BIRTH_SLACK_SECONDS = 0.02  # the kernel rounds it down
_THREAD_WAITS = ("threading.py", "queue.py", "futures/_base.py")


class Sign(enum.IntEnum):
    NONE = 0
    BUSY = 1  # it computes, or goes round a loop
    TRANSFER = 2  # it reads or writes a little
    MOVING = 3  # it reads or writes in earnest


class ThreadUse(NamedTuple):
    pid: int
    born: float  # in seconds since the boot
    is_running: bool = False  # or waiting for a core
    seconds: float = 0.0
    characters: int = 0
    wakes: int = 0


class Usage(NamedTuple):
    threads: dict[int, ThreadUse]
    seconds: float  # on the wall clock


def read_usage(pids: Iterable[int]) -> Usage:
    threads: dict[int, ThreadUse] = {}
    for pid in pids:
        with contextlib.suppress(OSError):
            own = {}
            for folder in Path(f"/proc/{pid}/task").iterdir():
                with contextlib.suppress(OSError):
                    own[int(folder.name)] = _read_use(pid, folder, with_children=False)
            whole = _read_use(pid, Path(f"/proc/{pid}"), with_children=True)
            # The threads and the children that have ended count as one more thread.
            seconds = whole.seconds - sum(use.seconds for use in own.values())
            characters = whole.characters - sum(use.characters for use in own.values())
            threads |= {**own, -pid: ThreadUse(pid, 0, False, seconds, characters)}
    return Usage(threads, time.monotonic())


def _read_use(pid: int, folder: Path, with_children: bool) -> ThreadUse:
    fields = (folder / "stat").read_bytes().rpartition(b")")[2].split()
    hertz = os.sysconf("SC_CLK_TCK")
    return ThreadUse(
        pid,
        born=int(fields[19]) / hertz,
        is_running=fields[0] == b"R",
        seconds=sum(map(int, fields[11 : 15 if with_children else 13])) / hertz,
        characters=_count(folder / "io", b"rchar", b"wchar"),
        wakes=_count(folder / "status", b"voluntary_ctxt_switches"),
    )


def _count(file: Path, *names: bytes) -> int:
    with contextlib.suppress(OSError):  # some sandboxes lack these files
        lines = (line.partition(b":") for line in file.read_bytes().splitlines())
        return sum(int(value) for name, _, value in lines if name in names)
    return 0


def spent(before: Usage, after: Usage) -> Usage:
    """What each thread has used between two readings."""
    changes = {}
    for thread, use in after.threads.items():
        earlier = before.threads.get(thread, ThreadUse(use.pid, use.born))
        changes[thread] = use._replace(
            seconds=use.seconds - earlier.seconds,
            # A program that comes and goes, such as `nvidia-smi`, reads its libraries each time.
            characters=use.characters - earlier.characters if thread in before.threads else 0,
            wakes=use.wakes - earlier.wakes,
        )
    return Usage(changes, after.seconds - before.seconds)


def awaited_threads(sighting: Sighting) -> list[ThreadStack]:
    """The main thread, and the others if it waits for them. Those that wait too are left out."""
    if not _is_parked(sighting.main):
        return sighting.threads[-1:]
    is_exiting = any(frame.function == "_shutdown" for frame in sighting.main.stack)
    others = [one for one in sighting.threads[:-1] if not (is_exiting and one.is_daemon)]
    return [one for one in others if is_exiting or not _is_parked(one)] + [sighting.main]


def _is_parked(thread: ThreadStack) -> bool:
    file = thread.stack[0].file if thread.stack else ""
    return stacks.is_stdlib(file) and file.endswith(_THREAD_WAITS)


def sign_of_life(
    sighting: Sighting, used: dict[int, ThreadUse], seconds: float, quiet_since: float
) -> Sign:
    """`used` covers the process and its subprocesses. `quiet_since` counts from the boot."""
    signs, in_vain = [Sign.NONE], set()
    for thread in awaited_threads(sighting):
        if use := used.get(thread.id or 0):
            loop = looping(thread.stack)
            if loop in (Looping.SPINNING, Looping.IDLING):
                in_vain.add(thread.id)
            elif use.characters or (use.wakes and _is_receiving(thread.stack)):
                signs.append(Sign.MOVING if loop is Looping.ADVANCING else Sign.TRANSFER)
            elif (use.wakes or use.is_running) and thread.stack and loop is Looping.ADVANCING:
                signs.append(Sign.BUSY)
    uses = [use for thread, use in used.items() if thread not in in_vain]
    if sum(use.seconds for use in uses) > _BUSY_SHARE_OF_A_CORE * seconds:
        signs.append(Sign.BUSY)
    if sum(use.characters for use in uses) > _MANY_BYTES_A_SECOND * seconds:
        signs.append(Sign.MOVING)
    # What was started for the present task, such as `wget`. Loggers are older.
    awaits_program = any(frame.file.endswith("/subprocess.py") for frame in sighting.main.stack)
    if any(
        use.born > quiet_since - _BIRTH_SLACK_SECONDS
        or (awaits_program and use.pid != sighting.main.id)
        for use in uses
        if use.characters > 0
    ):
        signs.append(Sign.TRANSFER)
    return max(signs)


def sign_in_sample(sighting: Sighting, sign: Sign) -> Sign:
    """No sample needs that much computing, or that many tries. Its download may take long."""
    stack = sighting.loading.stack
    is_stuck = sign <= Sign.BUSY or (is_retrying(stack) and not _is_receiving(stack))
    return Sign.NONE if is_stuck else Sign.TRANSFER


def _is_receiving(stack: stacks.Stack) -> bool:
    return bool(stack) and stack[0].file.endswith(("/socket.py", "/ssl.py"))
