"""Read what one Python process of the job publishes. `injected/recorder.py` is the other end."""

import contextlib
import json
import mmap
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from robusttrain.watch import blame, stacks
from robusttrain.watch.command.calls import Collective, Site, read_operation
from robusttrain.watch.command.injected import recorder
from robusttrain.watch.command.injected.torch_hooks import CALL, RING_LENGTH
from robusttrain.watch.command.raised import Raised
from robusttrain.watch.observer import process_state, send_signal
from robusttrain.watch.stacks import Frame, Stack

INJECTED_PACKAGE = "_robusttrain_watch"
_UNKNOWN_SITE = Site()
_JOINING = Frame("site-packages/torch/distributed/distributed_c10d.py", 0, "init_process_group")
_FETCHER = "data/_utils/fetch.py"
_GONE = (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE)
_EXIT_CODE = 49  # among the fields of /proc/PID/stat that follow the name


class Membership(NamedTuple):
    """What the process has told `init_process_group`."""

    rank: int
    size: int
    address: str
    attempt: str
    backend: str


class Group(NamedTuple):
    name: str  # the same on all its ranks
    shown: str
    ranks: list[int]
    backend: str


@dataclass
class ThreadStack:
    stack: Stack
    name: str = ""
    id: int | None = None
    is_daemon: bool = True
    file: str = ""


@dataclass
class Sighting:
    """A process's threads at one moment. The main thread is the last."""

    threads: list[ThreadStack] = field(default_factory=list)
    gpu_waits: bool | None = False  # None if torch cannot tell

    @property
    def main(self) -> ThreadStack:
        return self.threads[-1] if self.threads else ThreadStack([])

    @property
    def stack(self) -> Stack:
        return stacks.working_thread([thread.stack for thread in self.threads])

    @property
    def loading(self) -> ThreadStack:
        """The thread that reads a sample: a prefetching one, or else the main thread."""
        fetching = (t for t in self.threads if any(f.file.endswith(_FETCHER) for f in t.stack))
        return next(fetching, self.main)

    def __str__(self) -> str:
        lines = []
        for thread in self.threads[::-1]:
            lines.append(f"Thread {thread.name or 'without a name'} (most recent call first):")
            lines += [
                f'  File "{file}", line {line} in {name}' for file, line, name in thread.stack
            ]
        return "\n".join(lines)


class JobProcess:
    def __init__(self, path: Path) -> None:
        self.path = path  # of its files, without the suffix
        self.pid, self.born = map(int, path.name.split("-"))
        self.state = memoryview(self._map("state")).cast("q")
        self.lineage, self.cwd = [0], ""  # its parent's pid comes first
        self.has_torch = self.has_joined = self.has_finished = False
        self.variables: dict[str, str] = {}
        self.spawn_index: int | None = None
        self.owner = 0  # of a loader worker
        self.serving_thread = 0
        self.membership: Membership | None = None
        self.groups: dict[int, Group] = {}
        self.incomplete = ""  # why its collectives are not all recorded
        self.error: Raised | None = None
        self.exit_stack: Stack = []
        self.failed_at = self.ended_at = 0.0
        self.status: int | None = None
        self.reaped: list[tuple[int, int, float]] = []  # its children's pid, status and time
        self.crash: Stack = []
        self.sighting = self.earlier_sighting = Sighting()
        self.last_group: Group | None = None
        self._last_calls: dict[int, Collective] = {}
        self._unrecorded: list[tuple[Group, Collective]] = []
        self._joining: Stack = []
        self._sites: dict[int, Site] = {}
        self._ring: mmap.mmap | None = None
        self._serial, self._events_read, self._dumps_read = 1, 0, 0

    @property
    def is_alive(self) -> bool:
        return not self.ended_at

    @property
    def has_failed(self) -> bool:
        """The status is unknown if its parent is a shell."""
        if self.status is None:
            return bool(self.error) or not (self.is_alive or self.has_finished)
        return self.status != 0

    @property
    def rank(self) -> int | None:
        """Before it joins, the rank that its launcher has given it."""
        if self.membership:
            return self.membership.rank
        if self.owner:
            return None
        given = (self.variables.get(name, "") for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID"))
        named = next((int(value) for value in given if value.isdecimal()), None)
        return named if self.spawn_index is None else self.spawn_index

    @property
    def name(self) -> str:
        return f"process {self.pid}" if self.rank is None else f"rank {self.rank}"

    @property
    def section(self) -> Site | None:
        """The part of DDP, or the backward pass, that it is in."""
        number = self.state[recorder.SECTION]
        return self._sites.get(number, _UNKNOWN_SITE) if number else None

    @property
    def uses_nccl(self) -> bool:
        backends = [self.membership.backend] if self.membership else []
        return "nccl" in " ".join(backends + [g.backend for g in self.groups.values()]).lower()

    def update(self) -> None:
        # The state comes first, so that all of a dead process's events are read after it.
        has_ended = self.is_alive and process_state(self.pid) in _GONE
        self._read_events()
        if has_ended:
            self.ended_at = time.time()
            if (status := _status_of_zombie(self.pid)) is not None:
                self.reaped.append((self.pid, status, self.ended_at))
            dump = blame.crash_dump(self._read("stack", 0).decode(errors="replace"))
            self.crash = self._cleaned(stacks.working_stack(dump))
            if dump:
                self._assume_section_has_begun()

    def new_calls(self) -> Iterator[tuple[Group, Collective]]:
        if self._ring is None and self.groups:
            with contextlib.suppress(OSError, ValueError):
                self._ring = self._map("calls", RING_LENGTH * CALL.size)
        for _ in range(RING_LENGTH if self._ring else 0):
            assert self._ring
            record = CALL.unpack_from(self._ring, self._serial % RING_LENGTH * CALL.size)
            position, number, site_number, batch, steps, length, text, serial = record
            if serial < self._serial:
                break
            if number not in self.groups or (site_number > 0 and site_number not in self._sites):
                self._read_events()
            self._serial = serial + 1  # further on than expected, if the ring was overrun
            site = self._sites.get(site_number, _UNKNOWN_SITE)
            if group := self.groups.get(number):
                operation = read_operation(text, site.label)
                call = Collective(position, operation, site, batch, steps, length, group.shown)
                self._last_calls[number], self.last_group = call, group
                yield group, call
        unrecorded, self._unrecorded = self._unrecorded, []
        for self.last_group, call in unrecorded:
            yield self.last_group, call

    def call_now(self, position: int, site: Site) -> Collective:
        state = self.state
        batch, steps, length = (
            state[recorder.BATCH],
            state[recorder.STEPS],
            state[recorder.PASS_LENGTH],
        )
        return Collective(position, read_operation(b"", site.label), site, batch, steps, length)

    def ask(self) -> None:
        self.earlier_sighting, self.sighting = self.sighting, self._seen_from_outside()
        self.state[recorder.ASKED] += 1

    @property
    def has_answered(self) -> bool:
        return self.state[recorder.ASKED] == self.state[recorder.ANSWERED]

    def read_answer(self) -> None:
        with contextlib.suppress(ValueError):
            answer = json.loads(self._read("snapshot", 0))
            threads = [
                ThreadStack(
                    self._stack(one["stack"]), *(one["name"], one["id"], one["daemon"], one["file"])
                )
                for one in answer["threads"]
            ]
            self.sighting = Sighting(threads, answer.get("gpu_waits", False))
            self._read_events()
            for number, position in answer.get("started", {}).items():
                self._note_started(int(number), position)

    def ask_by_signal(self) -> bool:
        """A last resort, because a signal makes some system calls fail, such as those with which
        old versions of torch join. Returns whether it was sent."""
        if not self.is_alive or self.has_answered or self.sighting.stack:
            return False
        self._dumps_read += len(self._read("stack", self._dumps_read))
        send_signal(self.pid, recorder.DUMP_SIGNAL)
        return True

    def read_dump(self) -> None:
        dump = self._read("stack", self._dumps_read).decode(errors="replace")
        self.sighting.main.stack = self._cleaned(stacks.working_stack(dump))

    def _seen_from_outside(self) -> Sighting:
        """What is known of a process that does not answer, because C code holds the GIL."""
        is_joining = self.membership and not self.has_joined and not self.error
        return Sighting([ThreadStack(self._joining if is_joining else [], "MainThread", self.pid)])

    def remove_files(self) -> None:
        for suffix in ("events", "state", "calls", "snapshot", "stack"):
            Path(f"{self.path}.{suffix}").unlink(missing_ok=True)

    def _assume_section_has_begun(self) -> None:
        """gloo aborts a process at a mismatch, before it can count DDP's last collective."""
        number = self.state[recorder.DDP_GROUP]
        if self.section and number in self.groups:
            self._unrecorded += list(self.new_calls())
            last = self._last_calls.get(number)
            self._note_started(number, (last.position if last else 0) + 1)

    def _note_started(self, number: int, position: int) -> None:
        """DDP's collectives are recorded when its section ends, which a stuck one never does."""
        if (site := self.section) and number in self.groups:
            last = self._last_calls.get(number)
            for started in range(last.position + 1 if last else 1, position + 1):
                self._unrecorded.append((self.groups[number], self.call_now(started, site)))

    def _read_events(self) -> None:
        lines = self._read("events", self._events_read).rpartition(b"\n")
        self._events_read += len(lines[0]) + len(lines[1])
        for line in lines[0].splitlines():
            with contextlib.suppress(ValueError):  # cut short by a full disk
                self._apply(json.loads(line))

    def _apply(self, event: dict[str, Any]) -> None:
        match event["kind"]:
            case "start":
                self.lineage, self.cwd = event["lineage"], event["cwd"]
                self.has_torch = event["torch"]
            case "torch":
                self.has_torch = True
            case "serving":
                self.serving_thread = event["thread"]
            case "variables":
                self.variables = {name: event[name] for name in event if name.isupper()}
            case "spawned":
                self.spawn_index = event["index"]
            case "worker":
                self.owner = event["owner"]
            case "join":
                self.membership = Membership(*(event[name] for name in Membership._fields))
                self.has_joined = False
                self._joining = [_JOINING, *self._stack(event["stack"])]
            case "joined" if self.membership:
                self.membership = self.membership._replace(backend=event["backend"])
                self.has_joined = True
            case "group":
                self.groups[event["number"]] = Group(*(event[name] for name in Group._fields))
            case "site":
                stack = self._stack(event["stack"])
                if not stacks.user_frames(stack):  # on a GPU, the backward pass has its own thread
                    stack += self._sites.get(event["section"], _UNKNOWN_SITE).stack
                handling = self._cause(event["handling"])
                self._sites[event["number"]] = Site(stack, event["label"], event["grad"], handling)
            case "incomplete":
                self.incomplete = event["why"]
            case "error" if not self.error:
                self.error, self.failed_at = self._cause(event["chain"]), event["at"]
            case "exit":
                stack = self._stack(event["stack"])
                if stack and not stacks.is_stdlib(stack[0].file):  # as `multiprocessing` exits
                    self.exit_stack = stack
            case "finish":
                self.has_finished = True
            case "reaped":
                self.reaped.append((event["pid"], event["status"], event["at"]))

    def _cause(self, chain: list[dict[str, Any]]) -> Raised | None:
        """Clean-up after an error often fails too, because the peers are gone."""
        errors = [Raised(one["name"], one["text"], self._stack(one["stack"])) for one in chain]
        return min(errors, key=lambda error: error.is_lost_peer, default=None)

    def _stack(self, frames: list[list[Any]]) -> Stack:
        return self._cleaned([Frame(*frame) for frame in frames])

    def _cleaned(self, stack: Stack) -> Stack:
        """Without our hooks, and without the frames that a fork has inherited from its parent."""
        cleaned = []
        for frame in stack:
            if f"/{INJECTED_PACKAGE}/" not in frame.file:
                is_path = not frame.file.startswith("<")
                file = os.path.normpath(os.path.join(self.cwd, frame.file)) if is_path else ""
                cleaned.append(frame._replace(file=file or frame.file))
            if frame.function == "_bootstrap" and frame.file.endswith("multiprocessing/process.py"):
                break
        return cleaned

    def _read(self, suffix: str, start: int) -> bytes:
        with contextlib.suppress(OSError), open(f"{self.path}.{suffix}", "rb") as file:
            file.seek(start)
            return file.read()
        return b""

    def _map(self, suffix: str, size: int = 8 * len(recorder.COUNTERS)) -> mmap.mmap:
        with open(f"{self.path}.{suffix}", "r+b") as file:
            return mmap.mmap(file.fileno(), size)


def _status_of_zombie(pid: int) -> int | None:
    """A launcher that waits for another rank may never ask how this one ended."""
    with contextlib.suppress(OSError, ValueError, IndexError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return os.waitstatus_to_exitcode(int(fields[_EXIT_CODE])) or None  # 0 if it is hidden
    return None
