"""What each rank and loader worker is doing now, published through a small shared file.

A write is a few stores into mapped memory: it never blocks and needs no other process alive.
"""

import contextlib
import enum
import mmap
import os
import statistics
import struct
import time
from collections import deque
from dataclasses import dataclass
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

# Slots of 8 bytes each, then two texts.
_TICK, _PID, _PHASE, _STEP, _SAMPLE, _EPOCH, _AWAITED, _WARM, _USUAL, _CALLS, _TOTAL = range(11)
_WAITED, _SECONDS = 11, 12
_NUMBERS = struct.Struct(f"{_SECONDS + len(Phase)}d")
_COLLECTIVE = slice(_NUMBERS.size, _NUMBERS.size + 96)
_FILE = slice(_COLLECTIVE.stop, _COLLECTIVE.stop + 256)
_SIZE = _FILE.stop


@dataclass(frozen=True)
class HeartbeatReading:
    """One reading of a heartbeat."""

    tick: int
    pid: int
    phase: Phase
    step: int
    sample: int
    epoch: int
    awaited_pid: int
    warm: bool
    usual_step_seconds: float
    collectives: int
    total_steps: int
    waited: float
    seconds: tuple[float, ...]
    collective: str
    file: str


def map_file(path: Path | None, size: int) -> mmap.mmap:
    """A shared view of `path`, made if it is missing; private memory if there is no path."""
    if path is None:
        return mmap.mmap(-1, size)
    with path.open("a+b") as file:
        if file.tell() < size:
            file.write(bytes(size))  # real bytes: touching a hole on a full disk is a SIGBUS
            file.flush()
        return mmap.mmap(file.fileno(), size)


class Heartbeat:
    def __init__(self, path: Path | None = None) -> None:
        self._memory = map_file(path, _SIZE)
        self._slots = memoryview(self._memory)[: _NUMBERS.size].cast("d")
        self._since = time.perf_counter()
        self._step_times: deque[float] = deque(maxlen=9)
        self.phase = Phase.STARTING
        self._slots[_SAMPLE] = NO_SAMPLE
        self._slots[_PID] = os.getpid()

    def enter(self, phase: Phase) -> None:
        now, slots = time.perf_counter(), self._slots
        slots[_SECONDS + self.phase] += now - self._since
        self._since, self.phase = now, phase
        slots[_PHASE] = phase
        slots[_TICK] += 1

    @property
    def ticks(self) -> int:
        return int(self._slots[_TICK])

    @property
    def collectives(self) -> int:
        return int(self._slots[_CALLS])

    def tick(self) -> None:
        self._slots[_TICK] += 1

    def set_step(self, step: int, total_steps: int | None) -> None:
        self._slots[_STEP] = step
        self._slots[_TOTAL] = total_steps or 0

    def record_step_time(self, seconds: float) -> None:
        """Also says that the first step, with its compilation and tuning, is over."""
        self._step_times.append(seconds)
        self._slots[_WARM], self._slots[_USUAL] = 1, statistics.median_low(self._step_times)

    def set_sample(self, sample: int, epoch: int = 0, file: str = "") -> None:
        slots = self._slots
        if file or self._memory[_FILE.start]:
            self._write(_FILE, file)
        slots[_SAMPLE], slots[_EPOCH] = sample, epoch
        slots[_TICK] += 1

    def await_worker(self, pid: int) -> None:
        self._slots[_AWAITED] = pid

    def count_collective(self) -> None:
        self._slots[_CALLS] += 1

    def wait_in(self, collective: str) -> None:
        self._write(_COLLECTIVE, collective)

    def stop_waiting(self) -> None:
        self._memory[_COLLECTIVE.start] = 0

    def add_waiting_time(self, seconds: float) -> None:
        self._slots[_WAITED] += seconds

    def _write(self, field: slice, text: str) -> None:
        width = field.stop - field.start
        self._memory[field] = text.encode(errors="replace")[-width:].ljust(width, b"\0")


def read_heartbeat(path: Path) -> HeartbeatReading | None:
    with contextlib.suppress(OSError, struct.error):
        raw = path.read_bytes()
        numbers = _NUMBERS.unpack_from(raw)
        whole = [int(number) for number in numbers[:_SECONDS]]
        if whole[_PID]:
            return HeartbeatReading(
                tick=whole[_TICK],
                pid=whole[_PID],
                phase=Phase(whole[_PHASE]),
                step=whole[_STEP],
                sample=whole[_SAMPLE],
                epoch=whole[_EPOCH],
                awaited_pid=whole[_AWAITED],
                warm=bool(whole[_WARM]),
                usual_step_seconds=numbers[_USUAL],
                collectives=whole[_CALLS],
                total_steps=whole[_TOTAL],
                waited=numbers[_WAITED],
                seconds=numbers[_SECONDS:],
                collective=raw[_COLLECTIVE].partition(b"\0")[0].decode(errors="ignore"),
                file=raw[_FILE].rstrip(b"\0").decode(errors="ignore"),
            )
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
