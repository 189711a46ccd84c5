"""Choose each rank's GPU, and check the network interfaces that the ranks are told to use."""

import os
import socket
import sys
from collections import Counter

import psutil
import torch

_INTERFACE_VARIABLES = {"gloo": "GLOO_SOCKET_IFNAME", "nccl": "NCCL_SOCKET_IFNAME"}


def visible_gpus() -> list[str]:
    """A name for each GPU that is the same in every process, whatever number it has there."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    uuids = [str(getattr(torch.cuda.get_device_properties(i), "uuid", "")) for i in range(count)]
    if len({uuid for uuid in uuids if uuid.strip("0-")}) < count:  # some drivers give none
        listed = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        numbers = listed[:count] if len(listed) >= count and listed[0] else map(str, range(count))
        return [f"{socket.gethostname()}/{number}" for number in numbers]
    return uuids


def assign_gpus(visible: list[list[str]]) -> list[str | None]:
    """For each rank in turn, the least used of the GPUs that it sees."""
    users: Counter[str | None] = Counter()
    chosen: list[str | None] = []
    for gpus in visible:
        chosen.append(min(gpus, key=lambda gpu: users[gpu]) if gpus else None)
        users[chosen[-1]] += 1
    return chosen


def interface_problems() -> dict[str, str]:
    """By backend: what is wrong with the interface that its variable names."""
    families = socket.AF_INET, socket.AF_INET6
    addresses = psutil.net_if_addrs().items()
    present = [name for name, own in addresses if any(a.family in families for a in own)]
    problems = {}
    for backend, variable in _INTERFACE_VARIABLES.items():
        setting = os.environ.get(variable, "")
        if setting and not (_gloo_accepts if backend == "gloo" else _nccl_accepts)(
            setting, present
        ):
            problems[backend] = (
                f"{variable}={setting} names no network interface of {socket.gethostname()}, which "
                f"has {', '.join(present)}."
            )
    return problems


def use_loopback(despite_setting: list[str]) -> None:
    """For ranks on one machine. A backend keeps the user's setting unless it is listed."""
    if os.name == "posix":
        for backend, variable in _INTERFACE_VARIABLES.items():
            if backend in despite_setting or not os.environ.get(variable):
                os.environ[variable] = "lo0" if sys.platform == "darwin" else "lo"


def _gloo_accepts(setting: str, present: list[str]) -> bool:
    return all(name in present for name in setting.split(",") if name)


def _nccl_accepts(setting: str, present: list[str]) -> bool:
    """A list of prefixes, or of whole names after `=`. With `^` first, of those to leave out."""
    is_exact = setting.removeprefix("^").startswith("=")
    names = tuple(name.partition(":")[0] for name in setting.lstrip("^=").split(",") if name)
    matches = (name in names if is_exact else name.startswith(names) for name in present)
    return any(match != setting.startswith("^") for match in matches)
