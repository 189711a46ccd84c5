"""Measure robusttrain beside its peers, on Linux: python -m scripts.benchmark"""

import argparse
import dataclasses
import importlib.metadata
import importlib.util
import os
import re
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from robusttrain.optim.precision import cpu_has_bf16
from robusttrain.rundir.files import write_json
from robusttrain.watch.resources import usable_cores
from scripts.benchmark.measures import MEASURES
from scripts.benchmark.setting import Setting

_PEERS = ("accelerate", "lightning")
_MEASURES = {measure.__name__: measure for measure in MEASURES}


def hardware(setting: Setting) -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    parts = [f"{usable_cores()} cores of {found[1] if found else 'an unnamed processor'}"]
    parts.append("with bf16" if setting.has_bf16 else "without bf16")
    parts.append(f"{setting.gpus} x {torch.cuda.get_device_name()}" if setting.gpus else "no GPU")
    parts += [f"{name} {importlib.metadata.version(name)}" for name in ("torch", *setting.peers)]
    return ", ".join(parts)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m scripts.benchmark", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=_MEASURES, default=list(_MEASURES))
    add("--rounds", type=int, default=12, help="turns for each contender")
    add("--ranks", nargs="+", type=int, help="default: 1 and all GPUs; 1 and 2 on a CPU")
    add("--peers", nargs="*", choices=_PEERS, help="default: those that are installed")
    add("--quick", action="store_true", help="small sizes, whose figures are not judged")
    add("--json", type=Path, help="also write every sample to this file")
    return parser.parse_args()


def choose_setting(arguments: argparse.Namespace) -> Setting:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    installed = [name for name in _PEERS if importlib.util.find_spec(name)]
    peers = installed if arguments.peers is None else arguments.peers
    if missing := [name for name in peers if name not in installed]:
        sys.exit(f'{missing[0]} is not installed. In the checkout: pip install -e ".[benchmark]"')
    world_sizes = arguments.ranks or sorted({1, gpus or 2})
    if min(world_sizes) < 1 or 0 < gpus < max(world_sizes):
        sys.exit("--ranks: give numbers from 1 up, and no more than there are GPUs.")
    rounds = max(arguments.rounds, 1)
    return Setting(gpus, cpu_has_bf16(), rounds, world_sizes, peers, arguments.quick)


def main() -> None:
    arguments = parse_arguments()
    setting = choose_setting(arguments)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that contenders are closed
    results: dict[str, Any] = {"hardware": hardware(setting)}
    sizes = f"{setting.side} px, batch {setting.batch}{' for each GPU' if setting.gpus else ''}"
    print(f"{results['hardware']}; {sizes}. Medians, then the middle half of the rounds.")
    is_judged = not setting.is_quick and "SIM_LIBRARY" not in os.environ
    with tempfile.TemporaryDirectory() as cache:
        os.environ["ROBUSTTRAIN_CACHE"] = cache
        for name in arguments.only:
            print(f"\n{_MEASURES[name].__doc__}", flush=True)
            for figure in _MEASURES[name](setting):
                print(figure.line(is_judged), flush=True)
                results.setdefault(name, {})[figure.name] = dataclasses.asdict(figure)
                if arguments.json:  # each time, so that a run that is cut short leaves its figures
                    write_json(arguments.json, results, durable=False)


if __name__ == "__main__":
    main()
