"""One split of a segmentation dataset, as samples for a loader."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset, default_collate

from robusttrain.vision.datasets.audit import Audit, Notices
from robusttrain.vision.datasets.images import open_rgb, turn_upright
from robusttrain.vision.datasets.masks.class_table import ClassTable
from robusttrain.vision.datasets.masks.decoding import draw_mask, read_mask, show_code
from robusttrain.vision.datasets.packed import PackedStrings
from robusttrain.vision.drawing import BACKGROUND_NAMES, class_colors, draw_labels
from robusttrain.vision.segmentation.augmentation import MaskAugmentation
from robusttrain.vision.segmentation.inference import Scaling

Sample = tuple[torch.Tensor, torch.Tensor, int]


@dataclass(eq=False, repr=False)
class SegmentationDataset(Dataset[Sample]):
    """Gives (image [3, h, w], mask [H, W], index), both in uint8; 255 in a mask is ignored.

    With an augmentation both are square crops. Without, the image is at the network's scale and
    the mask keeps its own size, at which it is scored.
    """

    root: Path
    images: PackedStrings
    masks: PackedStrings
    turns: np.ndarray
    codebook: ClassTable
    sizing: Scaling
    augmentation: MaskAugmentation | None
    summary: Audit
    present: np.ndarray | None = None  # in two rows: an image, and a class in its mask
    split_notices: Notices | None = None
    drawings: PackedStrings | None = None  # the encoded shapes, where `masks` are no images
    bands: list[int] | None = None

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Sample:
        image, mask = self.load(index)
        if self.augmentation:
            scale = self.sizing.scale_for(*image.size)
            image, mask = self.augmentation(image, mask, self.sizing.image_size, scale)
        else:
            image = self.sizing.to_working_size(image)
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)
        return pixels, torch.from_numpy(np.array(mask)), index

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "summary": Audit(), "present": None}  # workers need neither

    @staticmethod
    def collate(samples: list[Sample], split: str) -> Any:
        """Stacked for training; as lists for validation, where sizes differ."""
        if split == "train":
            return tuple(default_collate(samples))
        return tuple(list(column) for column in zip(*samples, strict=True))

    def load(self, index: int) -> tuple[Image.Image, Image.Image]:
        """The upright image and its mask of class indices, at the image's own size."""
        # Strings, since a Path would intern each name and grow the worker over the epoch.
        image = open_rgb(os.path.join(self.root, self.images[index]), self.bands)
        drawing = self.drawings.raw(index) if self.drawings else b""
        stored = (
            draw_mask(drawing) if drawing else read_mask(os.path.join(self.root, self.masks[index]))
        )
        mask = turn_upright(Image.fromarray(self.codebook.encode(stored)), int(self.turns[index]))
        if mask.size != image.size:
            mask = mask.resize(image.size, Image.Resampling.NEAREST)
        return image, mask

    def describe_sample(self, index: int) -> str:
        return os.path.join(self.root, self.images[index])

    def classes_by_image(self) -> tuple[list[str], np.ndarray, np.ndarray]:
        assert self.present is not None
        return [one.name for one in self.codebook.classes], self.present[0], self.present[1]

    def audit(self) -> Audit:
        return replace(self.summary, images=[self.root / name for name in self.images])

    def legend(self) -> dict[str, Any]:
        """Each class's colour in `draw_sample`, with the mask value that it stands for."""
        classes = self.codebook.classes
        colors = class_colors(len(classes), [one.color for one in classes if one.color])
        are_shapes, legend = bool(self.drawings and self.drawings.raw(0)), {}
        for one, color in zip(classes, colors.tolist(), strict=True):
            value = one.name if are_shapes or not one.codes else show_code(one.codes[0])
            name = one.name if value == one.name else f"{one.name} ({value})"
            legend[name] = None if one.name.lower() in BACKGROUND_NAMES else color
        return legend

    def draw_sample(self, index: int) -> np.ndarray:
        image, mask = self[index][:2] if self.augmentation else self.load(index)
        picture = image.permute(1, 2, 0) if isinstance(image, torch.Tensor) else image
        classes = self.codebook.classes
        colors = [one.color for one in classes if one.color]
        return draw_labels(picture, np.asarray(mask), [one.name for one in classes], colors)
