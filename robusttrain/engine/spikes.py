"""Steps that are finite but wild. Pure: it sees only numbers that are the same on all ranks."""

from dataclasses import dataclass, field

_WINDOW = 64
_FEWEST = 4  # steps, before any is judged
_ENOUGH = 16  # with fewer, a step must stand out by more
# A loss can be near zero for a long time, and then meet a hard sample. So a spike must also be
# well above the largest value that the run has ever taken: by the factor, divided by this.
_PEAK_ALLOWANCE = 5
# Spikes that keep coming are part of the data, such as the few batches that hold an object.
BUDGET_WINDOW = 1000


@dataclass
class Scale:
    """The usual size of a number such as the loss. Checkpoints store these names."""

    recent: list[float] = field(default_factory=list)
    peak: float = 0.0

    def add(self, value: float) -> None:
        if value:  # an empty batch says nothing about the scale
            self.recent = [*self.recent[1 - _WINDOW :], abs(value)]
            self.peak = max(self.peak, abs(value))

    def forget_recent(self) -> None:
        self.recent = []

    def usual(self) -> float:
        """The 90th percentile, so that a mix of easy and hard batches is judged by the hard."""
        return sorted(self.recent)[len(self.recent) * 9 // 10]

    def excess(self, value: float) -> float:
        """How far `value` stands out. Above guards.spike_factor, it is a spike."""
        if len(self.recent) < _FEWEST:
            return 0.0
        doubt = max(_ENOUGH / len(self.recent), 1) ** 2
        return abs(value) / max(self.usual() * doubt, self.peak / _PEAK_ALLOWANCE)
