"""Deal seeded faults to a stateful two-rank DeepLabV3+ run, and compare it with a clean one.

    python -m scripts.soak [--faults 200] [--seed 0] [--folder DIR]

Exits 0 if the weights and metrics are bit-identical and no process is left. Linux only.
"""

import argparse
import contextlib
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
from safetensors.numpy import load_file

from robusttrain.rundir.files import read_lines

HANG_TIMEOUT = 4
STEPS_PER_FAULT = 6
SETTINGS = [
    "trainer=scripts.soak_subject:Stateful",
    "options.backbone=test_resnet",
    "options.image_size=32",
    "train.batch_size=4",
    "run.devices=2",
    "run.max_restarts=1000",
    "data.workers=1",
    "optim.ema_decay=0.9",
    "eval.every_steps=20",
    "checkpoint.every_steps=7",
    "log.every_steps=1",
    "log.report=false",
    f"guards.hang_timeout={HANG_TIMEOUT}",
    f"guards.startup_timeout={3 * HANG_TIMEOUT}",
]
# What is done, and when. A start-up fault hits the restart that follows a killed rank.
FAULTS = [
    ("kill a rank", "training"),
    ("kill a rank", "saving"),
    ("kill a rank", "start-up"),
    ("stop a rank", "training"),
    ("stop a rank", "saving"),
    ("stop a rank", "start-up"),
    ("stall a rank", "training"),
    ("stall a rank", "start-up"),
    ("kill a worker", "training"),
    ("stop a worker", "training"),
    ("SIGTERM", "training"),
    ("SIGTERM", "saving"),
    ("SIGTERM", "start-up"),
    ("kill the launcher", "training"),
]


class Run:
    """One run folder, and the command that is repeated until the run has finished."""

    def __init__(self, folder: Path, steps: int) -> None:
        self.folder = folder
        self.command = [sys.executable, "-m", "robusttrain", "fit", "configs/deeplab.yaml"]
        self.command += [*SETTINGS, f"train.steps={steps}", f"run.dir={folder}"]
        self.start()

    def start(self) -> None:
        root = Path(__file__).resolve().parents[1]
        with self.folder.with_suffix(".log").open("ab") as log:
            self.launcher = psutil.Popen(
                self.command,
                cwd=root,
                env={**os.environ, "SOAK_RUN": str(self.folder)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def rows(self) -> list[dict[str, Any]]:
        return read_lines(self.folder / "metrics.jsonl")

    def step(self) -> int:
        with contextlib.suppress(OSError):
            tail = (self.folder / "metrics.jsonl").read_bytes()[-4096:]
            return max(map(int, re.findall(rb'"step": (\d+),', tail)), default=0)
        return 0

    def is_saving(self) -> bool:
        return any(self.folder.glob("checkpoints/.*.partial"))

    def descendants(self, depth: int) -> list[psutil.Process]:
        """Ranks are at depth 2 and their workers at 4: each is forked by an idle parent."""
        found: list[psutil.Process] = [self.launcher]
        with contextlib.suppress(psutil.Error):
            for _ in range(depth):
                found = [child for parent in found for child in parent.children()]
            return found
        return []

    def survivors(self) -> list[psutil.Process]:
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("SOAK_RUN") == str(self.folder):
                    found.append(process)
        return found

    def wait_for(self, condition: Callable[[], Any]) -> Any:
        deadline = time.monotonic() + 1800
        while not (result := condition()):
            status = self.launcher.poll()
            if status in (75, -signal.SIGKILL, -signal.SIGTERM):
                self.start()
            elif (status is not None and not condition()) or time.monotonic() > deadline:
                sys.exit(f"The run ended with status {status}. See {self.folder}.log")
            time.sleep(0.02)
        return result

    def reach(self, step: int) -> None:
        self.wait_for(lambda: self.step() >= step)

    def finish(self) -> None:
        self.wait_for(lambda: self.launcher.poll() == 0)


def strike(run: Run, action: str, draw: random.Random, at_start: bool) -> None:
    which = draw.randrange(2)
    if action == "SIGTERM":
        run.launcher.terminate()
    elif action == "kill the launcher":
        run.launcher.kill()
    elif action == "stall a rank":
        order = run.folder / f"stall-{which}-{'start' if at_start else 'step'}"
        order.touch()
        run.wait_for(lambda: not order.exists())
    else:
        depth = 4 if action.endswith("worker") else 2

        def send() -> bool:
            with contextlib.suppress(psutil.Error, IndexError):
                victim = run.descendants(depth)[which]
                victim.kill() if action.startswith("kill") else victim.suspend()
                return True
            return False

        run.wait_for(send)


def deal(run: Run, action: str, moment: str, draw: random.Random, pace: float) -> float:
    """Inject the fault, wait until the run continues, and return the seconds lost."""
    if moment == "saving":
        run.wait_for(run.is_saving)
    else:
        time.sleep(draw.uniform(0, pace))
    step, started = run.step(), time.monotonic()
    if moment == "start-up":
        old = set(run.descendants(2))
        strike(run, "kill a rank", draw, at_start=False)
        if action != "stall a rank":
            run.wait_for(lambda: len(set(run.descendants(2)) - old) == 2)
            time.sleep(draw.uniform(0, 0.4))
    strike(run, action, draw, at_start=moment == "start-up")
    run.reach(step + 4)  # past the batches that a stopped worker had already sent
    return max(time.monotonic() - started - 4 * pace, 0)


def soak(folder: Path, count: int, seed: int) -> bool:
    draw = random.Random(seed)
    plan = [fault for _ in range(count) for fault in draw.sample(FAULTS, len(FAULTS))][:count]
    steps = 10 + sum(STEPS_PER_FAULT + 8 * (moment == "saving") for _, moment in plan)
    clean = Run(folder / "clean", steps)
    clean.reach(2)
    started = time.monotonic()
    clean.reach(steps)
    pace = (time.monotonic() - started) / (steps - 2)
    clean.finish()
    print(f"The clean run took {steps} steps of {pace:.2f} s.", flush=True)

    run, lost = Run(folder / "soaked", steps), defaultdict(list)
    try:
        run.reach(2)
        for number, (action, moment) in enumerate(plan, 1):
            lost[action, moment].append(seconds := deal(run, action, moment, draw, pace))
            print(f"{number:3}  {action}, {moment}: {seconds:.1f} s lost", flush=True)
        run.finish()
        _, left = psutil.wait_procs(run.survivors(), timeout=5)
    finally:
        for process in run.survivors():
            process.kill()

    print(f"\n{'fault':<18} {'moment':<9} count  median s lost  most")
    for (action, moment), times in sorted(lost.items()):
        median = statistics.median(times)
        print(f"{action:<18} {moment:<9} {len(times):5}  {median:13.1f}  {max(times):4.1f}")
    checks = {
        "final weights are bit-identical": _same_weights(clean, run, "model.safetensors"),
        "best weights are bit-identical": _same_weights(clean, run, "best.safetensors"),
        "metrics.jsonl is identical": clean.rows() == run.rows(),
        "no process is left": not left,
    }
    print(f"\nStops and stalls include guards.hang_timeout={HANG_TIMEOUT}.")
    for check, holds in checks.items():
        print(f"{'ok    ' if holds else 'FAILED'}  {check}")
    return all(checks.values())


def _same_weights(first: Run, second: Run, name: str) -> bool:
    one, other = (
        {key: array.tobytes() for key, array in load_file(run.folder / name).items()}
        for run in (first, second)
    )
    return one == other


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="a new folder, to keep the runs and logs in")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.folder or Path(scratch, "soak")).resolve()
        folder.mkdir(parents=True)
        return 0 if soak(folder, arguments.faults, arguments.seed) else 1


if __name__ == "__main__":
    sys.exit(main())
