"""Draw the images of rare classes more often, by LVIS's repeat factors (Gupta et al., 2019)."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, WeightedRandomSampler

from robusttrain.errors import ConfigError
from robusttrain.wording import listed

_SHOWN_CLASSES = 8


def balanced_sampler(
    dataset: Any, options: Any, notify: Callable[..., Any]
) -> WeightedRandomSampler | None:
    """The body of `build_sampler`. None, for the usual order, without `options.balance_classes`.

    A class that is in `k` times fewer images than the commonest has the factor `sqrt(k)`. An
    image's weight is the largest factor of its classes, or 1 if it has none.
    """
    if not getattr(options, "balance_classes", False):
        return None
    classes, images, labels = _contents(dataset)
    counts = np.bincount(labels, minlength=len(classes))
    weights = np.ones(len(dataset))
    np.maximum.at(weights, images, np.sqrt(counts.max() / counts[labels]))
    if weights.min() == weights.max():
        notify(
            "options.balance_classes changes nothing: no image has rarer classes than another.",
            kind="data",
        )
        return None
    before = counts / len(weights)
    after = np.bincount(labels, weights[images], len(classes)) / weights.sum()
    present = [label for label in np.argsort(counts, kind="stable") if counts[label]]
    shown = present[:-1][: _SHOWN_CLASSES - 1] + present[-1:]
    shares = [f"{classes[c]} {_percent(before[c])} -> {_percent(after[c])}" for c in shown]
    notify(
        "Balancing the classes. The share of the drawn images that hold each: "
        f"{listed(shares, _SHOWN_CLASSES, len(present))}. An epoch draws {len(weights):,} with "
        f"replacement, the rarest {weights.max() / weights.min():.3g} times as often as others.",
        kind="data",
    )
    return WeightedRandomSampler(weights.tolist(), len(weights))


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def _contents(dataset: Any) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The classes' names, and each pair of an image and a class in it, once."""
    if isinstance(dataset, ConcatDataset):
        parts = [_contents(part) for part in dataset.datasets]
        starts = [0, *dataset.cumulative_sizes]
        images = np.concatenate([part[1] + at for part, at in zip(parts, starts, strict=False)])
        return max((part[0] for part in parts), key=len), images, np.hstack([p[2] for p in parts])
    if hasattr(dataset, "dataset") and hasattr(dataset, "indices"):  # a Subset
        classes, images, labels = _contents(dataset.dataset)
        chosen = np.asarray(dataset.indices)
        first, end = (np.searchsorted(images, chosen, side) for side in ("left", "right"))
        places = np.repeat(np.arange(len(chosen)), end - first)
        rows = first[places] + np.arange(len(places)) - np.searchsorted(places, places)
        return classes, places, labels[rows]
    if not hasattr(dataset, "classes_by_image"):
        raise ConfigError(
            f"options.balance_classes cannot tell the classes in a {type(dataset).__name__}. Turn "
            "it off, and return a WeightedRandomSampler of your own from build_sampler."
        )
    classes, images, labels = dataset.classes_by_image()
    pairs = np.unique(images.astype(np.int64) * len(classes) + labels)
    return classes, pairs // len(classes), pairs % len(classes)
