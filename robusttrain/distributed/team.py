"""The trainer's own process groups, and the one way in which it waits for a collective."""

import contextlib
import ctypes
import os
import pickle
import re
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from robusttrain.distributed.pipes import Pipes
from robusttrain.distributed.shared_sum import SharedSum
from robusttrain.errors import PeerLost
from robusttrain.launch.placement import Placement
from robusttrain.watch import heartbeat
from robusttrain.watch.board import Board, Order
from robusttrain.watch.heartbeat import Phase
from robusttrain.watch.verdict import Policy

Value = TypeVar("Value")

# The backends' clocks run on through a suspension or a debugging session, and an NCCL timeout ends
# the process. So theirs is only the last resort, behind the watcher's limit and ours.
_BACKEND_TIMEOUT = timedelta(hours=24)
_SLICE = timedelta(seconds=0.1)
_SPIN_SECONDS = 1.0
_SMALL_MESSAGE = 1024
_PIPES = "the opening of the pipes"
_LINK_ERROR = re.compile(r"gloo/transport|Connection (closed|reset) by peer|NCCL|connectFullMesh")


def is_link_error(error: BaseException) -> bool:
    network = isinstance(error, dist.DistNetworkError | dist.DistStoreError)
    return network or (isinstance(error, RuntimeError) and bool(_LINK_ERROR.search(str(error))))


def choose_device(placement: Placement) -> tuple[torch.device, bool]:
    """This rank's device, and whether its machine has a GPU for each rank."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not gpus:
        return torch.device("cpu"), False
    index = placement.local_rank % gpus if placement.world_size > 1 else torch.cuda.current_device()
    return torch.device("cuda", index), placement.local_size <= gpus


class Team:
    """Gradients, SyncBN and control each have a group. The default group is left to the user, so
    a stray collective can only stall, and never pairs with one of ours."""

    def __init__(self, placement: Placement, board: Board, policy: Policy) -> None:
        self.placement = placement
        self.rank, self.size = placement.rank, placement.world_size
        self.board = board
        self.policy = policy
        self.device = torch.device("cpu")
        self.backend = "gloo"
        self.control: Any = None
        self.gradients: Any = None
        self.sync_bn: Any = None
        self.shared_sum: SharedSum | None = None
        self._pipes: dict[Any, Pipes] = {}  # by the group that they stand in for
        self._owns_default_group = False

    def connect(self, store: dist.Store) -> None:
        self.device, has_own_gpu = choose_device(self.placement)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        store.set(f"gpu/{self.rank}", str(int(has_own_gpu and dist.is_nccl_available())))
        if all(store.get(f"gpu/{rank}") == b"1" for rank in range(self.size)):
            self.backend = "nccl"
        if self.placement.local_size == self.size:
            loopback = "lo0" if sys.platform == "darwin" else "lo"
            for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if os.name == "posix" else ():
                os.environ.setdefault(name, loopback)
        if not dist.is_initialized():
            hook = sys.excepthook
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if self.backend == "nccl" else "gloo",
                store=store,
                rank=self.rank,
                world_size=self.size,
                timeout=_BACKEND_TIMEOUT,
            )
            sys.excepthook = hook  # torch's own would put the rank before every line
            self._owns_default_group = True
        if self.size > 1:
            self.control, self.gradients, self.sync_bn = (
                dist.new_group(backend=backend, timeout=_BACKEND_TIMEOUT)
                for backend in ("gloo", self.backend, self.backend)
            )

    def open_pipes(self) -> None:
        """On one Linux machine. If any rank cannot, all raise `OSError` and stay on gloo."""
        is_local = self.placement.local_size == self.size and sys.platform == "linux"
        if self.size == 1 or not all(self.share(is_local, _PIPES)):
            return
        problem, opened, shelves = "", {}, self.board.path / "gradients.sum"
        on_cpu = self.device.type == "cpu"
        try:
            for name in ("control", "sync_bn", "gradients"):
                opened[getattr(self, name)] = Pipes(self.board.path, name, self.rank, self.size)
            if on_cpu and self.rank == 0:
                SharedSum(shelves, self.rank, self.size)
        except OSError as error:
            problem = str(error)
        problem, self._pipes = max(self.share(problem, _PIPES)), opened
        if problem:
            self._close_pipes()
            shelves.unlink(missing_ok=True)
            raise OSError(problem)
        try:
            for pipes in self._pipes.values():
                pipes.connect()
            self.shared_sum = SharedSum(shelves, self.rank, self.size) if on_cpu else None
        except OSError as error:
            raise PeerLost(f"Rank {self.rank} lost contact with the others in {_PIPES}.") from error

    def disconnect(self, in_order: bool) -> None:
        self._close_pipes()
        groups = [group for group in (self.control, self.gradients, self.sync_bn) if group]
        if not in_order and groups:
            # A group's destructor waits for its pending work, which may never end: leak them.
            for group in (*groups, dist.group.WORLD):
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
        elif self._owns_default_group:
            dist.destroy_process_group()
        else:
            for group in groups:
                dist.destroy_process_group(group)

    def free_device(self) -> None:
        """Cancel NCCL kernels that wait for a lost rank, so that the weights can be read."""
        if self.backend == "nccl" and self.size > 1:
            with contextlib.suppress(RuntimeError, AttributeError):
                dist.distributed_c10d._abort_process_group()
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def wait(self, work: Any, name: str, on_device: bool = False) -> None:
        if on_device and self.backend == "nccl":
            self._wait(lambda waited: _poll(work, waited), name)
        else:
            self._wait(lambda _: _wait_a_slice(work), name)

    def gather(self, own: torch.Tensor, group: Any, name: str) -> torch.Tensor:
        """Every rank's vector, a row each, over a gloo group or the pipes that stand in for it."""
        if self.size == 1:
            return own[None]
        if own.is_cpu and group in self._pipes:
            received = self.through_pipes(own.numpy().data, group, name)
            return torch.frombuffer(received, dtype=own.dtype).view(self.size, -1)
        rows = own.new_empty(self.size, len(own))
        self.wait(dist.all_gather(list(rows), own, group=group, async_op=True), name)
        return rows

    def through_pipes(self, own: bytes | memoryview, group: Any, name: str) -> bytearray:
        received = bytearray(own)
        slices = self._pipes[group].gather(received)
        self._wait(lambda _: next(slices, True), name)
        return received

    def _wait(self, is_done: Callable[[float], bool], name: str) -> None:
        """Wait in slices, so that signals are handled and a lost rank ends the wait."""
        beat, orders = heartbeat.current(), self.board.orders
        waited, hold = 0.0, orders[Order.HOLD]
        beat.wait_in(name)
        try:
            while not is_done(waited):
                if orders[Order.ABORT]:
                    raise PeerLost(f"Rank {self.rank} lost contact with the others in {name}.")
                waited = waited + _SLICE.total_seconds() if hold == orders[Order.HOLD] else 0.0
                hold = orders[Order.HOLD]
                key, limit = self._limit(beat.phase)
                if waited > limit:
                    raise PeerLost(
                        f"On rank {self.rank}, {name} timed out after {limit:.0f} s ({key}): "
                        "another rank never reached it."
                    )
        except (PeerLost, torch.AcceleratorError):  # a kernel's own fault is not the link's
            raise
        except (RuntimeError, BrokenPipeError) as error:
            message = f"Rank {self.rank} lost contact with the others in {name}."
            raise PeerLost(message) from error
        finally:
            beat.stop_waiting()

    def add_up(self, tensor: torch.Tensor, name: str) -> None:
        if self._pipes:
            torch.sum(self.gather(tensor, self.control, name), dim=0, out=tensor)
        elif self.size > 1:
            self.wait(dist.all_reduce(tensor, group=self.control, async_op=True), name)

    def share(self, value: Value, name: str) -> list[Value]:
        """Every rank's `value`, on every rank. A small one takes a single collective."""
        if self.size == 1:
            return [value]
        data = pickle.dumps(value)
        heads = self._exchange(len(data).to_bytes(8, "little") + data, _SMALL_MESSAGE, name)
        longest = max(int.from_bytes(head[:8], "little") for head in heads)
        if longest <= _SMALL_MESSAGE - 8:
            return [pickle.loads(head[8:]) for head in heads]
        return [pickle.loads(body) for body in self._exchange(data, longest, name)]

    def collect(self, value: Value, name: str) -> list[Value]:
        """Every rank's `value`, on rank 0 alone."""
        if self.size == 1:
            return [value]
        data = pickle.dumps(value) if self.rank else b""
        own = _padded(data, max(self.share(len(data), name)))
        parts = [torch.empty_like(own) for _ in range(self.size)] if self.rank == 0 else None
        self.wait(dist.gather(own, parts, dst=0, group=self.control, async_op=True), name)
        return [value, *(pickle.loads(part.numpy().data) for part in parts[1:])] if parts else []

    def _exchange(self, data: bytes, width: int, name: str) -> list[bytes]:
        rows = self.gather(_padded(data, width), self.control, name)
        return [row.tobytes() for row in rows.numpy()]

    def _close_pipes(self) -> None:
        while self._pipes:
            self._pipes.popitem()[1].close()

    def _limit(self, phase: Phase) -> tuple[str, float]:
        if phase == Phase.COMPUTING:
            return "guards.hang_timeout", self.policy.guards.hang_timeout
        key = "eval_timeout" if phase in (Phase.EVALUATING, Phase.SCORING) else "save_timeout"
        key = "startup_timeout" if phase <= Phase.RESTORING else key
        return f"guards.{key}", self.policy.long_limit(key)


def _padded(data: bytes, width: int) -> torch.Tensor:
    return torch.frombuffer(bytearray(data[:width].ljust(width, b"\0")), dtype=torch.uint8)


def _wait_a_slice(work: Any) -> bool:
    try:
        work.wait(_SLICE)
    except RuntimeError:
        if not work.is_completed():
            return False
        work.wait()  # raises if it failed, and returns if it ended just after the slice
    return True


def _poll(work: Any, waited: float) -> bool:
    """NCCL's `wait` only orders streams. The host has to ask whether the work is done."""
    deadline = time.perf_counter() + _SLICE.total_seconds()
    while not work.is_completed():
        if time.perf_counter() > deadline:
            return False
        time.sleep(0 if waited < _SPIN_SECONDS else 0.001)
    work.wait()
    return True
