"""Metrics writers behind a queue, so that a slow or broken one loses events but never blocks."""

import contextlib
import os
import queue
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from robusttrain.report.metrics import Row
from robusttrain.rundir.events import EventLog
from robusttrain.rundir.ownership import FolderGone, located
from robusttrain.watch.waits import Waits

_QUEUE_LENGTH = 10_000
_CLOSE_ROUNDS = 5


class TensorBoardWriter:
    """Touches the disk only when called, and only in the caller's thread.

    `SummaryWriter` has a thread of its own, which prints tracebacks when the disk is full.
    """

    def __init__(self, folder: Path, resumed_step: int | None) -> None:
        from tensorboard.compat import tf
        from tensorboard.compat.proto import event_pb2, summary_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter
        from torch.utils.tensorboard.summary import image

        self.protos, self.new_summary, self.image = event_pb2, summary_pb2.Summary, image
        self.open = lambda path: RecordWriter(tf.io.gfile.GFile(str(path), "wb"))
        name = f"events.out.tfevents.{time.time():017.6f}.{socket.gethostname()}.{os.getpid()}"
        self.path, self.resumed_step = folder / name, resumed_step
        self.records: Any = None

    def __call__(self, row: Row) -> None:
        summary = self.new_summary()
        for name, value in row.items():
            if getattr(value, "ndim", 0) == 3:
                summary.value.extend(self.image(name, value, dataformats="HWC").value)
            elif name not in ("step", "eval"):
                summary.value.add(tag=name, simple_value=value)
        with contextlib.suppress(FolderGone):  # `rescue` says so
            self.write(step=row["step"], summary=summary)

    def write(self, **fields: Any) -> None:
        if (path := located(self.path)) != self.path or not self.records:
            path.parent.mkdir(exist_ok=True)
            self.path = path.with_name(f"{path.name}.0")  # opening a file empties it
            self.records = self.open(self.path)
            self.write(file_version="brain.Event:2")
            if self.resumed_step is not None:  # hides the events after that step
                start = self.protos.SessionLog(status=self.protos.SessionLog.START)
                self.write(step=self.resumed_step + 1, session_log=start)
                self.resumed_step = None
        self.records.write(self.protos.Event(wall_time=time.time(), **fields).SerializeToString())
        self.records.flush()

    def close(self) -> None:
        if self.records:
            self.records.close()


class QueuedWriter:
    def __init__(self, name: str, writer: Callable[[Row], object], events: EventLog) -> None:
        self.name = name
        self.writer = writer
        self.events = events
        self.rows: queue.SimpleQueue[Row | None] = queue.SimpleQueue()
        self.offered = self.written = self.handled = 0
        self.problem = ""
        self.thread = threading.Thread(target=self._work, name=name, daemon=True)
        self.thread.start()

    def put(self, row: Row) -> None:
        self.offered += 1
        if self.rows.qsize() < _QUEUE_LENGTH:
            self.rows.put(dict(row))
        else:
            self._note_problem("it does not keep up", row["step"])

    def close(self, step: int) -> None:
        """Wait while the writer makes progress, for a bounded time, then count what is lost."""
        self.rows.put(None)
        for _ in range(_CLOSE_ROUNDS):
            before = self.handled
            self.thread.join(Waits.writer)
            if not self.thread.is_alive() or self.handled == before:
                break
        if self.thread.is_alive():
            self.problem = self.problem or "it is blocked"
        if self.problem:
            dropped = self.offered - self.written
            unsure = " The last ones that it took may be lost too." * (dropped < self.offered)
            message = (
                f"{self.name} dropped {dropped} of {self.offered} events. Cause: {self.problem}."
                f"{unsure} metrics.jsonl has every row."
            )
            self.events.announce("dropped", step, message, dropped=dropped)

    def _work(self) -> None:
        step = 0
        while (row := self.rows.get()) is not None:
            step = row["step"]
            try:
                self.writer(row)
                self.written += 1
            except Exception as error:
                self._note_problem(f"{type(error).__name__}: {error}", step)
            self.handled += 1
        try:
            getattr(self.writer, "close", lambda: None)()
        except Exception as error:
            self._note_problem(f"{type(error).__name__}: {error}", step)

    def _note_problem(self, problem: str, step: int) -> None:
        if not self.problem:
            self.problem = problem
            message = f"{self.name} is losing events ({problem}). Training goes on."
            self.events.announce("warning", step, message)
