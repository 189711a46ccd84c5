"""What the scenarios share."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

DEVICE = "cpu"
ADDRESS = "env://"


def having(**settings):
    """Settings for worlds.py: `size`, `ranks` and `joins_itself`."""

    def decorate(scenario):
        vars(scenario).update(settings)
        return scenario

    return decorate


def join(names_backend=True):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if DEVICE == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    dist.init_process_group(backend if names_backend else None, ADDRESS, rank=rank, world_size=size)


def ones(*shape):
    return torch.ones(shape, device=DEVICE)


def wrap(model=None):
    model = model or nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    return nn.parallel.DistributedDataParallel(model.to(DEVICE))


class Samples(torch.utils.data.Dataset):
    def __init__(self, length, read):
        self.length, self.read = length, read

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.read(index)
        return torch.arange(4.0) * index


def batches(count, read=int, **options):
    for batch in DataLoader(Samples(2 * count, read), 2, **options):
        yield batch.to(DEVICE)


def step(model, batch, *arguments):
    loss = model(batch, *arguments).square().mean()
    loss.backward()  # BACKWARD
    loss.item()
    return loss.detach()


def train(model, count=3):
    for batch in batches(count):
        step(model, batch)


def meet():
    dist.barrier()  # MEET
