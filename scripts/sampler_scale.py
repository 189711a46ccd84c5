"""Measure the CPU seconds from `fit()` to the first step, with a sampler over 10 million samples.

Each order is started, stopped in mid-epoch, and resumed.
"""

import argparse
import io
import os
import random
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Sampler, TensorDataset, WeightedRandomSampler

from robusttrain import Trainer, TrainingStopped, load_config

ORDERS = ("no sampler", "WeightedRandomSampler", "a list that Python shuffles in place")


class InPlace(Sampler[int]):
    def __init__(self, size: int) -> None:
        self.indices = list(range(size))

    def __iter__(self) -> Iterator[int]:
        random.shuffle(self.indices)
        return iter(self.indices)


class Probe(Trainer):
    """Stops after one step, and leaves the time at which it began that step."""

    @dataclass
    class Options:
        samples: int = 0
        order: str = ORDERS[0]

    def build_model(self) -> torch.nn.Module:
        return torch.nn.Linear(1, 1)

    def build_dataset(self, split: str) -> Any:
        return TensorDataset(torch.rand(self.options.samples, 1)) if split == "train" else None

    def build_sampler(self, dataset: Any) -> Any:
        if self.options.order == ORDERS[1]:
            return WeightedRandomSampler(dataset.tensors[0][:, 0], len(dataset))
        return InPlace(len(dataset)) if self.options.order == ORDERS[2] else None

    def compute_losses(self, model: Any, batch: Any) -> Any:
        (self.run_dir / "began").write_text(str(time.process_time()))
        os.kill(os.getpid(), signal.SIGTERM)
        return model(batch[0]).square().mean()


def seconds_to_first_step(folder: str, samples: int, order: str) -> float:
    settings = [f"run.dir={folder}", "run.devices=1", "data.workers=0", "log.report=false"]
    config = load_config({"options": {"samples": samples, "order": order}}, settings)
    started = time.process_time()
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), suppress(TrainingStopped):
        Probe(config).fit()
    return float(Path(folder, "began").read_text()) - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=10**7)
    samples = parser.parse_args().samples
    with tempfile.TemporaryDirectory() as folder:
        seconds_to_first_step(f"{folder}/imports", 100, ORDERS[0])
        for number, order in enumerate(ORDERS):
            run = f"{folder}/{number}"
            first, resumed = (seconds_to_first_step(run, samples, order) for _ in range(2))
            print(f"{order}: starts in {first:.1f} s, and resumes in {resumed:.1f} s", flush=True)


if __name__ == "__main__":
    main()
