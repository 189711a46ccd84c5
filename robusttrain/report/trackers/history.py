"""What is uploaded: the run's identity, and the values of metrics.jsonl that a tracker lacks."""

import contextlib
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from robusttrain.rundir.files import read_json
from robusttrain.rundir.folder import RunFolder

TITLES = {"mlflow": "MLflow", "wandb": "Weights & Biases"}
_ROUNDING = 1e-5  # a step that is repeated on other devices differs by about this much

History = dict[str, dict[int, float]]  # by name, then by step
Announce = Callable[[str], None]


@dataclass(frozen=True)
class Upload:
    tool: str
    project: str
    run_dir: str
    is_training: bool


@dataclass(frozen=True)
class RunIdentity:
    id: str
    folder: Path
    config: dict[str, Any]


class TrackedRun(Protocol):
    """One run in a tracker. Any call may raise or block."""

    address: str

    def send(self, history: History) -> None:
        """Add the values that the tracker lacks."""

    def finish(self, state: str) -> None:
        """`state` is "finished", "stopped" or "failed"."""


def mark_ready(folder: RunFolder) -> None:
    """From now on, run.json, config.yaml and metrics.jsonl are those of this start."""
    if claim := folder.current_claim:
        folder.try_to_write(folder.live / "ready.json", {"token": claim.token})


def is_ready(folder: RunFolder) -> bool:
    claim = folder.current_claim
    return bool(claim and read_json(folder.live / "ready.json").get("token") == claim.token)


class MetricsFollower:
    """Reads metrics.jsonl as it grows, and from its start again after a resume has cut it back."""

    def __init__(self) -> None:
        self._offset, self._last_line = 0, b""

    def read(self, path: Path) -> History:
        history: History = {}
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            file.seek(self._offset - len(self._last_line))
            if file.read(len(self._last_line)) != self._last_line:
                self._offset, self._last_line = file.seek(0), b""
            while (line := file.readline()).endswith(b"\n"):
                self._offset, self._last_line = self._offset + len(line), line
                with contextlib.suppress(ValueError, LookupError, TypeError):  # a damaged line
                    _add(history, json.loads(line))
        return history


def _add(history: History, row: dict[str, Any]) -> None:
    step = int(row["step"])
    for name, value in row.items():
        if name not in ("step", "eval") and isinstance(value, int | float):
            # `robusttrain eval` may score with other settings: keep it off training's own curve.
            is_rescored = row.get("eval") and name.startswith("val/")
            shown = f"eval/{name.removeprefix('val/')}" if is_rescored else name
            history.setdefault(shown, {})[step] = float(value)


def take_new(history: History, known: History) -> list[tuple[int, str, float]]:
    """The step, name and value of what `known` lacks or has otherwise. They are added to it."""
    new = []
    for name, values in history.items():
        held = known.setdefault(name, {})
        for step, value in values.items():
            if step not in held or not math.isclose(held[step], value, rel_tol=_ROUNDING):
                held[step] = value
                new.append((step, name, value))
    return sorted(new)
