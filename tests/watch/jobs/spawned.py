"""A job under `mp.spawn` whose second rank raises, while the first waits for it."""

import os

import torch
import torch.distributed as dist


def main(rank):
    dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=2)
    dist.barrier()
    if rank == 1:
        raise KeyError("boxes")  # RAISES
    dist.barrier()


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=2)
