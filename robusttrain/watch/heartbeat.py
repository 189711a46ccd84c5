"""What each rank and loader worker is doing now, published through a small shared file.

A write is a few stores into mapped memory: it never blocks and needs no other process alive.
"""

import contextlib
import ctypes
import enum
import mmap
import os
import statistics
import time
from collections import deque
from pathlib import Path


class Phase(enum.IntEnum):
    STARTING = 0
    JOINING = 1
    PROBING = 2
    BUILDING = 3
    RESTORING = 4
    FETCHING = 5
    COMPUTING = 6
    COMMITTING = 7
    REPORTING = 8
    EVALUATING = 9
    SCORING = 10
    SAVING = 11
    EXITING = 12
    IDLE = 13

    @property
    def words(self) -> str:
        return _PHASE_WORDS[self]


_PHASE_WORDS = {
    Phase.STARTING: "starting up",
    Phase.JOINING: "joining the other ranks",
    Phase.PROBING: "testing the link between the ranks",
    Phase.BUILDING: "building the data and the model",
    Phase.RESTORING: "restoring a checkpoint",
    Phase.FETCHING: "fetching a batch",
    Phase.COMPUTING: "computing (forward and backward)",
    Phase.COMMITTING: "updating the weights",
    Phase.REPORTING: "running hooks and logging",
    Phase.EVALUATING: "evaluating",
    Phase.SCORING: "scoring the evaluation",
    Phase.SAVING: "saving",
    Phase.EXITING: "exiting",
    Phase.IDLE: "idle",
}
NO_SAMPLE = -1
STREAM_SAMPLE = -2
WORKER_UNBORN = -1


class HeartbeatReading(ctypes.Structure):
    """The layout of the shared file, and what `read_heartbeat` returns."""

    _fields_ = (
        ("tick", ctypes.c_int64),  # grows with every sign of progress
        ("pid", ctypes.c_int64),
        ("phase", ctypes.c_int64),
        ("step", ctypes.c_int64),
        ("total_steps", ctypes.c_int64),
        ("sample", ctypes.c_int64),
        ("epoch", ctypes.c_int64),
        ("awaited_pid", ctypes.c_int64),  # of the loader worker that this rank waits for
        ("collectives", ctypes.c_int64),  # of SyncBN, started so far
        ("warm", ctypes.c_bool),  # the first step, with its compilation and tuning, is over
        ("usual_step_seconds", ctypes.c_double),
        ("waited", ctypes.c_double),  # seconds spent in collectives
        ("seconds", ctypes.c_double * len(Phase)),
        ("raw_collective", ctypes.c_char * 96),
        ("raw_file", ctypes.c_char * 256),
        ("raw_split", ctypes.c_char * 400),  # the set that `sample` belongs to
    )

    @property
    def collective(self) -> str:
        return self.raw_collective.decode(errors="ignore")

    @property
    def file(self) -> str:
        return self.raw_file.decode(errors="ignore")

    @property
    def split(self) -> str:
        return self.raw_split.decode(errors="ignore") or "train"


def map_file(path: Path | None, size: int) -> mmap.mmap:
    """A shared view of `path`, created if it is missing; private memory if there is no path."""
    if path is None:
        return mmap.mmap(-1, size)
    with path.open("a+b") as file:
        if file.tell() < size:
            file.write(bytes(size))  # not sparse: writing a hole on a full disk raises SIGBUS
            file.flush()
        return mmap.mmap(file.fileno(), size)


class Heartbeat:
    def __init__(self, path: Path | None = None) -> None:
        self.data = HeartbeatReading.from_buffer(map_file(path, ctypes.sizeof(HeartbeatReading)))
        self.phase = Phase.STARTING
        self._since = time.perf_counter()
        self._step_times: deque[float] = deque(maxlen=9)
        self.data.sample, self.data.pid = NO_SAMPLE, os.getpid()

    def enter(self, phase: Phase) -> None:
        now = time.perf_counter()
        self.data.seconds[self.phase] += now - self._since
        self._since, self.phase, self.data.phase = now, phase, phase
        self.data.tick += 1

    def tick(self) -> None:
        self.data.tick += 1

    def set_step(self, step: int, total_steps: int | None) -> None:
        self.data.step, self.data.total_steps = step, total_steps or 0

    def record_step_time(self, seconds: float) -> None:
        self._step_times.append(seconds)
        self.data.usual_step_seconds, self.data.warm = statistics.median_low(self._step_times), True

    def set_sample(self, sample: int, epoch: int = 0, file: str = "") -> None:
        self.data.raw_file = file.encode(errors="replace")[-256:]
        self.data.sample, self.data.epoch = sample, epoch
        self.data.tick += 1

    def set_split(self, split: str) -> None:
        self.data.raw_split = split.encode(errors="replace")[:400]

    def await_worker(self, pid: int) -> None:
        self.data.awaited_pid = pid

    def count_collective(self) -> None:
        self.data.collectives += 1

    def wait_in(self, collective: str) -> None:
        self.data.raw_collective = collective.encode(errors="replace")[-96:]

    def stop_waiting(self) -> None:
        self.data.raw_collective = b""

    def add_waiting_time(self, seconds: float) -> None:
        self.data.waited += seconds


def read_heartbeat(path: Path) -> HeartbeatReading | None:
    """A copy. None until its process has begun to write it."""
    with contextlib.suppress(OSError, ValueError):
        reading = HeartbeatReading.from_buffer_copy(path.read_bytes())
        return reading if reading.pid else None
    return None


_current = Heartbeat()


def current() -> Heartbeat:
    """This process's heartbeat. Outside a run, nobody reads it."""
    return _current


def publish_to(path: Path | None) -> Heartbeat:
    global _current
    _current = Heartbeat(path)
    return _current


def note_progress() -> None:
    """Tell the watcher that a long task, such as a scan, is still moving."""
    _current.tick()
