"""How a contender tells the benchmark that it has finished a step, and waits for its next turn."""

import mmap
import os
import struct
import time
from pathlib import Path
from typing import NamedTuple

FOLDER_VARIABLE = "BENCHMARK_FOLDER"
_STAMPS, _TURN = "stamps", "turn"
_RECORD = struct.Struct("qqd")


class Stamp(NamedTuple):
    rank: int
    step: int
    time: float  # of the monotonic clock, which all processes share


class Turn:
    """The two steps between which a contender is timed, in memory that all its ranks share."""

    def __init__(self, folder: Path) -> None:
        with (folder / _TURN).open("r+b") as file:
            self._steps = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")

    @classmethod
    def create(cls, folder: Path) -> "Turn":
        (folder / _TURN).write_bytes(bytes(16))
        return cls(folder)

    @property
    def first(self) -> int:
        return self._steps[0]

    @property
    def last(self) -> int:
        return self._steps[1]

    def begin(self, first: int, last: int) -> None:
        self._steps[0] = first
        self._steps[1] = last  # this store releases the ranks, so it comes second


class Stamper:
    """Called by every rank with the number of finished steps, starting with 0.

    A contender that takes turns stamps only both ends of a turn, since a stamp empties the GPU's
    queue. Other contenders stamp every step.
    """

    def __init__(self, rank: int) -> None:
        folder = Path(os.environ[FOLDER_VARIABLE])
        self.rank = rank
        self.file = os.open(folder / _STAMPS, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        self.turn = Turn(folder) if (folder / _TURN).exists() else None

    def __call__(self, step: int) -> None:
        turn = self.turn
        if turn is None:
            if step and self.rank == 0:
                self._write(step)
        elif step in (turn.first, turn.last):
            self._write(step)
            # All ranks pause after the same step, with idle devices. A rank that is suspended
            # anywhere else can leave its peers' NCCL kernels spinning during another's turn.
            while step == turn.last:
                time.sleep(0.002)

    def _write(self, step: int) -> None:
        os.write(self.file, _RECORD.pack(self.rank, step, time_after_device()))


def time_after_device() -> float:
    """The time once the GPU has done all that was queued. The host runs ahead of it."""
    import torch

    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.monotonic()


def read_stamps(folder: Path) -> list[Stamp]:
    file = folder / _STAMPS
    content = file.read_bytes() if file.exists() else b""
    whole = content[: len(content) - len(content) % _RECORD.size]
    return [Stamp(*record) for record in _RECORD.iter_unpack(whole)]
