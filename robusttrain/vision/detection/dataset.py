"""One split of a detection data set, as samples for a loader."""

from typing import Any

import numpy as np
from torch.utils.data import Dataset

from robusttrain.vision.datasets.audit import Audit
from robusttrain.vision.datasets.boxes.annotations import CROWD
from robusttrain.vision.datasets.images import read_image
from robusttrain.vision.detection.augmentation import BoxAugmentation
from robusttrain.vision.detection.batch import BoxSample
from robusttrain.vision.detection.data import DetectionData
from robusttrain.vision.detection.mosaic import MosaicAugmentation
from robusttrain.vision.detection.sizing import Sizing
from robusttrain.vision.drawing import class_colors, draw_labels


class DetectionDataset(Dataset[BoxSample]):
    """All training samples are padded to one size, so that none depends on its batch.

    With `rectangular`, a set that is scored comes sorted by shape, so that the images of a batch
    pass through the model together. A sample's `index` is still that of its annotations.
    """

    is_overfitted = False
    _order: np.ndarray | None = None

    def __init__(
        self,
        data: DetectionData,
        split: str,
        sizing: Sizing,
        augmentation: BoxAugmentation | None = None,
        *,
        rectangular: bool = False,
    ) -> None:
        self.annotations = data.split(split)
        self.classes, self.bands = data.classes, getattr(data, "bands", None)
        self.sizing = sizing
        self.augmentation = augmentation if split == "train" else None
        self.canvas = sizing.canvas(self.annotations.sizes) if split == "train" else None
        if rectangular and split != "train":
            sizes, of_image = np.unique(self.annotations.sizes, axis=0, return_inverse=True)
            shapes = np.array([sizing.padded(*sizing.resized(*size)) for size in sizes.tolist()])
            self._order = np.lexsort(shapes.reshape(-1, 2)[of_image.ravel()].T)
        self.progress = 0.0
        self.split_notices = data.split_notices(split)
        self._summary = Audit(data.notes, findings=data.findings)

    def __len__(self) -> int:
        return len(self.annotations)

    def __getitem__(self, index: int) -> BoxSample:
        index = self._annotation_of(index)
        if isinstance(self.augmentation, MosaicAugmentation) and self.canvas is not None:
            composed = self.augmentation.compose(self, index, self.canvas, self.progress)
            if composed is not None:
                return BoxSample(*composed, self.canvas, self.canvas, index)
        picture = read_image(self.annotations.files[index], self.bands)
        objects = self.annotations.objects(index)
        size = picture.shape[0], picture.shape[1]
        if self.augmentation is not None and self.canvas is not None:
            image, objects = self.augmentation(
                picture, objects, self.sizing, self.canvas, self.progress
            )
        else:
            image = self.sizing.resize(picture)
            objects.xyxy *= np.tile(np.divide(image.shape[1:], size)[::-1], 2)
        canvas = self.canvas or self.sizing.padded(*image.shape[1:])
        return BoxSample(image, objects, canvas, size, index)

    def __getstate__(self) -> dict[str, Any]:
        # The findings list files by name, which the workers do not need.
        return {**vars(self), "_summary": Audit()}

    def set_progress(self, fraction: float) -> None:
        self.progress = fraction

    def stop_augmenting(self) -> None:
        """For `data.overfit_samples`, which scores this set against its own boxes."""
        self.augmentation, self.is_overfitted = None, True

    def describe_sample(self, index: int) -> str:
        return self.annotations.files[self._annotation_of(index)]

    def _annotation_of(self, index: int) -> int:
        return index if self._order is None else int(self._order[index])

    def draw_sample(self, index: int) -> np.ndarray:
        sample = self[index]
        return draw_labels(sample.image.permute(1, 2, 0), sample.objects, self.classes)

    def legend(self) -> dict[str, Any]:
        return dict(zip(self.classes, class_colors(len(self.classes)).tolist(), strict=True))

    def classes_by_image(self) -> tuple[list[str], np.ndarray, np.ndarray]:
        """The classes, and the image and the class of each box that is trained on."""
        kept = self.annotations.flags != CROWD
        return (
            self.classes,
            self.annotations.image_of_each_box()[kept],
            self.annotations.labels[kept],
        )

    def audit(self) -> Audit:
        notes, findings = self._summary.notes, self._summary.findings
        counts = np.bincount(self.classes_by_image()[2], minlength=len(self.classes)).tolist()
        class_counts = dict(zip(self.classes, counts, strict=True))
        return Audit(notes, class_counts, "boxes", findings, list(self.annotations.files))
