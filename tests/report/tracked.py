"""Read back what MLflow and W&B have stored, without their clients or the product's code."""

import contextlib
import json
import sqlite3
import zlib
from collections import defaultdict

# Neither library may reach for anything but the files and the loopback ports of the test.
QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_TRACKING_URI": "sqlite:///mlflow.db",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
    "WANDB_X_SAVE_REQUIREMENTS": "false",
    "WANDB_DIR": "",
}


def query(folder, sql):
    """Empty while the store is being made."""
    address = f"file:{folder / 'mlflow.db'}?mode=ro"
    with (
        contextlib.suppress(sqlite3.OperationalError),
        contextlib.closing(sqlite3.connect(address, uri=True)) as store,
    ):
        return [list(row) for row in store.execute(sql)]
    return []


def mlflow_history(folder):
    history = defaultdict(list)
    for name, *point in query(
        folder, "select key, step, value from metrics order by timestamp, step"
    ):
        history[name].append(point)
    return history


def wandb_records(file):
    from wandb.proto.wandb_internal_pb2 import Record

    content, record = file.read_bytes(), b""
    for start in range(0, len(content), 32768):
        block = content[start : start + 32768][0 if start else 7 :]
        while len(block) >= 7:
            end = 7 + int.from_bytes(block[4:6], "little")
            if zlib.crc32(block[6:end]) != int.from_bytes(block[:4], "little"):
                return
            record += block[7:end]
            if block[6] in (1, 4):
                yield Record.FromString(record)
                record = b""
            block = block[end:]


def wandb_starts(run):
    """Offline, each start writes a file of its own."""
    return [list(wandb_records(file)) for file in sorted(run.glob("wandb/*run-*/*.wandb"))]


def values_of(items):
    return {one.key or ".".join(one.nested_key): json.loads(one.value_json) for one in items}


def wandb_rows(run):
    records = (record for start in wandb_starts(run) for record in start)
    return [values_of(record.history.item) for record in records if record.HasField("history")]


def history_of(rows):
    history = defaultdict(list)
    for row in rows:
        for name in row.keys() - {"step", "eval"}:
            if not name.startswith("_"):
                history[name].append([row["step"], float(row[name])])
    return history
