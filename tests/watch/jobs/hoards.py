"""A loader worker on rank 1 that keeps what it reads, until it is told to stop."""

import os
import time

import torch
from parts import batches, meet

KEPT = []


def hoard(rank, keep):
    def read(index):
        while rank == 1 and not os.path.exists("enough"):
            keep()
            time.sleep(0.05)

    for _ in batches(1, read, num_workers=1):
        meet()


def fills_shared_memory(rank):
    def keep():
        if len(KEPT) < 30:
            KEPT.append(torch.ones(2**18).share_memory_())

    hoard(rank, keep)


def fills_memory(rank):
    def keep():
        if len(KEPT) < 30:
            KEPT.append(b"x" * 2**23)
        elif not os.path.exists("full"):
            os.mkdir("full")

    hoard(rank, keep)
