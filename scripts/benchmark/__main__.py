"""Measure robusttrain beside its peers, on Linux: python -m scripts.benchmark"""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import re
import signal
import sys
import tempfile
from pathlib import Path

import torch

from robusttrain.engine.precision import cpu_has_bf16
from robusttrain.watch.resources import usable_cores
from scripts.benchmark.measures import MEASURES, Setting

_PEERS = ("lightning", "accelerate")


def hardware(setting: Setting) -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    parts = [f"{usable_cores()} cores of {found[1] if found else 'an unnamed processor'}"]
    parts.append("with bf16" if setting.has_bf16 else "without bf16")
    parts.append(f"{setting.gpus} x {torch.cuda.get_device_name()}" if setting.gpus else "no GPU")
    installed = [name for name in ("torch", *_PEERS) if importlib.util.find_spec(name)]
    return ", ".join(parts + [f"{name} {importlib.metadata.version(name)}" for name in installed])


def main() -> None:
    measures = {measure.__name__: measure for measure in MEASURES}
    parser = argparse.ArgumentParser("python -m scripts.benchmark", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=measures, default=list(measures))
    parser.add_argument("--rounds", type=int, default=12, help="turns for each contender")
    parser.add_argument("--json", type=Path, help="also write every sample to this file")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that contenders are closed
    needs_peers = {"step", "overhead", "launch"} & set(arguments.only)
    if needs_peers and not all(map(importlib.util.find_spec, _PEERS)):
        sys.exit('The peers are not installed. In the checkout: pip install -e ".[benchmark]"')
    setting = Setting(torch.cuda.device_count(), cpu_has_bf16(), max(arguments.rounds, 1))
    print(f"{hardware(setting)}; {setting.side} px. Medians, then the middle half of the rounds.")
    samples: dict[str, dict[str, list[float]]] = {}
    with tempfile.TemporaryDirectory() as cache:
        os.environ["ROBUSTTRAIN_CACHE"] = cache
        for name in arguments.only:
            print(f"\n{measures[name].__doc__}", flush=True)
            for figure in measures[name](setting):
                print(figure, flush=True)
                samples.setdefault(name, {})[figure.name] = figure.samples
    if arguments.json:
        arguments.json.write_text(json.dumps({"hardware": hardware(setting), **samples}, indent=1))


if __name__ == "__main__":
    main()
