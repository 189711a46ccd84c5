"""The trainer's own process groups, and collectives on them that never wait without a limit."""

import ctypes
import json
import pickle
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from robusttrain.config.schema import GuardsConfig
from robusttrain.distributed import nccl, placement
from robusttrain.distributed.monitor import Monitor
from robusttrain.distributed.stopwatch import Stopwatch
from robusttrain.errors import ConfigError, PeerLost, TrainingFailed
from robusttrain.process.rank_info import RankInfo
from robusttrain.watch import heartbeat
from robusttrain.watch.blame import LINK_ERROR
from robusttrain.watch.control_dir import ControlDir, Flag
from robusttrain.watch.stalls import TimeLimits

Value = TypeVar("Value")

# A backend's timeout keeps running while a job is suspended or debugged. So it is set very long,
# and the watcher's limit and ours apply first.
_BACKEND_TIMEOUT = timedelta(hours=24)
_SLICE = timedelta(seconds=0.1)
_SPIN_SECONDS = 1.0
_POST_SECONDS = 1.0
_SMALL_MESSAGE = 1024
# One collective, under its new name and its old one.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


def is_link_error(error: BaseException) -> bool:
    network = isinstance(error, dist.DistNetworkError | dist.DistStoreError)
    return network or (isinstance(error, RuntimeError) and bool(LINK_ERROR.search(str(error))))


def choose_device(rank_info: RankInfo) -> tuple[torch.device, bool]:
    """This rank's likely device, and whether it sees a GPU for each rank of its machine."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not gpus:
        return torch.device("cpu"), False
    index = rank_info.local_rank % gpus if rank_info.world_size > 1 else torch.cuda.current_device()
    return torch.device("cuda", index), rank_info.local_size <= gpus


class Communicator:
    """Gradients, SyncBN and control each have a group. The default group is left to the user, so
    a collective of the user's can stall, but is never matched with one of ours.

    Control is on the host, over gloo. The other two are on the device, and never run together:
    NCCL can deadlock when two communicators run at once.
    """

    def __init__(self, rank_info: RankInfo, control: ControlDir, guards: GuardsConfig) -> None:
        self.rank_info = rank_info
        self.rank, self.world_size = rank_info.rank, rank_info.world_size
        self.control = control
        self.limits = TimeLimits(guards)
        self.device = torch.device("cpu")
        self.backend = "gloo"
        self.store: Any = None
        self.control_group: Any = None
        self.gradient_group: Any = None
        self.sync_bn_group: Any = None
        self.monitor = Monitor(self.device, uses_nccl=False)
        self.stopwatch = Stopwatch(self.device)
        self.notices: list[str] = []  # of fallbacks, for the caller of `connect` to announce
        self._pending: list[tuple[Any, str]] = []
        self._latest: tuple[Any, str] | None = None  # the last collective that a stream waits for
        self._owns_default_group = False

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def connect(self, store: dist.Store) -> None:
        self.store = store
        self.device, has_own_gpu = choose_device(self.rank_info)
        if self.rank_info.found_locally:
            has_own_gpu = self._share_out_gpus()
        if self.on_gpu:
            torch.cuda.set_device(self.device)
        if all(self._tell_all("gpu", has_own_gpu and dist.is_nccl_available())):
            self.backend = "nccl"
            nccl.take_over_error_handling()
        self._choose_interfaces()
        if not dist.is_initialized():
            hook = sys.excepthook
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if self.backend == "nccl" else "gloo",
                store=store,
                rank=self.rank,
                world_size=self.world_size,
                timeout=_BACKEND_TIMEOUT,
            )
            sys.excepthook = hook  # torch's hook would prefix every line with the rank
            self._owns_default_group = True
        if self.world_size == 1:
            return
        self.control_group, self.gradient_group, self.sync_bn_group = (
            dist.new_group(backend=backend, timeout=_BACKEND_TIMEOUT)
            for backend in ("gloo", self.backend, self.backend)
        )
        self.stopwatch = Stopwatch(self.device)
        self.monitor = Monitor(self.device, uses_nccl=self.backend == "nccl")
        if self.backend == "nccl":
            self.monitor.repeat(partial(self._check_peers, _StallTimer()), _SLICE.total_seconds())
            self.monitor.repeat(partial(self._post_gpu_wait, _StallTimer()), _POST_SECONDS)

    def disconnect(self, cleanly: bool) -> None:
        self.monitor.close()
        groups = list(filter(None, (self.control_group, self.gradient_group, self.sync_bn_group)))
        if groups and (not cleanly or self.monitor.has_aborted):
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
        self.monitor.abort()
        heartbeat.note_progress()
        if self.on_gpu:
            torch.cuda.synchronize(self.device)

    def raise_if_aborted(self) -> None:
        """Aborted collectives leave garbage, so nothing computed after an abort may be used."""
        if self.monitor.failure:
            raise self.monitor.failure

    def wait(self, work: Any, name: str, on_device: bool = False) -> None:
        """Make what follows wait for `work`. On NCCL the stream waits, and the host goes on."""
        if on_device and self.backend == "nccl":
            self.raise_if_aborted()
            self._latest = work, name
            work.wait()
        else:
            self._wait(lambda _: _wait_a_slice(work), name)

    def read(self, values: torch.Tensor, name: str) -> Any:
        """`values.tolist()`, on all ranks together, once every collective before it succeeded."""
        if self.monitor.uses_nccl:
            done = torch.cuda.Event()
            done.record()
            self._wait(partial(_poll, done), name)
        numbers = values.tolist()
        self.raise_if_aborted()
        self.stopwatch.publish()
        if self.monitor.uses_nccl:
            # Another rank's abort can end a collective here too, with partial sums and no error.
            # That rank never joins this all-reduce, so the partial sums are not used.
            self.wait(
                dist.all_reduce(torch.zeros(1), group=self.control_group, async_op=True), name
            )
        return numbers

    def add_pending(self, work: Any, name: str) -> None:
        """Let a collective of the gradient group overlap with the computation."""
        self._pending.append((work, name))

    def wait_for_pending(self) -> None:
        if self._pending:
            with self.stopwatch:
                while self._pending:
                    self.wait(*self._pending.pop(0), on_device=True)

    def all_gather(self, own: torch.Tensor, group: Any, name: str) -> torch.Tensor:
        """Every rank's vector, as the rows of a matrix."""
        on_device = group is not self.control_group
        if on_device:
            self.wait_for_pending()
        rows = own.new_empty(self.world_size * len(own))
        with self.stopwatch:
            self.wait(_all_gather(rows, own, group=group, async_op=True), name, on_device)
        return rows.view(self.world_size, -1)

    def all_reduce(self, tensor: torch.Tensor, name: str) -> None:
        if self.world_size > 1:
            with self.stopwatch:
                self.wait(dist.all_reduce(tensor, group=self.control_group, async_op=True), name)

    def all_gather_object(self, value: Value, name: str) -> list[Value]:
        """Every rank's `value`, on every rank. A small one takes a single collective."""
        if self.world_size == 1:
            return [value]
        data = pickle.dumps(value)
        heads = self._exchange(len(data).to_bytes(8, "little") + data, _SMALL_MESSAGE, name)
        longest = max(int.from_bytes(head[:8], "little") for head in heads)
        if longest <= _SMALL_MESSAGE - 8:
            return [pickle.loads(head[8:]) for head in heads]
        return [pickle.loads(body) for body in self._exchange(data, longest, name)]

    def broadcast_object(self, value: Value, name: str) -> Value:
        """Rank 0's `value`, on every rank. It is also a barrier."""
        return self.all_gather_object(value, name)[0]

    def barrier(self, name: str) -> None:
        self.all_gather_object(None, name)

    def gather_object(self, value: Value, name: str) -> list[Value]:
        """Every rank's `value`, on rank 0 alone."""
        if self.world_size == 1:
            return [value]
        data = pickle.dumps(value) if self.rank else b""
        own = _padded(data, max(self.all_gather_object(len(data), name)))
        parts = [torch.empty_like(own) for _ in range(self.world_size)] if self.rank == 0 else None
        self.wait(dist.gather(own, parts, dst=0, group=self.control_group, async_op=True), name)
        return [value, *(pickle.loads(part.numpy().data) for part in parts[1:])] if parts else []

    def _tell_all(self, topic: str, value: Any) -> list[Any]:
        """Every rank's `value`, before there is a group."""
        self.store.set(f"{topic}/{self.rank}", json.dumps(value))
        return [json.loads(self.store.get(f"{topic}/{rank}")) for rank in range(self.world_size)]

    def _share_out_gpus(self) -> bool:
        """Slurm's tasks and Kubernetes' pods may each see their own GPUs, or all the same ones."""
        visible = self._tell_all("visible", placement.visible_gpus())
        chosen = placement.assign_gpus(visible)
        if own := chosen[self.rank]:
            self.device = torch.device("cuda", visible[self.rank].index(own))
        if self.rank == 0 and (unused := {gpu for seen in visible for gpu in seen} - {*chosen}):
            self.notices.append(
                f"Each of the {self.world_size} ranks takes one GPU, which leaves {len(unused)} "
                "unused. Start one process for each GPU, or torchrun on each machine."
            )
        return bool(own) and chosen.count(own) == 1

    def _choose_interfaces(self) -> None:
        found = placement.interface_problems()
        wrong = {backend: found[backend] for backend in found if backend in ("gloo", self.backend)}
        if self.rank_info.local_size == self.world_size:
            placement.use_loopback(despite_setting=list(wrong))
            if self.rank == 0 and self.world_size > 1:
                self.notices += [f"{text} The ranks use loopback." for text in wrong.values()]
        elif all_wrong := [t for own in self._tell_all("wrong", [*wrong.values()]) for t in own]:
            raise ConfigError(f"{all_wrong[0]} Name the one that leads to the other machines.")

    def _exchange(self, data: bytes, width: int, name: str) -> list[bytes]:
        rows = self.all_gather(_padded(data, width), self.control_group, name)
        return [row.tobytes() for row in rows.numpy()]

    def _wait(self, is_done: Callable[[float], bool], name: str) -> None:
        """Wait in slices, so that signals are handled and a lost rank ends the wait."""
        beat, timer = heartbeat.current(), _StallTimer()
        beat.wait_in(name)
        try:
            while not is_done(timer.waited):
                self.raise_if_aborted()
                if self.control.flags[Flag.ABORT]:
                    raise self._lost(name)
                if failure := self._timeout(timer, name):
                    raise failure
        except TrainingFailed:
            raise
        except RuntimeError as error:
            raise self._lost(name) from error
        finally:
            beat.stop_waiting()

    def _check_peers(self, timer: "_StallTimer") -> PeerLost | None:
        """The checks of `_wait`, for a main thread that is blocked behind an NCCL kernel."""
        name = self._latest[1] if self._latest else "a collective"
        if self.control.flags[Flag.ABORT]:
            return self._lost(name)
        if nccl.has_failed():
            return PeerLost(f"{self._lost(name)} NCCL met an error, which NCCL_DEBUG=WARN prints.")
        failure = self._timeout(timer, name)
        return failure if failure and self._gpu_waits() else None

    def _gpu_waits(self) -> bool:
        return self._latest is not None and not nccl.is_finished(self._latest[0])

    def _post_gpu_wait(self, timer: "_StallTimer") -> None:
        """Tell the watcher if a collective blocks this rank's GPU, which no stack shows."""
        beat = heartbeat.current()
        position = [beat.data.tick, beat.data.collectives]
        if timer.count(position, _POST_SECONDS):
            stray = nccl.blocking_stray_collective([self.gradient_group, self.sync_bn_group])
            facts = {"position": position, "waits": self._gpu_waits(), **stray}
            self.control.post(f"gpu-{self.rank}", facts)

    def _lost(self, name: str) -> PeerLost:
        return PeerLost(f"Rank {self.rank} lost contact with the others in {name}.")

    def _timeout(self, timer: "_StallTimer", name: str) -> PeerLost | None:
        """Count one more slice. The timer restarts while the watcher sees progress."""
        beat = heartbeat.current()
        key, limit = self.limits.for_collective(beat.phase)
        progress = beat.data.tick, self.control.flags[Flag.EXTEND_DEADLINE]
        if timer.count(progress, _SLICE.total_seconds()) <= limit:
            return None
        return PeerLost(
            f"On rank {self.rank}, {name} timed out after {limit:.0f} s (guards.{key}): "
            "another rank never reached it."
        )


class _StallTimer:
    """Adds up slices instead of reading the clock, so that a suspension does not count."""

    def __init__(self) -> None:
        self.waited = 0.0
        self._progress: object = None

    def count(self, progress: object, seconds: float) -> float:
        """The time for which `progress` has stayed the same."""
        self.waited = self.waited + seconds if progress == self._progress else 0.0
        self._progress = progress
        return self.waited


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


def _poll(event: torch.cuda.Event, waited: float) -> bool:
    deadline = time.perf_counter() + _SLICE.total_seconds()
    while not event.query():
        if time.perf_counter() > deadline:
            return False
        time.sleep(0 if waited < _SPIN_SECONDS else 0.001)
    return True
