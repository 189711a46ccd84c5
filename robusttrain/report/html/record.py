"""Read a run folder whose files may be missing, cut short, or still being written."""

import contextlib
import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from robusttrain.report.html.markup import is_number
from robusttrain.rundir.files import read_json, read_lines

Series = list[tuple[float, float]]

_MOST_METRIC_BYTES = 4 * 2**20
_MOST_TEXT_BYTES = 2**18


@dataclass
class RunRecord:
    name: str
    status: dict[str, Any]
    events: list[dict[str, Any]]
    evaluations: list[dict[str, Any]]
    """evaluation.json, and its like for each named set and other split."""
    config_text: str
    diagnosis: str
    curves: dict[str, Series] = field(default_factory=lambda: defaultdict(list))
    later_evaluations: list[dict[str, Any]] = field(default_factory=list)
    """The rows that `robusttrain eval` appended."""
    stride: int = 1
    """Of the training rows, one in this many was read."""
    config: Any = None

    def setting(self, *keys: str) -> Any:
        value = self.config
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value


def read_run(run_dir: Path) -> RunRecord:
    files = [run_dir / "evaluation.json", *sorted(run_dir.glob("evaluation-*.json"))]
    record = RunRecord(
        name=run_dir.resolve().name,
        status=read_json(run_dir / "status.json"),
        events=read_lines(run_dir / "events.jsonl"),
        evaluations=[read_json(file) for file in files],
        config_text=_text(run_dir / "config.yaml"),
        diagnosis=_text(run_dir / "diagnosis.txt"),
    )
    with contextlib.suppress(yaml.YAMLError, ValueError, RecursionError):
        record.config = yaml.safe_load(record.config_text)
    with contextlib.suppress(OSError):
        _read_metrics(run_dir / "metrics.jsonl", record)
    return record


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            text = file.read(_MOST_TEXT_BYTES).decode("utf-8-sig", "replace")
            return f"{text}\n[The rest is in {path.name}.]" if file.read(1) else text
    except OSError:
        return ""


def _read_metrics(path: Path, record: RunRecord) -> None:
    """Parsing a long run is slow, so only some training rows are read. All scores are read."""
    record.stride = path.stat().st_size // _MOST_METRIC_BYTES + 1
    passed_over = b""
    with path.open("rb") as file:
        for index, line in enumerate(file):
            if index % record.stride == 0 or b'"val/' in line or b'"eval"' in line:
                _add_row(line, record)
                passed_over = b""
            else:
                passed_over = line
    _add_row(passed_over, record)
    for series in record.curves.values():
        series.sort()


def _add_row(line: bytes, record: RunRecord) -> None:
    try:
        row = json.loads(line)
    except ValueError:
        return
    if not isinstance(row, dict):
        return
    if row.get("eval") is True:
        record.later_evaluations.append(row)
    elif is_number(step := row.pop("step", None)):
        for name, value in row.items():
            if is_number(value):
                record.curves[name].append((step, value))
