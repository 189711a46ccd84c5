"""What the check ran on: the GPUs, the machine, the versions and the code."""

import hashlib
import os
import platform
import re
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import psutil

from robusttrain.rundir.files import read_json
from robusttrain.watch.resources import usable_cores
from scripts.gpu_check.processes import ROOT, run_command
from scripts.gpu_check.results import tail

_PROBE_SECONDS = 90
_PACKAGES = ("torchvision", "timm", "transformers", "numpy", "pytest")


class NoUsableGpu(Exception):
    """The message says what torch found."""


@dataclass(frozen=True)
class Machine:
    gpus: list[str]  # their names
    facts: dict[str, str]


def is_simulated() -> bool:
    return "SIM_LIBRARY" in os.environ


def examine(scratch: Path, stop: threading.Event) -> Machine:
    file = scratch / "probe.json"
    command = [sys.executable, "-m", "scripts.gpu_check.probe", str(file)]
    ending = run_command(command, scratch / "probe.txt", _PROBE_SECONDS, stop)
    if ending.status is None:
        late = f"CUDA did not answer in {_PROBE_SECONDS} s."
        raise NoUsableGpu("The search was interrupted." if stop.is_set() else late)
    if ending.status != 0:
        raise NoUsableGpu(tail(ending.output, 10) or f"The probe's status was {ending.status}.")
    found = read_json(file)
    cards = {f"GPU {i}": f"{gpu['name']}, {gpu['facts']}" for i, gpu in enumerate(found["gpus"])}
    facts = {**host_facts(), **cards, "torch": found["torch"]}
    return Machine([gpu["name"] for gpu in found["gpus"]], facts)


def host_facts() -> dict[str, str]:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    hardware = f"{usable_cores()} cores of {processor[1] if processor else platform.machine()}"
    memory = f"{psutil.virtual_memory().total / 2**30:.0f} GiB"
    return {
        "date": time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
        "commit": _commit(),
        "machine": f"{hardware}, {memory}, {platform.system()} {platform.release()}",
        "versions": ", ".join([f"Python {platform.python_version()}", *map(_version, _PACKAGES)]),
        "driver": "simulated" if is_simulated() else _driver(),
    }


def _version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


def _commit() -> str:
    """The digest identifies a copy that has no history, or has changes of its own."""
    sources = sorted([*ROOT.glob("robusttrain/**/*.py"), *ROOT.glob("recipes/*.py")])
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()
    commit = _answer("git", "describe", "--always", "--dirty") if (ROOT / ".git").exists() else ""
    return f"{commit or 'unknown'} (digest of the sources: {digest[:10]})"


def _driver() -> str:
    versions = _answer("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    return versions.partition("\n")[0] or "unknown: nvidia-smi gives no answer"


def _answer(*command: str) -> str:
    try:
        return subprocess.run(
            command, cwd=ROOT, capture_output=True, text=True, timeout=10, check=True
        ).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return ""
