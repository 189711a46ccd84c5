"""mIoU and IoU by class, from one confusion matrix over every image at its own size."""

from typing import Any

import numpy as np
import torch
from torch import nn

from robusttrain.engine import set_labels
from robusttrain.vision.datasets.masks.class_table import IGNORE
from robusttrain.vision.evaluation import nanmean, record_evaluation
from robusttrain.vision.segmentation.data import SegmentationData
from robusttrain.vision.segmentation.dataset import SegmentationDataset
from robusttrain.vision.segmentation.inference import best_classes, class_scores


def score_masks(model: nn.Module, batch: Any, data: SegmentationData) -> dict[str, Any]:
    """What `eval_batch` returns. Images pass one by one, so no score depends on the batch."""
    count = len(data.classes)
    total = torch.zeros(count, count, dtype=torch.int64)
    image_scores = []
    for image, mask, index in zip(*batch, strict=True):
        predicted = best_classes(class_scores(model, image, data.sizing.tile_size), mask.shape)
        confusion = confusion_matrix(mask, predicted, count).cpu()
        image_scores.append((index, nanmean(class_ious(confusion.numpy()))))
        total += confusion
    return {"confusion": total, "image_scores": image_scores}


def summarize_masks(trainer: Any, totals: Any, data: SegmentationData) -> dict[str, float]:
    """What `summarize` returns. It also saves the details for the report and TensorBoard."""
    confusion = totals["confusion"].cpu().numpy()
    ious, correct = class_ious(confusion), confusion.diagonal()
    indices, image_scores = zip(*totals["image_scores"], strict=True)

    def example(place: int) -> tuple[str, Any, Any, Any]:
        parts = set_labels.current_parts(SegmentationDataset)
        dataset = parts[0] if len(parts) == 1 else data.dataset("val")
        assert dataset is not None
        image, mask = dataset.load(indices[place])
        pixels = torch.from_numpy(np.array(data.sizing.to_working_size(image))).permute(2, 0, 1)
        scores = class_scores(trainer.model, pixels.to(trainer.device), data.sizing.tile_size)
        predicted = best_classes(scores, image.size[::-1])
        return dataset.images[indices[place]], image, np.asarray(mask), predicted

    record_evaluation(
        trainer,
        classes=data.classes,
        class_scores={
            "IoU": ious,
            "precision": _ratio(correct, confusion.sum(axis=0)),
            "recall": _ratio(correct, confusion.sum(axis=1)),
        },
        confusion=confusion,
        image_scores=image_scores,
        image_score_name="mIoU",
        example=example,
        colors=data.describe().get("colors"),
    )
    by_class = {f"iou/{name}": float(iou) for name, iou in zip(data.classes, ious, strict=True)}
    accuracy = float(_ratio(correct.sum(), confusion.sum()))
    return {"miou": nanmean(ious), "pixel_accuracy": accuracy, **by_class}


def confusion_matrix(truth: torch.Tensor, predicted: torch.Tensor, count: int) -> torch.Tensor:
    """Rows are the truth and columns the prediction. Ignored pixels are in neither."""
    cells = truth.flatten().int() * count + predicted.flatten()
    return torch.bincount(cells, minlength=(IGNORE + 1) * count)[: count**2].view(count, count)


def class_ious(confusion: np.ndarray) -> np.ndarray:
    """NaN for a class that is neither present nor predicted, which the mean leaves out."""
    correct = confusion.diagonal()
    return _ratio(correct, confusion.sum(axis=0) + confusion.sum(axis=1) - correct)


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.where(whole > 0, part / np.maximum(whole, 1), np.nan)
