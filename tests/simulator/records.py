"""Read the file that SIM_TRACE names."""

import json
from pathlib import Path


def entries(file):
    """Every collective and abort of every process, as dicts, in the order of the calls."""
    lines = Path(file).read_text().splitlines() if Path(file).exists() else []
    return [json.loads(line) for line in lines]


def collectives(file, by="rank"):
    """`{rank: [(communicator, kind, bytes), ...]}`. To keep restarts apart, pass `by="pid"`."""
    found = {}
    for entry in entries(file):
        if entry["kind"] != "abort":
            call = entry["communicator"], entry["kind"], entry["bytes"]
            found.setdefault(entry[by], []).append(call)
    return found


def aborts(file, by="rank"):
    """`{rank: [[communicator, ...], ...]}`: those aborted in one NCCL group share a list."""
    batches = {}
    for number, entry in enumerate(entries(file)):
        if entry["kind"] == "abort":
            batch = entry["pid"], entry["group"] or -number
            batches.setdefault(entry[by], {}).setdefault(batch, []).append(entry["communicator"])
    return {key: list(own.values()) for key, own in batches.items()}
