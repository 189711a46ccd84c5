"""Measure the time that training loses to collectives."""

import time
from typing import Any

import torch

from robusttrain.watch import heartbeat
from robusttrain.watch.heartbeat import Phase


class Stopwatch:
    """A context that adds its duration to the heartbeat's waiting time, during training steps.

    A GPU's host runs ahead of it, so there the duration is taken between two events on the stream.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._marks: list[Any] = []  # a start and an end for each wait
        self._spare_events: list[Any] = []

    def __enter__(self) -> None:
        self._mark()

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if error_type:
            self._marks.clear()
        else:
            self._mark()

    def publish(self) -> None:
        """Call it after a host synchronisation, when the device has passed every mark."""
        marks, self._marks = self._marks, []
        pairs = zip(marks[::2], marks[1::2], strict=True)
        if self.device.type == "cuda":
            seconds = sum(start.elapsed_time(end) for start, end in pairs if end.query()) / 1000
            self._spare_events += marks
        else:
            seconds = sum(end - start for start, end in pairs)
        heartbeat.current().add_waiting_time(seconds)

    def _mark(self) -> None:
        if heartbeat.current().phase not in (Phase.FETCHING, Phase.COMPUTING):
            return
        if self.device.type == "cuda":
            spare = self._spare_events
            event = spare.pop() if spare else torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(self.device))
            self._marks.append(event)
        else:
            self._marks.append(time.perf_counter())
