"""Check that ranks can communicate, share a disk, and have the same config, data and weights."""

import secrets
import socket
import time
import zlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from robusttrain.distributed.communicator import Communicator
from robusttrain.errors import ConfigError, PeerLost, TrainingFailed
from robusttrain.rundir.folder import RunFolder
from robusttrain.watch import heartbeat
from robusttrain.watch.waits import Waits
from robusttrain.wording import listed

_PROBE_SIZE = 2**18
_SHOWN_DIFFERENCES = 5
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def probe_links(comm: Communicator) -> None:
    """Run one collective with a known result on each group, before training depends on it."""
    groups = {
        "control": comm.control_group,
        "gradient": comm.gradient_group,
        "SyncBN": comm.sync_bn_group,
    }
    for name, group in groups.items() if comm.world_size > 1 else ():
        on_device = group is not comm.control_group
        ramp = torch.arange(_PROBE_SIZE, device=comm.device if on_device else "cpu") % 251 + 1
        values = (ramp * (comm.rank + 1)).float()
        kind = "all-gather" if group is comm.sync_bn_group else "all-reduce"
        what = f"the first {kind} ({name} group, {comm.backend if on_device else 'gloo'})"
        heartbeat.note_progress()  # each group has the whole time limit
        heartbeat.current().wait_in(what)  # NCCL connects inside the call, and may hang there
        if group is comm.sync_bn_group:
            values = comm.all_gather(values, group, what).sum(0)
        else:
            comm.wait(dist.all_reduce(values, group=group, async_op=True), what, on_device)
        expected = ramp * (comm.world_size * (comm.world_size + 1) // 2)
        if wrong := comm.read((values != expected).sum(), what):
            raise PeerLost(
                f"On rank {comm.rank}, {what} returned wrong values ({wrong} of {_PROBE_SIZE}). "
                "The link between the devices damages data: run `robusttrain doctor`."
            )


def require_shared_folder(comm: Communicator, folder: RunFolder) -> None:
    if comm.rank_info.local_size == comm.world_size:
        return
    name = "the check for a shared disk"
    token = folder.logs / f".shared-{secrets.token_hex(8)}"
    if comm.rank == 0:
        token.touch()
    token = token.with_name(comm.broadcast_object(token.name, name))
    deadline = time.monotonic() + Waits.shared_disk
    while token not in folder.logs.glob(".shared-*") and time.monotonic() < deadline:
        time.sleep(0.2)
    seen = comm.all_gather_object((token.exists(), socket.gethostname()), name)
    if comm.rank == 0:
        token.unlink()
    if blind := [f"rank {rank} on {host}" for rank, (sees, host) in enumerate(seen) if not sees]:
        raise ConfigError(
            f"run.dir is '{folder.name}', which is not on a shared disk: {', '.join(blind)} cannot "
            "see what rank 0 wrote there. Any machine must be able to save and resume the run, so "
            "set run.dir to a folder that all of them mount."
        )


def require_same_freezing(comm: Communicator, model: nn.Module) -> None:
    """Otherwise the gradients of different parameters would be added to each other."""
    facts = {name: f"requires_grad={p.requires_grad}" for name, p in model.named_parameters()}
    if found := differences(comm, facts, "the comparison of the frozen parameters"):
        raise TrainingFailed(
            f"The ranks do not train the same parameters:{found}\nFreeze and thaw the same "
            "parameters on every rank, at the same step."
        )


def differences(comm: Communicator, facts: Mapping[str, Any], name: str) -> str:
    """A line for each fact on which a rank differs from rank 0, with both values."""
    first, *others = comm.all_gather_object(dict(facts), name)
    lines = [
        f"{key}: rank 0 has {first.get(key, 'none')}, rank {rank} has {other.get(key, 'none')}"
        for rank, other in enumerate(others, 1)
        for key in {**first, **other}
        if first.get(key) != other.get(key)
    ]
    return "\n  " + listed(lines, _SHOWN_DIFFERENCES, separator="\n  ") if lines else ""


def weight_differences(comm: Communicator, state: Mapping[str, Any]) -> str:
    """Like `differences`, for tensors. Unless one differs, only a checksum of each is sent."""
    if comm.world_size == 1:
        return ""
    name = "the comparison of the replicas"
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
    sums = checksums(tensors, comm.device)
    layout = repr([(key, tensor.shape, tensor.dtype) for key, tensor in tensors.items()])
    if len(set(comm.all_gather_object(zlib.crc32(f"{layout}{sums}".encode()), name))) == 1:
        return ""
    facts = {
        key: f"shape {list(tensor.shape)}, mean {float(tensor.detach().double().mean()):.9g}, "
        f"checksum {sums[key] % 2**32:08x}"
        for key, tensor in tensors.items()
    }
    return differences(comm, facts, name) or "\n  the order or the dtype of the parameters"


def checksums(tensors: Mapping[str, Tensor], device: torch.device) -> dict[str, int]:
    sums = [_checksum(tensor).to(device) for tensor in tensors.values()]
    return dict(zip(tensors, torch.stack(sums).tolist() if sums else [], strict=True))


def in_memory_order(tensor: Tensor) -> Tensor:
    """The elements as one vector, with no copy even if the tensor is channels-last."""
    if tensor.is_contiguous():
        return tensor.view(-1)
    axes = sorted(range(tensor.dim()), key=lambda axis: -tensor.stride()[axis])
    return tensor.permute(axes).reshape(-1)


def _checksum(tensor: Tensor) -> Tensor:
    """The sum of the bits as integers, which any single change alters."""
    bits = in_memory_order(tensor.detach()).view(_INTEGERS.get(tensor.element_size(), torch.int32))
    return bits.sum(dtype=torch.int32)
