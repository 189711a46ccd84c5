"""Whether two runtimes gave the same result, to within rounding."""

from dataclasses import dataclass, field

import numpy as np

_TOLERANCE = 1e-3
"""Absolute for a score. For a tensor, relative to its largest value."""
_CORNER_PIXELS = 0.5
_MOST_UNMATCHED = 0.02
"""Rounding can break a tie in NMS or top-k the other way, and so replace one box with another."""


class Mismatch(Exception):
    pass


@dataclass
class Comparison:
    """What was compared so far. Adding a result that differs raises `Mismatch`."""

    shapes: list[tuple[int, ...]] = field(default_factory=list)
    largest_difference: float = 0.0
    boxes: int | None = None
    matched_boxes: int = 0

    def add_tensors(self, expected: list[np.ndarray], found: list[np.ndarray]) -> None:
        for wanted, got in zip(expected, found, strict=True):
            if wanted.shape != got.shape:
                raise Mismatch(f"the output is {list(got.shape)}, not {list(wanted.shape)}")
            if not np.isfinite(wanted).all():
                raise Mismatch("PyTorch's own output is not finite")
            difference = float(np.abs(wanted.astype(np.float64) - got).max(initial=0))
            scale = float(np.abs(wanted).max(initial=0)) if wanted.dtype.kind == "f" else 0
            if not difference <= _TOLERANCE * scale:
                raise Mismatch(f"outputs of up to {scale:.3g} differ by {difference:.3g}")
            self.largest_difference = max(self.largest_difference, difference)

    def add_boxes(self, expected: list[np.ndarray], found: list[np.ndarray]) -> None:
        """Each side is (corners, scores, labels), in any order of boxes."""
        (corners, scores, labels), (their_corners, their_scores, their_labels) = expected, found
        score_gaps = np.abs(scores[:, None] - their_scores[None])
        same = (
            (labels[:, None] == their_labels[None])
            & (np.abs(corners[:, None] - their_corners[None]).max(axis=2) <= _CORNER_PIXELS)
            & (score_gaps <= _TOLERANCE)
        )
        ours, theirs = same.any(axis=1), same.any(axis=0)
        lost = np.concatenate([scores[~ours], their_scores[~theirs]])
        if len(scores) == len(their_scores) > 1 and ours.any():
            # If several boxes tie for the last place, either runtime may keep any of them.
            lost = lost[~(np.abs(lost - scores.min()) <= 1e-5)]
        if len(lost) > _MOST_UNMATCHED * (len(scores) + len(their_scores)):
            raise Mismatch(
                f"only {ours.sum()} of PyTorch's {len(scores)} boxes are among ONNX's "
                f"{len(their_scores)}"
            )
        self.boxes = (self.boxes or 0) + len(scores)
        self.matched_boxes += int(ours.sum())
        nearest = np.where(same, score_gaps, np.inf).min(axis=1, initial=np.inf)[ours]
        self.largest_difference = max(self.largest_difference, float(nearest.max(initial=0)))
