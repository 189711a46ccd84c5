"""How long a cohort has gone without progress, and without any sign of life."""

import statistics
from collections import deque
from collections.abc import Hashable

from robusttrain.watch.command.activity import Usage

_LEAST_STEPS = 3


class StallClock:
    def __init__(self) -> None:
        self.step_times: deque[float] = deque(maxlen=9)
        self._progress: Hashable = None
        self._steps, self._since_step = 0, 0.0
        self.explained = ""  # the report of the present stall
        self.restart()

    def restart(self) -> None:
        self.quiet = 0.0  # seconds without a batch, a sample or a collective
        self.still = 0.0  # of those, the latest without reading or writing in earnest
        self.idle = 0.0  # and the latest without any sign of life
        self.working = 0.0  # or the latest with one
        self.looked_at = self.explained_at = self.noticed_at = 0.0
        self.usage: Usage | None = None

    def advance(self, elapsed: float, progress: Hashable, steps: int) -> bool:
        """Whether there was progress."""
        self._since_step += elapsed
        if steps != self._steps:
            if self._steps:
                self.step_times.append(self._since_step / abs(steps - self._steps))
            self._steps, self._since_step = steps, 0.0
        if progress != self._progress:
            self._progress = progress
            self.restart()
            return True
        self.quiet += elapsed
        self.still += elapsed
        self.idle += elapsed
        return False

    @property
    def usual_step_seconds(self) -> float:
        return statistics.median_low(self.step_times) if len(self.step_times) >= _LEAST_STEPS else 0
