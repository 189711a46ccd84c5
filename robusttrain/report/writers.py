"""Metrics writers behind a queue, so that a slow or broken one loses events but never blocks."""

import queue
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from robusttrain.report.metrics import Row
from robusttrain.rundir.events import EventLog
from robusttrain.watch.waits import Waits

_QUEUE_LENGTH = 10_000
_CLOSE_ROUNDS = 5


class TensorBoardWriter:
    """Touches the disk only when called, since even `SummaryWriter()` can block."""

    def __init__(self, folder: Path, resumed_step: int | None) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary
        from torch.utils.tensorboard import SummaryWriter

        self.new_summary = Summary
        purge = None if resumed_step is None else resumed_step + 1
        self.open = lambda: SummaryWriter(str(folder), purge_step=purge, flush_secs=10)
        self.writer: Any = None

    def __call__(self, row: Row) -> None:
        self.writer = self.writer or self.open()
        scalars = self.new_summary()  # one for all scalars: each record holds the GIL for a while
        for name, value in row.items():
            if getattr(value, "ndim", 0) == 3:
                self.writer.add_image(name, value, row["step"], dataformats="HWC")
            elif name not in ("step", "eval"):
                scalars.value.add(tag=name, simple_value=value)
        if scalars.value:
            self.writer.file_writer.add_summary(scalars, row["step"])

    def close(self) -> None:
        if self.writer:
            self.writer.close()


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
