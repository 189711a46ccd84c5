"""Act on low host memory before the kernel does."""

import contextlib
import enum
import os
import shutil
from collections import Counter
from dataclasses import dataclass

import psutil

from robusttrain.watch.resources import MemoryState, gigabytes, memory_limits, memory_state

_SHARED_MEMORY = "/dev/shm"
_GIB = 2**30
_RECYCLE_INTERVAL = 2.0
_SECONDS_TO_STOP = 3.0
_SEARCH_INTERVAL = 5.0  # for a cgroup limit that was set after the start


class Pressure(enum.Enum):
    NONE = 0
    LOW = 1
    CRITICAL = 2


def pressure(state: MemoryState, growth_per_second: float) -> Pressure:
    """Subtracts the expected growth from the free memory, since stopping takes a few seconds."""
    reserve = min(0.04 * state.limit, _GIB)
    ahead = min(max(growth_per_second, 0) * _SECONDS_TO_STOP, 3 * reserve)
    if state.available - ahead < reserve:
        return Pressure.CRITICAL
    return Pressure.LOW if state.available - 2 * ahead < 3 * reserve else Pressure.NONE


@dataclass(frozen=True)
class MemoryAlarm:
    message: str
    recycle: bool = False
    stop: bool = False


class MemoryGauge:
    """The free memory, and how fast it is shrinking."""

    def __init__(self) -> None:
        self.limits, self.since_search = memory_limits(), 0.0
        self.available: int | None = None
        self.growth = 0.0

    def read(self, elapsed: float) -> MemoryState:
        self.since_search += elapsed
        if self.since_search >= _SEARCH_INTERVAL:
            self.limits, self.since_search = memory_limits(), 0.0
        return memory_state(self.limits)

    def judge(self, state: MemoryState, elapsed: float) -> Pressure:
        if self.available is not None and elapsed > 0:
            self.growth += 0.3 * ((self.available - state.available) / elapsed - self.growth)
        self.available = state.available
        return pressure(state, self.growth)


class MemoryGuard:
    def __init__(self, budget_gb: float | None) -> None:
        self.budget = int(budget_gb * _GIB) if budget_gb else None
        self.gauge = MemoryGauge()
        self.since_recycle: float | None = None
        self.warned: set[str] = set()

    def check(self, ranks: dict[int, int], elapsed: float) -> MemoryAlarm | None:
        """`ranks` maps each rank to its process."""
        state = self._within_budget(self.gauge.read(elapsed), ranks)
        level = self.gauge.judge(state, elapsed)
        if self.since_recycle is not None:
            self.since_recycle += elapsed
        if level is Pressure.NONE:
            return self._check_shared_memory()
        just_recycled = self.since_recycle is not None and self.since_recycle < _RECYCLE_INTERVAL
        if level is Pressure.LOW and just_recycled:
            return None
        holders = _holders(ranks)
        in_workers = sum(size for name, size in holders.items() if "workers" in name)
        # Recycling is worth a try only if the workers hold enough to matter.
        can_recycle = in_workers > 0.05 * state.limit
        message = low_memory(state, holders)
        if can_recycle and not just_recycled:
            self.since_recycle = 0.0
            return MemoryAlarm(f"{message} Recycling the loader workers.", recycle=True)
        nearly_out = pressure(state, 0) is Pressure.CRITICAL
        if level is Pressure.CRITICAL and (nearly_out or not can_recycle):
            fix = "Look for a cache or list that grows, lower data.workers, or allow more memory."
            return MemoryAlarm(
                f"{message} Saving and stopping before it runs out. {fix}", stop=True
            )
        return self._once("memory", message)

    def _within_budget(self, state: MemoryState, ranks: dict[int, int]) -> MemoryState:
        if self.budget:
            left = max(self.budget - sum(_holders(ranks).values()), 0)
            if left < state.available:
                return MemoryState(left, self.budget, "guards.memory_limit_gb")
        return state

    def _check_shared_memory(self) -> MemoryAlarm | None:
        if "shm" in self.warned or not (state := shared_memory_if_full()):
            return None
        fix = "The loaders do not use it, but NCCL does: free it, or raise Docker's --shm-size."
        return self._once("shm", f"{full_shared_memory(state, {})} {fix}")

    def _once(self, topic: str, message: str) -> MemoryAlarm | None:
        if topic in self.warned:
            return None
        self.warned.add(topic)
        return MemoryAlarm(message)


def low_memory(state: MemoryState, holders: dict[str, int]) -> str:
    listed = sorted(holders.items(), key=lambda holder: -holder[1])
    listed.append(("other processes", state.limit - state.available - sum(holders.values())))
    return (
        f"Host memory is low: {gigabytes(state.available)} free of {gigabytes(state.limit)} "
        f"({state.source}). Held by: "
        + ", ".join(f"{name} {gigabytes(size)}" for name, size in listed if size > 2**20)
        + "."
    )


def shared_memory_if_full() -> MemoryState | None:
    with contextlib.suppress(OSError):
        total, _, free = shutil.disk_usage(_SHARED_MEMORY)
        if free < 0.1 * total:
            return MemoryState(free, total, _SHARED_MEMORY)
    return None


def full_shared_memory(state: MemoryState, users: dict[int, str]) -> str:
    """`users` names the processes to ask for the files that they use."""
    largest = [f"{name} {gigabytes(size)}" for name, size in _shared_files(users)]
    return (
        f"{state.source} is nearly full: {gigabytes(state.available)} free of "
        f"{gigabytes(state.limit)}. Held by: {', '.join(largest) or 'unlinked files'}."
    )


def _shared_files(users: dict[int, str]) -> list[tuple[str, int]]:
    """The largest holders. torch unlinks its files, so those are found by who has them mapped."""
    files: dict[int, tuple[str, int]] = {}  # by inode
    with contextlib.suppress(OSError):
        for entry in os.scandir(_SHARED_MEMORY):
            with contextlib.suppress(OSError):
                files[entry.inode()] = entry.name, entry.stat().st_size
    for pid, name in users.items():
        with contextlib.suppress(OSError), open(f"/proc/{pid}/maps", errors="replace") as maps:
            for line in maps:
                if f" {_SHARED_MEMORY}/" in line:
                    addresses, _, _, _, inode = line.split()[:5]
                    start, end = (int(address, 16) for address in addresses.split("-"))
                    files[int(inode)] = name, end - start
    sizes: Counter[str] = Counter()
    for name, size in files.values():
        sizes[name] += size
    return sizes.most_common(3)


def _holders(ranks: dict[int, int]) -> dict[str, int]:
    holders = {}
    for rank, pid in ranks.items():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            holders[f"rank {rank}"] = held_by(process)
            for child in process.children():
                holders[f"rank {rank}"] += held_by(child)
                if workers := sum(map(held_by, child.children(recursive=True))):
                    holders[f"rank {rank}'s loader workers"] = workers
    return holders


def held_by(process: psutil.Process) -> int:
    """Pages shared after a fork count once. Mapped files do not count: they can be dropped."""
    with contextlib.suppress(OSError, KeyError), open(f"/proc/{process.pid}/smaps_rollup") as file:
        sizes = {line.split()[0]: line.split()[1] for line in file}
        return (int(sizes["Pss_Anon:"]) + int(sizes["Pss_Shmem:"])) * 1024
    with contextlib.suppress(psutil.Error):
        return process.memory_info().rss
    return 0
