"""Jobs that crash."""

import ctypes
import datetime
import os
import signal
import sys
import time

import torch.distributed as dist
from parts import batches, meet, ones, train, wrap
from torch import nn


def raises_and_cleans_up(rank):
    """Rank 0 loses contact, and exits, before rank 1's own error comes out."""
    try:
        meet()
        if rank == 1:
            raise ValueError("no such class")  # RAISES
        meet()
    finally:
        if rank == 1:
            dist.destroy_process_group()
            time.sleep(1)


def is_killed(rank):
    meet()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    meet()


def exits_early(rank):
    train(wrap(nn.Linear(4, 4)), 5 - rank)
    sys.exit(0)


def crashes_in_a_worker(rank):
    def read(index):
        if rank == 1 and index == 5:
            ctypes.string_at(0)

    for _ in batches(5, read, num_workers=1):
        meet()


def times_out(rank):
    group = dist.new_group(timeout=datetime.timedelta(seconds=10))
    peer = [os.getpid()]
    dist.broadcast_object_list(peer, 1)
    if rank == 1:
        os.read(os.pipe()[0], 1)  # BLOCKS
    try:
        dist.all_reduce(ones(1), group=group)
    finally:  # as a launcher would
        os.system(f"(sleep 2; kill {peer[0]}) &")


def sums_other_types(rank):
    """gloo does not notice: the sizes in bytes are equal."""
    dist.all_reduce(ones(3).int() if rank else ones(3))
