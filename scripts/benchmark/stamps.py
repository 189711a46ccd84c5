"""How every contender tells the benchmark that it has finished a step."""

import os
import struct
import time
from pathlib import Path
from typing import NamedTuple

FILE_VARIABLE, STRIDE_VARIABLE = "BENCHMARK_STAMPS", "BENCHMARK_STRIDE"
_RECORD = struct.Struct("qd")


class Stamp(NamedTuple):
    step: int
    time: float  # of the monotonic clock, which all processes share


class Stamper:
    def __init__(self, rank: int) -> None:
        flags = os.O_WRONLY | os.O_APPEND
        self.file = os.open(os.environ[FILE_VARIABLE], flags) if rank == 0 else None
        self.stride = int(os.environ[STRIDE_VARIABLE])

    def __call__(self, step: int) -> None:
        if self.file is not None and step % self.stride == 0:
            import torch

            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            os.write(self.file, _RECORD.pack(step, time.monotonic()))


def read_stamps(file: Path) -> list[Stamp]:
    content = file.read_bytes()
    whole = content[: len(content) - len(content) % _RECORD.size]
    return [Stamp(*record) for record in _RECORD.iter_unpack(whole)]
