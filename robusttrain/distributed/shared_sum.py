"""Add up tensors of any size among the CPU ranks of one machine, through a small mapped file.

gloo copies every byte into the kernel and out again, on the cores that the ranks compute on.
"""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from robusttrain.watch.heartbeat import map_file

_PIECE_BYTES = 2**20  # stays in the processor's cache between the writing and the reading


class SharedSum:
    def __init__(self, file: Path, rank: int, size: int) -> None:
        """One rank makes the file, before the others open it."""
        self.rank = rank
        memory = torch.frombuffer(map_file(file, 2 * size * _PIECE_BYTES), dtype=torch.uint8)
        # Two shelves, used in turn: a rank fills one while a slower rank still reads the other.
        self.shelves = list(memory.view(2, size, _PIECE_BYTES))

    def add_up(self, vector: Tensor, meet: Callable[[Tensor], None]) -> None:
        """In place, and in the ranks' order, so that all get the same bits.

        `meet` is shown each piece of this rank's own share, and returns once all ranks have called.
        """
        width = _PIECE_BYTES // vector.element_size()
        for start in range(0, vector.numel(), width):
            piece = vector[start : start + width]
            self.shelves.reverse()
            shares = self.shelves[0][:, : piece.nbytes].view(piece.dtype).unbind()
            meet(shares[self.rank].copy_(piece))
            torch.add(shares[0], shares[1], out=piece)
            for share in shares[2:]:
                piece += share
