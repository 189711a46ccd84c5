"""metrics.jsonl: one row a step, with none lost or doubled across restarts."""

import json
import math
from pathlib import Path
from typing import Any

from robusttrain.rundir.events import EventLog
from robusttrain.rundir.files import append_line, read_lines, write_atomically
from robusttrain.rundir.ownership import FolderGone, located, write_obstacle

Row = dict[str, Any]


class MetricsLog:
    def __init__(self, path: Path, events: EventLog) -> None:
        self.path = path
        self.events = events
        self.unwritten: list[Row] = []
        self.last_step = -1
        self.rewind_to: int | None = None
        self.failing = False

    def resume(self, last_row: Row) -> None:
        """Drop the rows after the checkpoint's `last_row`. Rewrite that one: it may be missing."""
        self.rewind_to = last_row.get("step", 0)
        self.write(last_row) if last_row else self._flush()

    def write(self, row: Row) -> None:
        """Append `row`. A second row for one step replaces the first."""
        if row["step"] == self.last_step:
            self.unwritten = [kept for kept in self.unwritten if kept["step"] < row["step"]]
            self.rewind_to = min(row["step"], self.rewind_to or row["step"])
        self.last_step = row["step"]
        self.unwritten.append(
            {k: v for k, v in row.items() if not isinstance(v, float) or math.isfinite(v)}
        )
        self._flush()

    def _flush(self) -> None:
        try:
            if self.rewind_to is not None:
                self._rewind(self.rewind_to)
            while self.unwritten:
                append_line(self.path, self.unwritten[0])
                del self.unwritten[0]
        except OSError as error:
            # A folder that is gone or read-only is reported once, by `rescue`.
            is_lost = isinstance(error, FolderGone) or write_obstacle(self.path.parent)
            if not (self.failing or is_lost):
                message = f"{self.path.name} cannot be written ({error}). Its rows are held back."
                self.events.announce("warning", max(self.last_step, 0), message)
            self.failing = True
            if self.rewind_to is None:  # rewinding also removes a line that was cut short
                self.rewind_to = self.unwritten[0]["step"]
        else:
            self.failing = False

    def _rewind(self, step: int) -> None:
        kept = [
            row for row in read_lines(located(self.path)) if row.get("eval") or row["step"] < step
        ]
        rows = sorted([*kept, *self.unwritten], key=lambda r: (r["step"], bool(r.get("eval"))))
        content = "".join(f"{json.dumps(row)}\n" for row in rows)
        write_atomically(self.path, content.encode(), durable=False)
        self.rewind_to, self.unwritten = None, []
