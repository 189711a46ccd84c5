"""A loader worker: it answers requests until its rank closes the channel."""

import contextlib
import os
import sys
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch.utils.data._utils import collate as torch_collate
from torch.utils.data._utils import worker as torch_worker

from robusttrain.data.inheritance import inherit, inherit_process
from robusttrain.data.reading import Reader
from robusttrain.data.seeding import mix
from robusttrain.data.transport import Payload, receive
from robusttrain.errors import RobustTrainError
from robusttrain.process.rank_info import RankInfo
from robusttrain.process.signals import ignore_stop_signals
from robusttrain.watch import heartbeat, stacks
from robusttrain.watch.control_dir import ControlDir
from robusttrain.watch.heartbeat import Phase

LOAD = "load"  # the message that a new copy of the reader follows
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")


@dataclass(frozen=True)
class WorkerSetup:
    control: ControlDir
    rank_info: RankInfo
    index: int
    count: int
    default_dtype: torch.dtype


class WorkerError(RuntimeError):
    """An exception from a worker, with the traceback that it had there."""

    def __init__(self, summary: str, trace: str, place: str, at_start: bool) -> None:
        super().__init__(summary, trace, place, at_start)
        self.summary, self.trace, self.place, self.at_start = summary, trace, place, at_start

    def __str__(self) -> str:
        return f"in a loader worker:\n{self.trace}"


def serve(channel: Connection) -> None:
    ignore_stop_signals()
    with contextlib.suppress(EOFError, ConnectionError):
        setup = channel.recv()
        setup.control.register(setup.control.worker_heartbeat(os.getpid()))
        setup.control.record_crashes()
        while True:
            method, arguments = channel.recv()
            try:
                if method == LOAD:
                    reader = _load(channel, setup)
                else:
                    _reply(channel, getattr(reader, method)(*arguments))
            except Exception as error:
                _reply(channel, _portable(error, at_start=method == LOAD))
                if method == LOAD:
                    return
            heartbeat.current().enter(Phase.FETCHING)


def _load(channel: Connection, setup: WorkerSetup) -> Reader:
    process, settings = channel.recv()
    inherit_process(process)  # first, since the dataset's classes may need the import path
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, "1"), **setup.rank_info.as_environment())
    torch.set_num_threads(1)
    torch.set_default_dtype(setup.default_dtype)
    reader: Reader = receive(channel, mapped=True)
    inherit(settings)
    reader.worker = setup.index
    if "cv2" in sys.modules:
        sys.modules["cv2"].setNumThreads(0)
    # What `torch.utils.data.get_worker_info()` returns; torch has no public way to set it.
    torch_worker._worker_info = torch_worker.WorkerInfo(
        id=setup.index,
        num_workers=setup.count,
        seed=mix(reader.seed, reader.rank, setup.index) >> 1,
        dataset=reader.dataset,
    )
    torch_collate.default_collate_fn_map[torch.Tensor] = _stack_privately
    if reader.is_stream and not torch.distributed.is_initialized():
        _answer_rank_queries(setup.rank_info)
    return reader


def _stack_privately(batch: Any, **options: Any) -> torch.Tensor:
    """Hide the worker info, or torch's `default_collate` would stack into /dev/shm."""
    info, torch_worker._worker_info = torch_worker._worker_info, None
    try:
        return torch_collate.collate_tensor_fn(batch, **options)
    finally:
        torch_worker._worker_info = info


def _answer_rank_queries(rank_info: RankInfo) -> None:
    """Make `dist.get_rank()` work here, as in a DataLoader's worker: streams shard by it."""
    dist: Any = torch.distributed
    dist.Backend.register_backend(
        "ranks_only",
        lambda store, rank, size, timeout: dist.ProcessGroup(rank, size),
        devices="cpu",
    )
    size = rank_info.world_size
    dist.init_process_group(
        "ranks_only", store=dist.HashStore(), rank=rank_info.rank, world_size=size
    )


def _reply(channel: Connection, value: Any) -> None:
    with contextlib.closing(Payload(value, receiver_knows_main=True)) as payload:
        payload.send(channel)


def _portable(error: Exception, at_start: bool) -> Exception:
    if isinstance(error, RobustTrainError):
        return error
    trace = "".join(traceback.format_exception(error))
    summary = f"{type(error).__name__}: {error}"
    return WorkerError(summary, trace, stacks.place_of_error(error), at_start)
