"""How much memory and how many cores this job may really use, cgroup limits included."""

import contextlib
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    # Above this one nothing is killed, but the kernel slows the job down until it looks hung.
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


@dataclass(frozen=True)
class MemoryState:
    available: int
    limit: int
    source: str


class MemoryLimit(NamedTuple):
    limit_file: Path
    usage_file: Path
    prefix: str  # of the names in memory.stat


def memory_limits() -> list[MemoryLimit]:
    """The cgroups above this process that allow less than the machine has."""
    found, total = [], psutil.virtual_memory().total
    for folder in _cgroup_folders("memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):
                if int((folder / limit_file).read_text()) < total:
                    found.append(MemoryLimit(folder / limit_file, folder / usage_file, prefix))
    return found


def memory_state(limits: list[MemoryLimit] | None = None) -> MemoryState:
    """The tightest of the machine's memory and every cgroup limit above this process."""
    machine = psutil.virtual_memory()
    states = [MemoryState(machine.available, machine.total, "this machine")]
    for limit_file, usage_file, prefix in memory_limits() if limits is None else limits:
        with contextlib.suppress(OSError, ValueError):
            limit = int(limit_file.read_text())
            used = int(usage_file.read_text()) - _reclaimable(usage_file.parent, prefix)
            source = "the cgroup limit" + " memory.high" * (limit_file.name == "memory.high")
            states.append(MemoryState(max(limit - used, 0), limit, source))
    return min(states, key=lambda state: state.available)


def usable_cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    for folder in _cgroup_folders("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
                if quota > 0:
                    cores = min(cores, math.ceil(quota / period))
    return cores


def gigabytes(size: float) -> str:
    return f"{size / 2**30:.1f} GB" if size >= 2**30 else f"{size / 2**20:.0f} MB"


def _reclaimable(folder: Path, prefix: str) -> int:
    """Caches count as usage, but the kernel drops them before it kills anything.

    The slab holds the names and inodes of files, about 1 GB for a million images. Only cgroup v2
    says how much of it can be dropped.
    """
    stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    names = "inactive_file", "active_file", "slab_reclaimable"
    return sum(int(stats.get(prefix + name, 0)) for name in names)


def _cgroup_folders(controller: str) -> Iterator[Path]:
    try:
        lines = _OWN_CGROUPS.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (_CGROUP_ROOT / controllers / part for part in (own, *own.parents))
