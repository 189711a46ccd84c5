"""A run in Weights & Biases, with the run folder's id. W&B's own logs say which values it has."""

import contextlib
import itertools
import json
import os
import shlex
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from robusttrain.report.trackers.history import Announce, History, RunIdentity, take_new

_EXIT_CODES = {"finished": 0, "failed": 1, "stopped": 255}  # W&B's own code for Ctrl-C is 255
_FILE_HEADER, _BLOCK = 7, 2**15
_CHUNK = struct.Struct("<IHB")  # a checksum, the length, and the place in its record
_WHOLE, _LAST = 1, 4


class WandbRun:
    def __init__(
        self, project: str, identity: RunIdentity, as_running: bool, warn: Announce
    ) -> None:
        import wandb

        with contextlib.suppress(Exception):
            wandb.teardown(exit_code=1)  # what a failed try has left
        self._run = run = wandb.init(
            project=project,
            id=identity.id,
            name=os.environ.get("WANDB_NAME") or identity.folder.name,
            dir=os.environ.get("WANDB_DIR") or identity.folder,
            resume="allow",
            config=identity.config,
            allow_val_change=True,
            save_code=False,
            settings=wandb.Settings(console="off", silent=True),
        )
        # W&B's own step can only grow, and ours goes back for a repeated step or a later score.
        run.define_metric("step", hidden=True)
        run.define_metric("*", step_metric="step")
        logs = Path(run.dir).parents[1]
        upload = f"run {run.id}, offline. To upload it: wandb sync {shlex.quote(str(logs))}"
        self.address = upload if run.offline else str(run.url)
        self._known: History = {}
        # Where the server's history ends. In some versions `run.step` is 0 after a resume.
        self._next = 0 if run.offline else max(run.step, run.summary.get("_step", -1) + 1)
        files = logs.glob(f"*run-*/run-{run.id}.wandb")
        rows = [row for file in sorted(files) for row in _rows_in(file, project)]
        # The logs of earlier steps have been deleted, or are on another machine.
        self._first_logged = min([self._next, *(row["step"] for row in rows if "epoch" in row)])
        # Online, a kill may have come before a logged row was uploaded.
        for row in [row for row in rows if run.offline or row["_step"] < self._next]:
            self._remember(row)

    def send(self, history: History) -> None:
        new = take_new(history, self._known)
        for step, points in itertools.groupby(new, key=lambda point: point[0]):
            row = {name: value for _, name, value in points}
            if step < self._first_logged and "epoch" in row:  # a row of training, not a score
                continue
            own_step = max(step, self._next)
            self._run.log({**row, "step": step}, step=own_step, commit=True)
            self._next = own_step + 1

    def finish(self, state: str) -> None:
        self._run.finish(_EXIT_CODES[state])

    def _remember(self, row: dict[str, Any]) -> None:
        self._next = max(self._next, row["_step"] + 1)
        for name, value in row.items():
            if isinstance(value, int | float):
                self._known.setdefault(name, {})[row["step"]] = value


def _rows_in(file: Path, project: str) -> Iterator[dict[str, Any]]:
    """W&B buffers this file, so only the file can say what a kill has left. It has no reader."""
    from wandb.proto.wandb_internal_pb2 import Record

    with contextlib.suppress(Exception):  # what cannot be read is sent again
        for data in _records_in(file.read_bytes()):
            record = Record.FromString(data)
            if record.HasField("run") and record.run.project != project:
                return
            items = record.history.item
            row = {one.key or ".".join(one.nested_key): json.loads(one.value_json) for one in items}
            if "step" in row:
                yield {"_step": record.history.step.num, **row}


def _records_in(data: bytes) -> Iterator[bytes]:
    """LevelDB's log format: records are cut into chunks, and no chunk crosses a block."""
    at, record = _FILE_HEADER, b""
    while True:
        if -at % _BLOCK < _CHUNK.size:
            at += -at % _BLOCK
        if at + _CHUNK.size > len(data):
            return
        _, length, place = _CHUNK.unpack_from(data, at)
        at += _CHUNK.size + length
        record += data[at - length : at]
        if place in (_WHOLE, _LAST) and at <= len(data):
            yield record
            record = b""
