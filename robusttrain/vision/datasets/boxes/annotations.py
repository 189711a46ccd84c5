"""The boxes of many images in a few arrays, which worker processes share without copying."""

from dataclasses import dataclass

import numpy as np

from robusttrain.vision.boxes import Boxes
from robusttrain.vision.datasets.packed import PackedStrings

PLAIN, DIFFICULT, CROWD = 0, 1, 2


@dataclass
class Annotations:
    """Image `i` has the boxes from `offsets[i]` to `offsets[i + 1]`."""

    files: PackedStrings
    ids: PackedStrings
    id_is_number: np.ndarray
    sizes: np.ndarray  # height and width of the upright image
    offsets: np.ndarray
    boxes: np.ndarray  # corners in its pixels; float64, so that scoring sees the file's own values
    labels: np.ndarray
    areas: np.ndarray  # COCO sorts objects into sizes by their masks' areas
    flags: np.ndarray  # PLAIN, DIFFICULT or CROWD

    def __len__(self) -> int:
        return len(self.sizes)

    def image_id(self, index: int) -> int | str:
        """The data's own id for the image."""
        return int(self.ids[index]) if self.id_is_number[index] else self.ids[index]

    def rows(self, index: int) -> slice:
        return slice(self.offsets[index], self.offsets[index + 1])

    def objects(self, index: int) -> Boxes:
        """The image's boxes, except crowd boxes."""
        rows = self.rows(index)
        return Boxes(self.boxes[rows], self.labels[rows])[self.flags[rows] != CROWD]

    def image_of_each_box(self) -> np.ndarray:
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    def select(self, indices: np.ndarray) -> "Annotations":
        """The annotations of these images, in this order."""
        counts = np.diff(self.offsets)[indices]
        offsets = np.concatenate([[0], np.cumsum(counts)])
        rows = np.repeat(self.offsets[indices] - offsets[:-1], counts) + np.arange(offsets[-1])
        return Annotations(
            self.files.select(indices),
            self.ids.select(indices),
            self.id_is_number[indices],
            self.sizes[indices],
            offsets,
            *(column[rows] for column in (self.boxes, self.labels, self.areas, self.flags)),
        )
