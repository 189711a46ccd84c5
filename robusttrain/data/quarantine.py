"""Samples that cannot be read, or that stall or crash their reader."""

from collections import Counter

from robusttrain.data.reading import BadSample
from robusttrain.rundir.events import EventLog
from robusttrain.rundir.remedies import Remedies, StalledSample
from robusttrain.watch.messages import name_sample


def samples_to_avoid(remedies: Remedies, split: str) -> dict[int, int]:
    """For each sample that failed twice in one epoch, the first such epoch."""
    failures = Counter((s.sample, s.epoch) for s in remedies.all(StalledSample) if s.split == split)
    # Reversed, so that a sample's earliest epoch comes last and wins.
    return dict(sorted((key for key, count in failures.items() if count >= 2), reverse=True))


class BadSampleLog:
    """Announces each unreadable sample once."""

    def __init__(self, events: EventLog, split: str) -> None:
        self.events = events
        self.split = split
        self.announced = {e["sample"] for e in events.read("bad_sample") if e["split"] == split}
        self.notices: set[str] = set()

    def notify(self, step: int, notices: set[str]) -> None:
        for notice in sorted(notices - self.notices):
            self.events.announce("warning", step, f"Rank {self.events.rank}: {notice}")
        self.notices |= notices

    def report(self, step: int, samples: list[BadSample]) -> None:
        for bad in samples:
            name = f"Rank {self.events.rank}: {self.split} {name_sample(bad.index, bad.file)}"
            if bad.recovered:
                message = f"{name} was read only at the second try: {bad.error}"
                self.events.announce("warning", step, message, sample=bad.index)
            elif bad.index not in self.announced:
                self.announced.add(bad.index)
                fate = "left out" if bad.replacement is None else f"replaced by {bad.replacement}"
                message = f"{name} cannot be read, and is {fate}: {bad.error}"
                details = {"split": self.split, "sample": bad.index, "file": bad.file}
                self.events.announce("bad_sample", step, message, **details)
