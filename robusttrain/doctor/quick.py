"""The checks that take milliseconds and no torch: `fit` runs them before every start."""

import contextlib
import os
import re
import shutil
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

from robusttrain.doctor.cards import gpus_are_hidden
from robusttrain.watch.resources import gigabytes, memory_state

# Below these limits, trouble is likely. A given model may need much more.
_MEMORY_PER_RANK = 3 * 2**28
_SHARED_MEMORY_PER_RANK = 2**26
_DISK = 2**30
_INODES = 1000
_FILES, _FILES_PER_RANK = 128, 48
_ADDRESS_SPACE = 16 * 2**30
_NEWEST_TESTED = {"Python": (3, 11), "torch": (2, 14)}


@dataclass(frozen=True)
class Result:
    """A "problem" stops training, a "warning" may, and a "note" is only worth knowing."""

    topic: str
    level: Literal["ok", "note", "warning", "problem"]
    finding: str
    fix: str = ""


def host_findings(run_dir: Path, ranks: int) -> list[str]:
    """What is wrong with this host for a run of `ranks` local ranks, each with its fix."""
    results = host_results(run_dir, ranks, uses_nccl=ranks > 1 and has_nvidia_driver())
    return [f"{r.finding} {r.fix}" for r in results if r.level in ("warning", "problem")]


def version_notice() -> str | None:
    """A notice if Python or torch is newer than any that was tested. Never a reason to refuse."""
    versions = {"Python": sys.version.split()[0]}
    with contextlib.suppress(metadata.PackageNotFoundError):
        versions["torch"] = metadata.version("torch")
    newer = [
        f"{name} {version} (tested up to {'.'.join(map(str, _NEWEST_TESTED[name]))})"
        for name, version in versions.items()
        if tuple(map(int, re.findall(r"\d+", version)[:2])) > _NEWEST_TESTED[name]
    ]
    if not newer:
        return None
    return (
        f"Newer than robusttrain was tested with: {', '.join(newer)}. It should work. If it does "
        "not, try the tested version, and report it."
    )


def host_results(run_dir: Path, ranks: int, uses_nccl: bool) -> list[Result]:
    results = [check_memory(ranks), check_disk(run_dir)]
    if sys.platform == "linux":
        results.append(check_shared_memory(Path("/dev/shm"), ranks, uses_nccl))
    if sys.platform != "win32":
        results += check_limits(ranks, uses_nccl)
    return results


def has_nvidia_driver() -> bool:
    return not gpus_are_hidden() and any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg")))


def check_memory(ranks: int) -> Result:
    memory = memory_state()
    state = f"{gigabytes(memory.available)} of {gigabytes(memory.limit)} ({memory.source})"
    if memory.available >= ranks * _MEMORY_PER_RANK:
        return Result("memory", "ok", f"{state} is available.")
    return Result(
        "memory",
        "warning",
        f"Only {state} of memory is available, and {ranks} rank(s) need at least "
        f"{gigabytes(ranks * _MEMORY_PER_RANK)}.",
        "Close other programs, raise the limit (docker --memory, sbatch --mem), or lower "
        "run.devices and data.workers.",
    )


def check_disk(run_dir: Path) -> Result:
    wanted = run_dir.absolute()
    folder = next(path for path in (wanted, *wanted.parents) if os.path.exists(path))
    elsewhere = "Set run.dir to a folder on another disk."
    if not os.access(folder, os.W_OK):
        return Result("disk", "problem", f"{folder} cannot be written to.", elsewhere)
    free = shutil.disk_usage(folder).free
    if free < _DISK:
        finding = f"Only {gigabytes(free)} is free in {folder}, where checkpoints go."
        return Result(
            "disk", "warning", finding, f"Free some, or lower checkpoint.keep. {elsewhere}"
        )
    if sys.platform != "win32":
        status = os.statvfs(folder)
        if status.f_files and status.f_favail < _INODES:
            finding = f"The disk of {folder} has room for only {status.f_favail} more files."
            return Result("disk", "warning", finding, f"Delete small files. {elsewhere}")
    return Result("disk", "ok", f"{gigabytes(free)} is free in {folder}.")


def check_shared_memory(folder: Path, ranks: int, uses_nccl: bool) -> Result:
    free = shutil.disk_usage(folder).free if os.access(folder, os.W_OK) else 0
    if free >= ranks * _SHARED_MEMORY_PER_RANK:
        return Result("/dev/shm", "ok", f"{gigabytes(free)} is free.")
    effect = "NCCL may fail to start" if uses_nccl else "it matters only to NCCL on several GPUs"
    return Result(
        "/dev/shm",
        "warning" if uses_nccl else "note",
        f"Only {gigabytes(free)} is free in {folder}: {effect}.",
        "In Docker, add --shm-size=1g; in Kubernetes, mount an emptyDir with medium: Memory there.",
    )


def check_limits(ranks: int, uses_nccl: bool) -> list[Result]:
    import resource

    files, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = _FILES + _FILES_PER_RANK * ranks
    if files == resource.RLIM_INFINITY or files >= needed:
        results = [Result("open files", "ok", f"The limit is {files:,}.")]
    else:
        finding = f"A process may open only {files} files, and {ranks} rank(s) may need {needed}."
        if most_files == resource.RLIM_INFINITY:
            fix = "Run `ulimit -n 4096` first."
        elif most_files >= needed:
            fix = f"Run `ulimit -n {min(most_files, 65536)}` first."
        else:
            fix = (
                "Have the hard limit raised: docker --ulimit nofile=65536, or nofile in "
                "/etc/security/limits.conf."
            )
        results = [Result("open files", "warning", finding, fix)]
    space = resource.getrlimit(resource.RLIMIT_AS)[0]
    if space != resource.RLIM_INFINITY and space < _ADDRESS_SPACE:
        finding = (
            f"Address space is limited to {gigabytes(space)}; torch maps far more than it uses."
        )
        results.append(Result("memory", "warning", finding, "Run `ulimit -v unlimited` first."))
    if uses_nccl and resource.getrlimit(resource.RLIMIT_STACK)[0] == resource.RLIM_INFINITY:
        finding = "An unlimited stack gives threads only 2 MiB, which can crash NCCL before 2.28."
        results.append(Result("stack", "note", finding, "Run `ulimit -s 8192` first."))
    return results
