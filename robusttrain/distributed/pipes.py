"""Small all-gathers among the ranks of one machine, through named pipes.

A gloo collective passes through two more threads, which costs milliseconds when every core is
busy. The agreement and each SyncBN layer cannot afford that, so they use these where they can.
"""

import os
import select
from collections.abc import Iterator
from pathlib import Path

_SLICE_MILLISECONDS = 100


class Pipes:
    """Bruck's all-gather: in round k, pass all that is known to the rank 2**k below."""

    def __init__(self, folder: Path, name: str, rank: int, size: int) -> None:
        """Opens the reading ends. Once every rank has, each calls `connect`."""
        self.rank, self.size = rank, size
        self.distances = [2**power for power in range((size - 1).bit_length())]
        self.targets = [folder / f"{name}-{(rank - d) % size}-{d}.pipe" for d in self.distances]
        self.readers: list[int] = []
        self.writers: list[int] = []
        for distance in self.distances:
            path = folder / f"{name}-{rank}-{distance}.pipe"
            os.mkfifo(path, 0o600)
            self.readers.append(os.open(path, os.O_RDONLY | os.O_NONBLOCK))

    def connect(self) -> None:
        self.writers = [os.open(path, os.O_WRONLY | os.O_NONBLOCK) for path in self.targets]

    def close(self) -> None:
        while self.readers or self.writers:
            os.close((self.readers or self.writers).pop())

    def gather(self, rows: bytearray) -> Iterator[bool]:
        """Turn this rank's bytes into all ranks', in order. Yields after each idle time slice.

        Raises `BrokenPipeError` once a rank is gone.
        """
        width = len(rows)
        for distance, reader, writer in zip(
            self.distances, self.readers, self.writers, strict=True
        ):
            unsent = rows[: width * min(distance, self.size - distance)]
            length = len(rows) + len(unsent)
            while unsent or len(rows) < length:
                waiter = select.poll()
                if unsent:
                    waiter.register(writer, select.POLLOUT)
                if len(rows) < length:
                    waiter.register(reader, select.POLLIN)
                ready = dict(waiter.poll(_SLICE_MILLISECONDS))
                if writer in ready:
                    del unsent[: os.write(writer, unsent)]
                if reader in ready:
                    if not (received := os.read(reader, length - len(rows))):
                        raise BrokenPipeError("a rank has closed its pipe")
                    rows += received
                if not ready:
                    yield False
        first = width * (self.size - self.rank)
        rows[:] = rows[first:] + rows[:first]
