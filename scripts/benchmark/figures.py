"""A measured figure, its target, and how both are printed."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    name: str
    samples: list[float]
    unit: str = "x"
    at_most: float | None = None
    at_least: float | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def is_missed(self) -> bool:
        too_high = self.at_most is not None and not self.median <= self.at_most
        return too_high or (self.at_least is not None and not self.median >= self.at_least)

    @property
    def target(self) -> str:
        if self.at_most is not None:
            return f"at most {self.at_most:.3g}"
        return "" if self.at_least is None else f"at least {self.at_least:.3g}"

    def line(self, is_judged: bool) -> str:
        """The targets are for full sizes on real hardware. Other figures are not judged."""
        spread = ""
        if len(self.samples) > 1:
            low, _, high = statistics.quantiles(self.samples, method="inclusive")
            spread = f"{low:.4g} to {high:.4g}"
        outcome = "not judged" if not is_judged else "MISSED" if self.is_missed else "met"
        verdict = self.target and f"{self.target}: {outcome}"
        value = f"{self.median:.4g} {self.unit}"
        return f"  {self.name:<48} {value:<12} {spread:<19} {verdict}".rstrip()


def ratios(above: Iterable[float], below: Iterable[float]) -> list[float]:
    """Compares within each round, so that a slowdown of a whole round cancels out."""
    return [one / other for one, other in zip(above, below, strict=True)]


def milliseconds(seconds: Iterable[float]) -> list[float]:
    return [1000 * each for each in seconds]
