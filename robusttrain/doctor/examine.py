"""Everything that `robusttrain doctor` checks, in the order that it prints."""

import math
import os
import platform
import re
import socket
import time
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import robusttrain
from robusttrain.doctor import nccl
from robusttrain.doctor.builds import OLDEST_TORCH
from robusttrain.doctor.cards import find_machine
from robusttrain.doctor.gpu import ON_PURPOSE
from robusttrain.doctor.quick import Result, host_results, version_notice
from robusttrain.doctor.running import Probe, ProbeResult
from robusttrain.watch.resources import gigabytes, usable_cores

_PACKAGES = ("torchvision", "timm", "transformers", "numpy", "pillow", "onnxruntime")
_SETTINGS = re.compile(r"(NCCL|GLOO|TORCH_NCCL|PYTORCH)_\w+|CUDA_VISIBLE_DEVICES|OMP_NUM_THREADS")
_SECRET = re.compile("TOKEN|SECRET|PASSWORD|KEY")
DEFAULT_SECONDS = 27
# Enough for one hang and then a try of every NCCL fallback. Healthy GPUs need far less.
DEFAULT_GPU_SECONDS = 180
_DEFAULT_FIRST_TRY = 30.0
_SHORTEST_TRY = 4.0
_INSTALL = "https://pytorch.org/get-started/locally/"
_IF_ONLY_SLOW = "If this machine or its disk is only slow, run again with --timeout 300."


def examine(run_dir: Path, timeout: float | None) -> Iterator[Result]:
    """Results as they become known. All probes together get `timeout` seconds, or a default."""
    seconds = timeout or (DEFAULT_GPU_SECONDS if find_machine(5).cards else DEFAULT_SECONDS)
    deadline = time.monotonic() + seconds
    yield from _software()
    with (
        Probe("inventory", 1, seconds) as inventory_probe,
        Probe("vision", 1, seconds) as vision_probe,
        Probe("gloo", 2, seconds) as gloo_probe,
    ):
        inventory = inventory_probe.outcome()
        facts = inventory.ranks[0]
        gpus = facts.get("gpus", [])
        yield from host_results(run_dir, max(1, len(gpus)), uses_nccl=len(gpus) > 1)
        yield from _interfaces()
        if "torch" not in facts or inventory.failure:
            fix = f"Install torch again, and see that nvidia-smi answers: {_INSTALL}"
            yield _failed("torch", f"torch {inventory.failure}", fix, inventory)
            return
        yield _torch(facts)
        yield from _gpus(facts, deadline, math.inf if timeout else _DEFAULT_FIRST_TRY)
        yield _vision(vision_probe.outcome())
        yield _gloo(gloo_probe.outcome())


def _failed(topic: str, finding: str, fix: str, result: ProbeResult) -> Result:
    has_hung = result.timed_out and not result.has_problem
    return Result(topic, "problem", finding, f"{fix}\n{_IF_ONLY_SLOW}" if has_hung else fix)


def _software() -> Iterator[Result]:
    cores = usable_cores()
    system = f"{platform.system()} {platform.release()}, {platform.machine()}, {cores} cores"
    yield Result("system", "ok", f"{system}, Python {platform.python_version()}")
    if platform.system() != "Linux":
        yield Result("system", "note", "The guards that need Linux are off.", "Use Linux or WSL.")
    versions = [f"robusttrain {robusttrain.__version__}"]
    for name in _PACKAGES:
        try:
            versions.append(f"{name} {metadata.version(name)}")
        except metadata.PackageNotFoundError:
            versions.append(f"no {name}")
    yield Result("packages", "ok", ", ".join(versions))
    if notice := version_notice():
        yield Result("versions", "note", notice)
    settings = {
        name: "(hidden)" if _SECRET.search(name) else value
        for name, value in sorted(os.environ.items())
        if _SETTINGS.fullmatch(name)
    }
    yield Result("environment", "ok", nccl.as_shell(settings) or "No NCCL or CUDA settings.")


def _interfaces() -> Iterator[Result]:
    """Check the interface names in the environment. The probes cannot, since they use loopback."""
    present = [name for _, name in socket.if_nameindex()]
    for variable in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        value = os.environ.get(variable, "")
        if not value or value.startswith("^"):
            continue
        exact = value.startswith("=") or variable.startswith("GLOO")
        wanted = tuple(value.removeprefix("=").split(","))
        if not any(name in wanted if exact else name.startswith(wanted) for name in present):
            finding = f"{variable}={value} matches no network interface."
            yield Result("network", "warning", finding, f"Unset it, or pick from {present}.")


def _torch(facts: dict[str, Any]) -> Result:
    build = f"CUDA {facts['cuda'] or 'none'}, NCCL {facts['nccl'] or 'none'}"
    finding = f"{facts['torch']} ({build}). A kernel on the CPU ({facts['cpu']}) is right."
    if tuple(map(int, re.findall(r"\d+", facts["torch"])[:2])) >= OLDEST_TORCH:
        return Result("torch", "ok", finding)
    oldest = ".".join(map(str, OLDEST_TORCH))
    return Result("torch", "warning", finding, f"Install torch {oldest} or newer: {_INSTALL}")


def _vision(result: ProbeResult) -> Result:
    if result.failure is None:
        return Result("torchvision", "ok", "Its operators work with this torch.")
    fix = f"Install torch and torchvision together, in one command: {_INSTALL}"
    return _failed("torchvision", f"torchvision {result.failure}", fix, result)


def _gloo(result: ProbeResult) -> Result:
    if result.failure is None:
        return Result("gloo", "ok", _all_reduce_text(result))
    fix = "Ranks talk over loopback: check that it is up (ip link) and that no firewall filters it."
    return _failed("gloo", f"An all-reduce on the CPU failed. {result.failure}", fix, result)


def _all_reduce_text(result: ProbeResult) -> str:
    facts = result.ranks[0]
    timing = f"{gigabytes(facts['size'])} in {1000 * facts['seconds']:.0f} ms"
    return f"An all-reduce over {len(result.ranks)} ranks gave the right values ({timing})."


def _gpus(facts: dict[str, Any], deadline: float, first_try: float) -> Iterator[Result]:
    gpus = facts["gpus"]
    if facts["obstacle"]:
        finding, fix = facts["obstacle"]
        yield Result("GPU", "problem", finding, f"{fix}\n{ON_PURPOSE}")
        return
    if not gpus:
        yield Result(
            "GPU",
            "note",
            "None is visible, so training runs on the CPU. No GPU or NCCL check was made.",
            "If there is one, check nvidia-smi and CUDA_VISIBLE_DEVICES; Docker needs --gpus all.",
        )
        return
    caveat = "The GPU checks have themselves been tested on simulated GPUs only."
    yield Result("driver", "note", f"{find_machine(5).driver or 'Unknown version'}. {caveat}")
    with Probe("kernels", len(gpus), deadline - time.monotonic()) as probe:
        result = probe.outcome()
    for index, (name, memory, capability) in enumerate(gpus):
        card = f"{name}, {gigabytes(memory)}, compute capability {capability}"
        if failure := result.failure_of(index):
            fix = "" if result.ranks[index].get("problem") else "Look for Xid errors in dmesg."
            yield _failed(f"GPU {index}", f"{card}: {failure}", fix, result)
        else:
            yield Result(f"GPU {index}", "ok", f"{card}. A kernel ran, with the right result.")
    if len(gpus) == 1 or result.failure:
        yield Result("nccl", "note", "Not tried: it takes two working GPUs.")
    elif not facts["nccl"]:
        yield Result("nccl", "warning", "This torch has no NCCL.", "Use a CUDA build on Linux.")
    else:
        yield all_reduce_result("nccl", len(gpus), nccl.FALLBACKS, deadline, first_try)


def all_reduce_result(
    backend: str,
    ranks: int,
    fallbacks: Sequence[dict[str, str]],
    deadline: float,
    first_try: float = math.inf,
) -> Result:
    """Try an all-reduce and, if it fails, each fallback in turn until the deadline."""
    # At most half of the time, so that after a hang the likeliest fallback can still be tried.
    allowed = min((deadline - time.monotonic()) / 2, first_try)
    with Probe(backend, ranks, allowed) as probe:
        first = probe.outcome()
    if first.failure is None:
        return Result(backend, "ok", _all_reduce_text(first))
    logged = list(dict.fromkeys(re.findall(r"NCCL WARN .*", first.output)))
    finding = " ".join([f"An all-reduce over {ranks} ranks failed. {first.failure}", *logged[:3]])
    for index, settings in enumerate(fallbacks):
        left = deadline - time.monotonic()
        if left < _SHORTEST_TRY:
            fix = (
                f"Time ran out after {index} of {len(fallbacks)} settings that might fix it. Run "
                f"again with --timeout 600, or try {nccl.as_shell(settings)}."
            )
            return Result(backend, "problem", finding, fix)
        seconds = max(left / (len(fallbacks) - index), min(left, allowed, 30))
        with Probe(backend, ranks, seconds, settings) as probe:
            if probe.outcome().failure is None:
                fix = f"It works with: export {nccl.as_shell(settings)}\n"
                return _failed(backend, finding, fix + nccl.likely_cause(settings), first)
    fix = (
        "No NCCL setting fixed it. Try pairs of GPUs with CUDA_VISIBLE_DEVICES to find a bad one, "
        "and look for Xid errors in dmesg. Meanwhile run.devices=1 needs no NCCL."
    )
    return _failed(backend, finding, fix, first)
