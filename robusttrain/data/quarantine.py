"""Samples that stall or crash their reader: tried once more, then replaced."""

from collections import Counter

from robusttrain.rundir.events import EventLog

_KIND = "sample_stalled"


class Quarantine:
    """Kept in the event log, so that it holds across restarts and reaches the other ranks."""

    def __init__(self, events: EventLog, split: str) -> None:
        self.events = events
        self.split = split
        self.strikes: Counter[tuple[int, int]] = Counter()
        self.avoid: dict[int, int] = {}
        self._log_size = 0
        self.refresh()

    def refresh(self) -> None:
        size = self.events.path.stat().st_size if self.events.path.exists() else 0
        if size != self._log_size:
            self._log_size = size
            own = [event for event in self.events.read(_KIND) if event["split"] == self.split]
            self.strikes |= Counter((event["sample"], event["epoch"]) for event in own)
            self._update()

    def strike(self, step: int, sample: int, epoch: int, message: str) -> None:
        self.strikes[sample, epoch] += 1
        self._update()
        self.events.record(_KIND, step, message, split=self.split, sample=sample, epoch=epoch)

    def _update(self) -> None:
        twice = sorted((key for key, strikes in self.strikes.items() if strikes >= 2), reverse=True)
        self.avoid = dict(twice)  # each sample's earliest epoch comes last
