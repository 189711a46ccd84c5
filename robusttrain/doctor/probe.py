"""The probes, as a program: `python -m robusttrain.doctor.probe FOLDER SECONDS NAME ...`.

Each process records its stage and its result in its own file in FOLDER, so that the doctor
can say how far a probe got before it hung or crashed.
"""

import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from robusttrain.doctor.gpu import find_obstacle, kernel_problem, wrong_result
from robusttrain.rundir.files import append_line

Note = Callable[..., None]

# NCCL picks its protocol by message size, so one small test could miss a broken protocol.
_ALL_REDUCE_LENGTHS = (1, 2**14, 2**22)


def inventory(note: Note) -> None:
    import torch

    note(stage="starting CUDA")
    obstacle = find_obstacle(every_gpu=True)
    count = torch.cuda.device_count() if not obstacle and torch.cuda.is_available() else 0
    gpus = [torch.cuda.get_device_properties(index) for index in range(count)]
    has_nccl = torch.distributed.is_available() and torch.distributed.is_nccl_available()
    note(stage="running a kernel on the CPU")
    note(
        torch=torch.__version__,
        cuda=torch.version.cuda,
        nccl=".".join(map(str, torch.cuda.nccl.version())) if has_nccl else None,
        cpu=torch.backends.cpu.get_cpu_capability(),
        gpus=[[gpu.name, gpu.total_memory, f"{gpu.major}.{gpu.minor}"] for gpu in gpus],
        obstacle=obstacle and [obstacle.finding, obstacle.fix],
        problem=wrong_result("cpu"),
    )


def vision(note: Note) -> None:
    import torch

    note(stage="importing torchvision")
    import torchvision

    kept = torchvision.ops.nms(torch.tensor([[0.0, 0, 9, 9], [0, 0, 9, 8]]), torch.ones(2), 0.5)
    note(problem=None if len(kept) == 1 else "gave a wrong result for nms.")


def all_reduce(backend: str, note: Note, rank: int, ranks: int, folder: Path) -> None:
    import torch
    import torch.distributed as dist

    note(stage="joining the group")
    device = torch.device("cuda", rank) if backend == "nccl" else torch.device("cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    store = dist.FileStore(str(folder / "store"), ranks)
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=ranks, timeout=timedelta(hours=1)
    )
    problem = None
    for length in _ALL_REDUCE_LENGTHS:
        note(stage=f"in an all-reduce of {length:,} values")
        pattern = (torch.arange(length) % 251 + 1).float()
        values = (pattern * (rank + 1)).to(device)
        started = time.perf_counter()
        dist.all_reduce(values)
        received = values.cpu()
        seconds = time.perf_counter() - started
        if wrong := int((received != pattern * (ranks * (ranks + 1) // 2)).sum()):
            problem = f"got {wrong:,} of {length:,} values wrong."
    # A rank that left early would look like a broken link to one that is still receiving.
    note(stage="waiting for the others")
    store.set(f"done{rank}", "")
    store.wait([f"done{other}" for other in range(ranks)])
    note(problem=problem, seconds=seconds, size=4 * length)


def _run_rank(name: str, rank: int, ranks: int, folder: Path, deadline: float) -> None:
    _die_at(deadline)
    note = partial(_note, folder, rank)
    try:
        if name == "inventory":
            inventory(note)
        elif name == "vision":
            vision(note)
        elif name == "kernels":
            note(stage="running a kernel")
            note(problem=kernel_problem(rank))
        else:
            all_reduce(name, note, rank, ranks, folder)
    except Exception as error:
        note(problem=f"raised {type(error).__name__}: {' '.join(str(error).split())[:400]}")
    os._exit(0)  # tearing down a broken communicator can hang


def _note(folder: Path, rank: int, **facts: Any) -> None:
    append_line(folder / f"{rank}.jsonl", facts)


def _die_at(deadline: float) -> None:
    """Normally the doctor kills a late probe. This alarm ends it if the doctor was killed first."""
    if hasattr(signal, "alarm"):
        signal.alarm(max(1, round(deadline - time.time())))


def main(folder: str, seconds: str, name: str, ranks: str) -> None:
    deadline = time.time() + float(seconds) + 2
    _die_at(deadline)
    import torch  # noqa: F401  # once for all ranks: they are forked before CUDA starts

    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    processes = [
        context.Process(target=_run_rank, args=(name, rank, int(ranks), Path(folder), deadline))
        for rank in range(int(ranks))
    ]
    for process in processes:
        process.start()
    running = {process.sentinel: (rank, process) for rank, process in enumerate(processes)}
    while running:
        for sentinel in wait(list(running)):
            rank, process = running.pop(sentinel)
            process.join()
            if code := process.exitcode:
                cause = signal.Signals(-code).name if code < 0 else f"exit status {code}"
                _note(Path(folder), rank, problem=f"died of {cause}.")
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
