"""Inspect torch's NCCL groups, and abort them. Safe to call while the main thread is blocked."""

import contextlib
import importlib
import os
import pickle
import threading
import time
from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist

from robusttrain.watch import stacks

_ABORT_SECONDS = 5.0


def take_over_error_handling() -> None:
    """Call it before any group is made. torch's watchdog would end the process before it saves."""
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"  # torchrun sets 1
    os.environ.setdefault("TORCH_NCCL_RETHROW_CUDA_ERRORS", "0")
    if torch.__version__ < "2.7":  # since then, the flight recorder is on by default
        os.environ.setdefault("TORCH_NCCL_TRACE_BUFFER_SIZE", "2000")
    # This launcher of compiled kernels holds the GIL. On a full queue, no thread could abort.
    compiler = importlib.import_module("torch._inductor.config")
    if hasattr(compiler, "use_static_cuda_launcher"):
        compiler.use_static_cuda_launcher = False  # type: ignore[attr-defined]


def abort_all() -> None:
    """End the kernels that wait for a peer, in the user's groups too. They leave garbage.

    Aborting a communicator can wait for the device, which a kernel of another one may be blocking.
    So each gets a thread: torch's own `_abort_process_group` takes them one after the other.
    """

    def abort(backend: Any) -> None:
        with contextlib.suppress(RuntimeError):
            backend.abort()

    threads = [threading.Thread(target=abort, args=(b,), daemon=True) for b in _backends(_groups())]
    for thread in threads:
        thread.start()
    # The kernels end at once, but NCCL's clean-up can wait for a dead peer for much longer.
    deadline = time.monotonic() + _ABORT_SECONDS
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))


def is_finished(work: Any) -> bool:
    """As torch's watchdog last saw it. Asking CUDA ourselves could block while we hold the GIL."""
    return bool(work.get_future_result().done())


def has_failed() -> bool:
    """Whether NCCL has reported an error, such as a closed connection. torch 2.6 cannot tell."""
    able = [backend for backend in _backends(_groups()) if hasattr(backend, "get_error")]
    return any(backend.get_error().name != "SUCCESS" for backend in able)


def blocking_stray_collective(own_groups: Collection[Any]) -> dict[str, str]:
    """The name and place of the oldest unfinished collective, if the user's code started it.

    On NCCL that call has returned, so no stack shows it. The flight recorder kept its stack.
    """
    own = [group.group_name for group in own_groups]
    users = [group for group in _groups() if group.group_name not in own]
    if not any(backend._get_sequence_number_for_group() for backend in _backends(users)):
        return {}  # the dump asks CUDA while it holds the GIL, so avoid it if possible
    dump = torch._C._distributed_c10d._dump_nccl_trace(onlyActive=True)  # type: ignore[attr-defined]
    for entry in pickle.loads(dump).get("entries", []):
        if entry["process_group"][0] in own:
            break
        recorded = entry.get("frames", [])
        frames = [stacks.Frame(f["filename"], f["line"], f["name"]) for f in recorded]
        name = stacks.stray_collective(frames) or entry["profiling_name"].split(":")[-1]
        return {"name": name, "place": stacks.place(frames)}
    return {}


def _groups() -> list[Any]:
    return list(dist.distributed_c10d._world.pg_map)


def _backends(groups: list[Any]) -> list[Any]:
    found = []
    for group in groups:
        with contextlib.suppress(RuntimeError):  # a group with no backend for CUDA
            found.append(group._get_backend(torch.device("cuda")))
    return [backend for backend in found if isinstance(backend, dist.ProcessGroupNCCL)]
