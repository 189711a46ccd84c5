"""Measure the time that training loses to collectives."""

import math
import time
from typing import Any

import torch

from robusttrain.watch import heartbeat
from robusttrain.watch.heartbeat import Phase

_SECONDS_BETWEEN_TIMED_STEPS = 0.5


class Stopwatch:
    """A context that adds its duration to the heartbeat's waiting time, during training steps.

    A GPU's host runs ahead of it, so there the duration is taken between two events on the stream.
    Hundreds of events would slow a short step. So only some steps are timed, and the others are
    assumed to lose the same fraction of their time.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._marks: list[Any] = []  # a start and an end for each wait
        self._spare_events: list[Any] = []
        self._step_began: float | None = None
        self._next_timed_at = -math.inf
        self._share = 0.0

    def __enter__(self) -> None:
        self._mark()

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if error_type:
            self._marks.clear()
        else:
            self._mark()

    def publish(self) -> None:
        """Call it after a host synchronisation, when the device has passed every mark."""
        if self._step_began is None:
            return
        now = time.perf_counter()
        duration, self._step_began = now - self._step_began, None
        marks, self._marks = self._marks, []
        pairs = zip(marks[::2], marks[1::2], strict=True)
        if self.device.type != "cuda":
            seconds = sum(end - start for start, end in pairs)
        elif marks:
            seconds = sum(start.elapsed_time(end) for start, end in pairs if end.query()) / 1000
            self._spare_events += marks
            self._share = min(seconds / duration, 1.0)
            self._next_timed_at = now - duration + _SECONDS_BETWEEN_TIMED_STEPS
        else:
            seconds = self._share * min(duration, _SECONDS_BETWEEN_TIMED_STEPS)
        heartbeat.current().add_waiting_time(seconds)

    def _mark(self) -> None:
        if heartbeat.current().phase not in (Phase.FETCHING, Phase.COMPUTING):
            return
        now = time.perf_counter()
        self._step_began = self._step_began or now
        if self.device.type != "cuda":
            self._marks.append(now)
        elif self._step_began >= self._next_timed_at:
            spare = self._spare_events
            event = spare.pop() if spare else torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(self.device))
            self._marks.append(event)
