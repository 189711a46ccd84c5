"""Look into torch's NCCL groups, and abort them. Safe to call while the main thread is blocked."""

import contextlib
import os
import pickle
import threading
from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist

from robusttrain.watch import stacks


def take_over_error_handling() -> None:
    """Call it before any group is made. torch's watchdog would end the process before it saves."""
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"  # torchrun sets 1
    os.environ.setdefault("TORCH_NCCL_RETHROW_CUDA_ERRORS", "0")


def abort_all() -> None:
    """End the kernels that wait for a peer, in the user's groups too. They leave garbage.

    Aborting a communicator can wait for the device, which a kernel of another one may be blocking.
    So each gets a thread: torch's own `_abort_process_group` takes them one after the other.
    """

    def abort(backend: Any) -> None:
        with contextlib.suppress(RuntimeError):
            backend.abort()

    threads = [threading.Thread(target=abort, args=(b,), daemon=True) for b in _backends()]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def has_failed() -> bool:
    """Whether NCCL has reported an error, such as a closed connection. torch 2.6 cannot tell."""
    return any(b.get_error().name != "SUCCESS" for b in _backends() if hasattr(b, "get_error"))


def blocking_stray_collective(own_groups: Collection[Any]) -> dict[str, str]:
    """The name and place of the oldest unfinished collective, if the user's code started it.

    On NCCL that call has long returned, so no stack shows it. The flight recorder kept its stack.
    """
    dump = torch._C._distributed_c10d._dump_nccl_trace(onlyActive=True)  # type: ignore[attr-defined]
    own = [group.group_name for group in own_groups]
    for entry in pickle.loads(dump).get("entries", []):
        if entry["process_group"][0] in own:
            break
        recorded = entry.get("frames", [])
        frames = [stacks.Frame(f["filename"], f["line"], f["name"]) for f in recorded]
        name = stacks.stray_collective(frames) or entry["profiling_name"].split(":")[-1]
        return {"name": name, "place": stacks.place(frames)}
    return {}


def _backends() -> list[Any]:
    found = []
    for group in list(dist.distributed_c10d._world.pg_map):
        with contextlib.suppress(RuntimeError):  # a group with no backend for CUDA
            found.append(group._get_backend(torch.device("cuda")))
    return [backend for backend in found if isinstance(backend, dist.ProcessGroupNCCL)]
