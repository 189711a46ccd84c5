"""events.jsonl: every skip, restart, fallback and warning, from any process of the run."""

import contextlib
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from robusttrain.rundir import console
from robusttrain.rundir.files import append_line, read_lines
from robusttrain.wording import listed

Event = dict[str, Any]

_SUMMARY_TITLES = {
    "skip": "Skipped steps",
    "overflow": "Steps skipped in the fp16 scale search",
    "spikes_taken": "Spikes over the budget, and trained on",
    "diverged": "Divergence announced",
    "recovered": "Recovered from it",
    "doubt": "Settings in doubt",
    "state": "State that a restart would lose, or that differs by rank",
    "changed": "Changes to the code or data",
    "bad_sample": "Samples replaced or left out",
    "worker_restart": "Loader workers restarted",
    "restart": "Restarts",
    "out_of_memory": "Micro-batch reduced",
    "fallback": "Fallbacks",
    "checkpoint_damaged": "Damaged checkpoints passed over",
    "checkpoint_foreign": "Checkpoints of another run passed over",
    "checkpoint_failed": "Checkpoints not written",
    "memory": "Memory warnings",
    "dropped": "Dropped by a metrics writer",
}
_QUOTED_KINDS = ("fallback", "dropped", "doubt")


class EventLog:
    def __init__(self, path: Path, rank: int | None = None, is_kept: bool = True) -> None:
        self.path = path
        self.rank = rank
        self._is_kept = is_kept

    def record(self, kind: str, step: int, message: str, **details: Any) -> None:
        event = {"kind": kind, "step": step, "rank": self.rank, "message": message, **details}
        with contextlib.suppress(OSError):  # a full disk is reported by the checkpoint
            append_line(self.path, {**event, "time": round(time.time(), 3)})

    def announce(self, kind: str, step: int, message: str, **details: Any) -> None:
        self.record(kind, step, message, **details)
        console.warn(message)

    def read(self, *kinds: str) -> list[Event]:
        """The events of these kinds since the folder's current experiment started."""
        found: list[Event] = []
        for event in read_lines(self.path):
            if event.get("kind") == "start":
                found.clear()
            elif event.get("kind") in kinds:
                found.append(event)
        return found

    def summary(self) -> list[str]:
        """One line for each kind of incident in the whole run."""
        by_kind: dict[str, dict[Any, str]] = defaultdict(dict)
        for position, event in enumerate(self.read(*_SUMMARY_TITLES)):
            kind = event["kind"]
            if kind in _QUOTED_KINDS:
                label = event["message"].split(". ")[0].rstrip(".")
            elif kind == "bad_sample":
                label = f"{event.get('split', 'train')} sample {event.get('sample')}"
            elif kind == "state" and "name" in event:
                label = event["name"]
            else:
                label = f"step {event['step']}"
            by_kind[kind][position if kind.endswith("restart") else label] = label
        lines = []
        for kind, title in _SUMMARY_TITLES.items():
            if labels := list(by_kind[kind].values()):
                lines.append(f"  {title}: {len(labels)} ({listed(labels, 10)})")
        title = f"Incidents (see {self.path}):" if self._is_kept else "Incidents:"
        return [title, *lines] if lines else []
