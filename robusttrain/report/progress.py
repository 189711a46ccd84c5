"""One progress bar on a terminal, and plain lines anywhere else."""

import shutil
import threading
import time
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from tqdm import tqdm

from robusttrain.report.metrics import Row
from robusttrain.rundir import console

_LINE_SECONDS = 10.0
_SHOWN_METRICS = 6
_TERMINAL = SimpleNamespace(write=console.draw, flush=lambda: None, encoding="utf-8")  # for tqdm


def format_metrics(metrics: Mapping[str, float]) -> str:
    names = list(metrics)[:_SHOWN_METRICS]
    names += [name for name in metrics if name.endswith("unreadable") and name not in names]
    return "  ".join(f"{name} {metrics[name]:.4g}" for name in names)


class ProgressDisplay:
    def __init__(self, step: int, total_steps: int | None) -> None:
        self.total = total_steps
        self.shown_step, self.shown_at = step, time.monotonic()
        self.row: Row = {}
        self.is_first = True
        self.bar: Any = None
        if console.is_terminal():
            tqdm.monitor_interval = 0
            tqdm.set_lock(threading.RLock())  # the default, a semaphore, leaks after a kill
            width = shutil.get_terminal_size().columns - 1
            self.bar = tqdm(  # type: ignore[call-overload]
                total=total_steps,
                initial=step,
                unit="step",
                file=_TERMINAL,
                ncols=width,
                miniters=1,
            )

    def advance(self, step: int, epoch: int, row: Row) -> None:
        if self.bar is not None:
            if row is not self.row and "train/loss" in row:
                self.bar.set_postfix_str(f"epoch {epoch}, loss {row['train/loss']:.4g}", False)
            self.row = row
            self.bar.update(step - self.bar.n)
            return
        seconds = time.monotonic() - self.shown_at
        is_due = self.is_first or seconds >= _LINE_SECONDS or step == self.total
        if is_due and step > self.shown_step:
            pace = seconds / (step - self.shown_step)
            parts = [f"step {step}" + (f"/{self.total}" if self.total else ""), f"epoch {epoch}"]
            if "train/loss" in row:
                parts.append(f"loss {row['train/loss']:.4g}  lr {row['lr']:.3g}")
            parts.append(f"{pace:.3g} s/step")
            if self.total and step < self.total and not self.is_first:
                parts.append(f"{tqdm.format_interval(pace * (self.total - step))} left")
            console.say("  ".join(parts))
            self.shown_step, self.shown_at, self.is_first = step, time.monotonic(), False

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
