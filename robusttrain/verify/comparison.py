"""Find what differs between two records, and tell it from rounding. No torch."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from robusttrain.verify.records import BATCH_NORM, Fingerprint, Item, Key, TrialRecord

# These decide whether a promise holds. The other items only show where a difference began.
OUTCOMES = (
    *(Item.WEIGHT, Item.BUFFER, Item.METRIC, Item.LOSS_TERM, Item.TERM_GRADIENT),
    *(Item.GRADIENT, Item.LEARNING_RATE),
)
DATA = (Item.SAMPLE, Item.VALIDATION_SAMPLE)
_NEVER_ROUNDED = (*DATA, Item.BATCH, Item.RANDOM_DRAW)
# A value that is nearly zero, such as the gradient of a bias before BatchNorm, is all rounding.
# So it is measured against at least this part of all the values of its kind.
_SMALLEST_SHARE = {Item.GRADIENT: 0.01, Item.LOSS_TERM: 0.01}
_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-4, 2e-2
_TIGHT = {Item.WEIGHT: 1e-6, Item.LEARNING_RATE: 1e-9}
_MARGIN = 4.0  # over the measured effect of rounding
_ONE_TIE = 0.05  # what a single ReLU or argmax that falls the other way can change
# There, sums are long, and some ReLUs always fall the other way.
_IN_LARGE_MODELS = {Item.GRADIENT: 0.02, Item.BUFFER: 1e-3, Item.LAYER: 1e-3}
_WORST_SUM = 1e-3

Gaps = dict[Key, float]


def gaps(first: TrialRecord, second: TrialRecord, across_ranks: bool) -> Gaps:
    """The relative difference of everything that is not the same to the bit, in order."""
    totals: dict[tuple[int, Item], float] = defaultdict(float)
    for key, part in first.prints.items():
        if key.item in _SMALLEST_SHARE:
            totals[key[:2]] = math.hypot(totals[key[:2]], _norm(part.values))
    found = {}
    for key in sorted({**first.prints, **second.prints}, key=lambda key: key[:2]):
        one, other = first.prints.get(key), second.prints.get(key)
        if across_ranks and not _is_comparable(key.item, one, other):
            continue
        floor = totals[key[:2]] * _SMALLEST_SHARE.get(key.item, 0)
        if key.name.endswith(".running_mean") and (  # nearly zero after another BatchNorm
            variance := first.prints.get(key._replace(name=key.name.removesuffix("mean") + "var"))
        ):
            floor = 0.1 * _norm(variance.values) ** 0.5
        if gap := _gap(one, other, floor, key.item):
            found[key] = gap
    return found


def _is_comparable(item: Item, one: Fingerprint | None, other: Fingerprint | None) -> bool:
    """Across ranks, what belongs to a micro-batch can be compared only sample by sample."""
    if item not in (Item.BATCH, Item.LAYER, Item.TERM_GRADIENT):
        return item is not Item.RANDOM_DRAW
    if not (one and other and one.label == other.label):
        return False
    if item is Item.BATCH:  # also if the ranks' shapes differ, as after padding
        return one.by_sample or other.by_sample
    return one.by_sample and other.by_sample and one.shape == other.shape


def _gap(one: Fingerprint | None, other: Fingerprint | None, floor: float, item: Item) -> float:
    if one is None or other is None:
        present = one or other
        assert present
        return math.inf if item not in _SMALLEST_SHARE or _norm(present.values) else 0.0
    if one.shape != other.shape or one.values.shape != other.values.shape:
        return math.inf
    finite = np.isfinite(one.values)
    if not np.array_equal(finite, np.isfinite(other.values)):
        return math.inf
    first, second = one.values[finite], other.values[finite]
    if distance := _norm(first - second):
        return distance / max(_norm(first), _norm(second), floor)
    is_joined = item in (Item.BATCH, Item.LAYER, Item.TERM_GRADIENT)
    return 0.0 if is_joined or one.checksum == other.checksum else float(np.finfo(float).eps)


def _norm(values: np.ndarray) -> float:
    return float(np.linalg.norm(values[np.isfinite(values)]))


@dataclass
class Tolerance:
    is_exact: bool = False
    has_16_bits: bool = False
    is_large: bool = False
    steps: int = 1
    jitter: float = 0.0  # of the trial that `noise` comes from
    noise: dict[tuple[Item, str], float] = field(default_factory=dict)

    def learn(self, control: Gaps, jitter: float) -> None:
        """From two trials that differ only by rounding or chance."""
        self.jitter = jitter
        for key, gap in control.items():
            self.noise[key[1:]] = max(gap, self.noise.get(key[1:], 0.0))

    def limit(self, key: Key) -> float:
        if self.is_exact:
            return 0.0
        usual = max(self._usual, _IN_LARGE_MODELS.get(key.item, 0.0) * self.is_large)
        if key.item is Item.BUFFER:  # a jitter averages out in a statistic, and a long sum does not
            usual = max(usual, 10 * self.jitter)
        least = 1e-12 if key.item in _NEVER_ROUNDED else _TIGHT.get(key.item, usual)
        return max(least, _MARGIN * self.noise.get(key[1:], 0.0))

    def beyond(self, found: Gaps) -> Gaps:
        """The differences that rounding does not explain."""
        real = {key: gap for key, gap in found.items() if gap > self.limit(key)}
        if self.is_exact:
            return real
        real = self._without_ties(real, found)
        steps = {item: {key.step for key in real if key.item is item} for item in Item}
        has_cause = any(steps[item] for item in (*DATA, Item.LOSS_TERM, Item.WEIGHT, Item.BUFFER))
        for item in () if has_cause else (Item.METRIC, Item.TERM_GRADIENT, Item.GRADIENT):
            own = [key for key in real if key.item is item]
            if len(steps[item]) == 1 and all(real[key] < _ONE_TIE for key in own):
                real = {key: gap for key, gap in real.items() if key.item is not item}
        return real

    @property
    def _usual(self) -> float:
        return _TOLERANCE_IN_16_BITS if self.has_16_bits else _TOLERANCE

    def _without_ties(self, real: Gaps, found: Gaps) -> Gaps:
        """Where a model chooses by score, as among proposals, rounding can change the choice.

        A layer then differs by far more than rounding. If the control trial shows that too, what
        follows in such a step counts only if it differs in most steps.
        """
        jump = 10 * max(self._usual, self.jitter)
        tied = {key.step for key, gap in found.items() if key.item is Item.LAYER and gap > jump}
        has_ties = any(item is Item.LAYER and gap > jump for (item, _), gap in self.noise.items())
        times = Counter(key[1:] for key in real)

        def is_explained(key: Key) -> bool:
            is_rare = has_ties and key.item >= Item.LAYER and times[key[1:]] <= self.steps / 2
            follows = is_rare or key.item is Item.TERM_GRADIENT
            return key.step in tied and follows and key.item is not Item.LEARNING_RATE

        return {key: gap for key, gap in real.items() if not is_explained(key)}


def rounding_of_batch_norm(record: TrialRecord, found: Gaps) -> float:
    """How much the first synchronised BatchNorm differs. Its long sums round more than the rest."""
    norms = (
        k for k, one in record.prints.items() if k.item is Item.LAYER and one.label == BATCH_NORM
    )
    first = next(norms, None)
    own = [gap for key, gap in found.items() if first and key[1:] == first[1:]]
    return max(own) if own and max(own) < _WORST_SUM else 0.0


def changed_attributes(
    first: TrialRecord, second: TrialRecord, step: int
) -> dict[str, tuple[str, str]]:
    """By name, with both values. Ranks that only one trial has are compared with its rank 0."""
    one, other = first.attributes.get(step, {}), second.attributes.get(step, {})
    ranks = [{rank for rank, _ in side} for side in (one, other)]
    found: dict[str, tuple[str, str]] = {}
    for rank, name in {**one, **other} if one and other else ():
        first_text, second_text = (
            side.get((rank if rank in known else 0, name), "not set")
            for side, known in zip((one, other), ranks, strict=True)
        )
        if first_text != second_text:
            found.setdefault(name, (first_text, second_text))
    return found
