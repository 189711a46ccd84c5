"""Jobs that hang. A comment in capitals marks each line that the report must name."""

import ctypes
import os
import re
import signal
import threading
import time

import torch
import torch.distributed as dist
from parts import Samples, batches, having, join, meet, ones, step, train, wrap
from torch import nn


def skips_long_ago(rank):
    for number in range(6000):
        if rank == 0 or number != 7:
            dist.all_reduce(ones(1))  # LOSS
        dist.all_reduce(ones(1))  # ACCURACY
    meet()


def skips_a_few_steps_ago(rank):
    for number in range(20):
        if rank == 0 or number != 7:
            dist.all_reduce(ones(1))  # FIRST
        dist.all_reduce(ones(1))  # SECOND
    dist.broadcast(ones(1), 0)
    ones(1).item()


@having(size=4)
def one_of_four_strays(rank):
    for number in range(5):
        if rank != 2 or number != 3:
            dist.all_reduce(ones(3))  # THREE WAIT
        meet()


def skips_a_batch(rank):
    model = wrap(nn.Linear(4, 4))
    for number, batch in enumerate(batches(12)):
        if rank == 1 and number == 4:
            continue
        step(model, batch)
    meet()


def has_more_batches(rank):
    train(wrap(nn.Linear(4, 4)), 5 - rank)
    meet()


def scores_on_one_rank(rank):
    model = wrap()
    train(model)
    if rank == 0:
        with torch.no_grad():
            model.eval()(ones(2, 4)).sum().item()  # SCORES
    meet()


def save_checkpoint():
    dist.barrier()  # SAVES


def writes_on_one_rank(rank):
    model = wrap(nn.Linear(4, 4))
    train(model)
    if rank == 0:
        save_checkpoint()
    train(model)


class Branches(nn.Module):
    def __init__(self, extra):
        super().__init__()
        self.stem, self.extra = nn.Linear(4, 4), extra

    def forward(self, batch, takes_branch):
        features = self.stem(batch)
        return self.extra(features) if takes_branch else features  # BRANCH


def leaves_a_layer_unused(rank):
    model = wrap(Branches(nn.Linear(4, 4)))
    for number, batch in enumerate(batches(5)):
        step(model, batch, rank == 0 or number != 3)
        meet()


def normalises_in_a_branch(rank):
    model = wrap(Branches(nn.SyncBatchNorm(4, affine=False)))
    for number, batch in enumerate(batches(5)):
        step(model, batch, rank == 0 or number != 3)


def passes_other_shapes(rank):
    for number in range(5):
        values = ones(12 if rank == 1 and number == 3 else 21)
        dist.all_reduce(values)  # SHAPES
        values.sum().item()


def waits_in_other_groups(rank):
    groups = [dist.new_group(), dist.new_group()]
    dist.all_reduce(ones(1), group=groups[rank])  # GROUPS


def cleans_up_with_a_barrier(rank):
    model = wrap(nn.Linear(4, 4))
    try:
        train(model)
        if rank == 1:
            raise ValueError("no such class")  # RAISES
        train(model)
    finally:
        meet()


def log_metrics():
    for number in range(10**6):
        with open(os.devnull, "w") as file:
            file.write(str(number))
        time.sleep(0.05)


def sleeps(rank):
    threading.Thread(target=log_metrics, daemon=True).start()
    model = wrap(nn.Linear(4, 4))
    time.sleep(1.5)  # a logger is older than the last step
    train(model)
    if rank == 1:
        time.sleep(3600)  # SLEEPS
    train(model)


def polls(rank):
    log = open(os.devnull, "w")  # noqa: SIM115
    meet()
    while rank == 1 and not os.path.exists("never"):
        print(end=" ", file=log, flush=True)
        time.sleep(0.05)  # POLLS
    meet()


def spins(rank):
    meet()
    if rank == 1:
        while True:
            pass
    meet()


def is_stopped(rank):
    meet()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    meet()


def is_killed(rank):
    model = wrap(nn.Linear(4, 4))
    train(model)
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    train(model)


def loads_for_ever(rank):
    def read(index):
        path = f"images/{index:04}.jpg"
        if rank == 1 and index == 7:
            time.sleep(3600)  # LOADS
        return path

    model = wrap(nn.Linear(4, 4))
    for batch in batches(8, read, num_workers=2):
        step(model, batch)


def retries_on_a_thread(rank):
    def read(index):
        while rank == 1 and index == 77:
            try:
                with open(__file__) as file:
                    return float(file.read())
            except ValueError:
                time.sleep(0.05)

    samples = torch.utils.data.Subset(Samples(100, read), range(70, 90))
    loader = torch.utils.data.DataLoader(samples, 2)
    prefetcher = threading.Thread(target=list, args=[loader], daemon=True)
    prefetcher.start()
    prefetcher.join()
    meet()


def strays_after_a_join(rank):
    """Before that, each rank makes calls that the other does not, all of them right."""
    model, other = wrap(), dist.new_group()
    with model.join():
        train(model, 3 + 2 * rank)

    def talk(gradient):
        dist.send(ones(1), 1) if rank == 0 else dist.recv(ones(1), 0)
        if rank == 0:
            dist.all_reduce(ones(1), group=other)

    loss = model(ones(2, 4)).sum()
    loss.register_hook(talk)
    if rank == 1:
        dist.all_reduce(ones(1), group=other, async_op=True)
    loss.backward()
    meet() if rank else dist.all_reduce(ones(5))


@having(joins_itself=True)
def names_no_backend(rank):
    join(names_backend=False)
    train(wrap(nn.Linear(4, 4)), 5 - rank)
    meet()


def spins_like_cuda(rank):
    """As in a CUDA synchronisation, the host spins in C without the GIL."""
    train(wrap(nn.Linear(4, 4)))
    os.nice(19)
    lock, c = ctypes.byref(ctypes.c_int()), ctypes.CDLL(None)
    c.pthread_spin_init(lock, 0)
    c.pthread_spin_lock(lock)
    c.pthread_spin_lock(lock)


def holds_the_gil(rank):
    def read(index):
        if rank == 0 and index == 5:
            re.match("(a+)+b", "a" * 99)  # HOLDS

    for _ in batches(8, read):
        meet()


def has_a_stuck_worker_init(rank):
    def initialise(_):
        if rank == 1:
            threading.Event().wait()  # INITIALISES

    for _ in batches(8, num_workers=1, worker_init_fn=initialise):
        meet()


@having(joins_itself=True)
def joins_late(rank):
    if rank == 1:
        time.sleep(3600)  # LATE
    join()


@having(size=3, ranks=[0, 1], joins_itself=True)
def lacks_a_rank(rank):
    join()


def leaves_a_thread(rank):
    def upload():
        threading.Event().wait()  # UPLOADS

    meet()
    if rank == 1:
        threading.Thread(target=upload, name="uploader").start()


def connects(rank):
    wrap()  # CONNECTS
