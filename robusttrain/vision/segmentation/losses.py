"""Cross-entropy, focal and Dice losses, as sums that add up over ranks and micro-batches."""

from collections.abc import Sequence

import torch

from robusttrain.engine.losses import Summed
from robusttrain.errors import ConfigError
from robusttrain.vision.datasets.masks.class_table import IGNORE

_DICE_SMOOTHING = 1.0


class SegmentationLoss:
    """`terms` joins any of ce, focal and dice with `+`. Pixels of class 255 are ignored.

    Return `count_items(masks)` from the trainer's method of that name. Cross-entropy and focal
    loss are means over the labelled pixels of the whole step, each pixel times its class's
    weight. Dice is averaged over the classes in each image, then over the images. If it were
    pooled over a batch, it would depend on how the batch is split.
    """

    def __init__(
        self, terms: str = "ce", class_weights: Sequence[float] | None = None, gamma: float = 2.0
    ) -> None:
        self.terms = terms.split("+")
        if not set(self.terms) <= {"ce", "focal", "dice"}:
            raise ConfigError(f"The loss {terms!r} is unknown. Join ce, focal or dice with +.")
        self.gamma = gamma
        self._weights = None
        if class_weights is not None:
            self._weights = torch.zeros(IGNORE + 1, dtype=torch.float64)
            self._weights[: len(class_weights)] = torch.tensor(class_weights, dtype=torch.float64)

    def count_items(self, masks: torch.Tensor) -> dict[str, int]:
        labelled = (masks != IGNORE).flatten(1)
        return {"pixels": int(labelled.count_nonzero()), "images": int(labelled.any(dim=1).sum())}

    def __call__(self, logits: torch.Tensor, masks: torch.Tensor) -> dict[str, Summed]:
        precise = logits.to(torch.promote_types(logits.dtype, torch.float32))
        # Not channels-last: with few classes, this layout is several times faster on a CPU.
        log_p = precise.contiguous().log_softmax(dim=1).flatten(2)
        target = masks.flatten(1).long()
        labelled = target != IGNORE
        log_p_true = log_p.gather(1, (target * labelled)[:, None])[:, 0]
        weights = labelled
        if self._weights is not None:
            self._weights = self._weights.to(log_p)
            weights = self._weights[target]
        losses = {}
        if "ce" in self.terms:
            losses["ce"] = Summed(-(log_p_true * weights).sum(), per="pixels")
        if "focal" in self.terms:
            # Clamped, since a gamma below 1 has an infinite slope at a perfect prediction.
            focus = (-log_p_true.expm1()).clamp(min=1e-12) ** self.gamma
            losses["focal"] = Summed(-(focus * log_p_true * weights).sum(), per="pixels")
        if "dice" in self.terms:
            losses["dice"] = Summed(_dice(log_p, log_p_true, target, labelled), per="images")
        return losses


def _dice(
    log_p: torch.Tensor, log_p_true: torch.Tensor, target: torch.Tensor, labelled: torch.Tensor
) -> torch.Tensor:
    classes = torch.arange(log_p.shape[1], device=log_p.device)
    truth = target[:, None] == classes[:, None]
    overlap = (log_p_true.exp()[:, None] * truth).sum(dim=2)
    predicted, true = (log_p.exp() * labelled[:, None]).sum(dim=2), truth.sum(dim=2)
    dice = (2 * overlap + _DICE_SMOOTHING) / (predicted + true + _DICE_SMOOTHING)
    present = true > 0
    return (((1 - dice) * present).sum(dim=1) / present.sum(dim=1).clamp(min=1)).sum()
