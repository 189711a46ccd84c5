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
    def verdict(self) -> str:
        if self.at_most is not None:
            return f"at most {self.at_most:.3g}: {_met(self.median <= self.at_most)}"
        if self.at_least is not None:
            return f"at least {self.at_least:.3g}: {_met(self.median >= self.at_least)}"
        return ""

    def __str__(self) -> str:
        spread = ""
        if len(self.samples) > 1:
            low, _, high = statistics.quantiles(self.samples, method="inclusive")
            spread = f"{low:.4g} to {high:.4g}"
        value = f"{self.median:.4g} {self.unit}"
        return f"  {self.name:<58}{value:<13}{spread:<20}{self.verdict}".rstrip()


def ratios(above: Iterable[float], below: Iterable[float]) -> list[float]:
    """Round by round, so that what slowed one round cancels."""
    return [one / other for one, other in zip(above, below, strict=True)]


def milliseconds(seconds: Iterable[float]) -> list[float]:
    return [1000 * each for each in seconds]


def _met(holds: bool) -> str:
    return "met" if holds else "MISSED"
