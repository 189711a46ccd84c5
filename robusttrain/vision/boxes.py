"""Boxes on one image, as predictors return them and `draw_labels` takes them."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(init=False, eq=False)
class Boxes:
    """Corners in pixels, class indices from 0 and, for predictions, scores: all NumPy arrays."""

    xyxy: np.ndarray
    labels: np.ndarray
    scores: np.ndarray | None

    def __init__(self, xyxy: Any, labels: Any, scores: Any = None) -> None:
        self.xyxy = as_array(xyxy).astype(np.float64).reshape(-1, 4)
        self.labels = as_array(labels).astype(np.int64).reshape(-1)
        self.scores = None if scores is None else as_array(scores).astype(np.float32).reshape(-1)
        counts = [len(part) for part in (self.xyxy, self.labels, self.scores) if part is not None]
        if len(set(counts)) > 1:
            raise ValueError(f"Boxes needs one label and one score per box, but got {counts}.")

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, keep: Any) -> "Boxes":
        """The boxes that a slice, a boolean mask or an array of indices selects."""
        scores = None if self.scores is None else self.scores[keep]
        return Boxes(self.xyxy[keep], self.labels[keep], scores)


def as_array(value: Any) -> np.ndarray:
    """A NumPy array from a sequence, or from a tensor of any device and precision."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() and value.element_size() < 4 else value
        return value.numpy()
    return np.asarray(value)
