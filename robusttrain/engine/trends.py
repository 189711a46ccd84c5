"""Judge the course of the loss and of the score. Pure, and the same on all ranks."""

import itertools
import math
import statistics
from dataclasses import dataclass, field

_SHORTEST, _LONGEST = 8, 50  # the window, in steps
_FEW = 5
_OPENING = 100  # steps
_LOST_SHARE = 0.75
_SMALLEST_FALL = 0.05  # of a score: early ones, such as a mAP of 0.03, jump about
_KEPT_SCORES = 10


@dataclass
class LossTrend:
    """Checkpoints store these names.

    Noise cannot pass for divergence: the best stretch of the run is measured by its highest loss,
    and the latest stretch by its lower quartile.
    """

    recent: list[float] = field(default_factory=list)
    count: int = 0
    start: float = -math.inf  # the highest of the first few losses
    low: float = math.inf  # the highest loss of the best window
    size: float = 0.0  # the largest magnitude in that window, for losses that can be negative
    has_diverged: bool = False
    terms: list[str] = field(default_factory=list)  # that have been logged so far

    def add(self, loss: float, total_steps: int | None, is_last: bool) -> None:
        if not loss:  # an empty batch
            return
        self.recent, self.count = [*self.recent[1 - _OPENING :], loss], self.count + 1
        length = min(max((total_steps or 10**9) // 5, _SHORTEST), _LONGEST)
        window = self.recent[-length:]
        if self.count <= _FEW:
            self.start = self.low = max(self.start, loss)
            self.size = max(self.size, abs(loss))
            return
        ends_opening = self.count == _OPENING or (is_last and 2 * _FEW <= self.count < _OPENING)
        if ends_opening and self._went_wrong_at_once(window):
            self.start = self.low = self.size = self.recent[0]
        elif (loss <= self.low) if self.count < length else (max(window) < self.low):
            # In the first window, a loss that is low again shows the high ones to have been noise.
            self.low, self.size = max(window), max(map(abs, window))
        if self.has_diverged:
            self.has_diverged = max(statistics.median(window), self.level()) > self._limit(0.25)
        else:
            has_exploded = min(window[-_FEW:]) > self.start + 20 * max(abs(self.start), self.size)
            is_high = self.count >= length and sorted(window)[length // 4] > self._limit(1)
            self.has_diverged = has_exploded or is_high

    def level(self) -> float:
        return statistics.median(self.recent[-_FEW:]) if self.recent else math.nan

    def looks_healthy(self) -> bool:
        """Whether the weights that gave the latest loss are worth going back to."""
        is_low = max(self.recent[-3:], default=math.inf) <= self._limit(0.25)
        return is_low and self.count > _FEW and not self.has_diverged

    def _went_wrong_at_once(self, window: list[float]) -> bool:
        """Then only the first loss was healthy. Had it been low by chance, others would be too."""
        first = self.recent[0]
        return 0 < 1.5 * first < min(self.recent[_FEW:]) and statistics.median(window) > 5 * first

    def _limit(self, share: float) -> float:
        """At a share of 1, the loss has doubled, and most of what training had gained is lost."""
        return self.low + share * max(self.size, _LOST_SHARE * (self.start - self.low))


@dataclass
class ScoreTrend:
    """Checkpoints store these names. Scores are negated where higher is better, so low is good."""

    first: list[list[float]] = field(default_factory=list)  # the first scores, each with the loss
    best: float = math.inf
    latest: float = math.inf
    noise: float = 0.0  # the deepest dip that the score has come back from
    dip: float = 0.0  # the deepest since the best
    records: int = 0  # how often the best was beaten
    bad_in_a_row: int = 0
    has_collapsed: bool = False

    def add(self, score: float, loss: float, is_lower_better: bool, is_last: bool) -> None:
        if len(self.first) < _KEPT_SCORES and math.isfinite(score) and math.isfinite(loss):
            self.first = [*self.first, [score, loss]]
        self.latest = score = score if math.isfinite(score) else math.inf
        self.records += score < self.best
        if score <= self.best:
            self.best, self.noise, self.dip = score, max(self.noise, self.dip), 0.0
        is_bad = score - self.best > self._allowed_fall(is_lower_better)
        if not is_bad and math.isfinite(score):
            self.dip = max(self.dip, score - self.best)
        self.bad_in_a_row = self.bad_in_a_row + 1 if is_bad else 0
        self.has_collapsed = self.bad_in_a_row >= (1 if is_last else 2)

    def looks_healthy(self, is_lower_better: bool) -> bool:
        return self.latest - self.best <= self._allowed_fall(is_lower_better) / 3

    def has_improved(self) -> bool:
        """Whether the score is at its best, and has improved too often and too far for chance."""
        first = self.first[0][0] if self.first else -math.inf
        return self.records >= 4 and self.latest == self.best < first - abs(first) / 10

    def opposes_loss(self, margin: float, fewest: int) -> bool:
        """Whether the score has steadily got worse while the loss fell, and by `margin`."""
        if len(self.first) < fewest:
            return False
        (score_then, loss_then), (score, loss) = self.first[0], self.first[-1]
        pairs = [(a[0] - b[0]) * (a[1] - b[1]) for a, b in itertools.combinations(self.first, 2)]
        is_steady = sum(pair < 0 for pair in pairs) >= 4 * sum(pair > 0 for pair in pairs)
        is_worse = score - score_then > margin * max(abs(score), abs(score_then))
        return is_steady and is_worse and loss < loss_then - abs(loss_then) / 50

    def _allowed_fall(self, is_lower_better: bool) -> float:
        if is_lower_better or self.best > 0:  # an error, which has no upper bound
            gain = self.first[0][0] - self.best if self.first else 0.0
            fall = max(2 * abs(self.best), _LOST_SHARE * gain)
        else:
            fall = 0.3 * abs(self.best)
        return max(fall, 2 * self.noise, _SMALLEST_FALL)
