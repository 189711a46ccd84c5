"""The interface of every detector, whichever library it comes from."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from robusttrain.checkpoint.class_heads import Heads, KnowsHeads, Rows, rows_of
from robusttrain.vision.boxes import Boxes
from robusttrain.vision.detection.batch import BoxBatch, Found, Size
from robusttrain.vision.detection.sizing import Sizing

DESCRIPTION_VERSION = 1
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass
class ModelSpec:
    """All that is needed to rebuild a detector offline. It is stored in weights files."""

    model: str
    classes: list[str]
    sizing: Sizing
    head_size: int
    """How many outputs the class head has: more than `classes`, if it is a checkpoint's own."""
    class_outputs: list[int]
    """The head's output for each of `classes`."""
    architecture: dict[str, Any] = field(default_factory=dict)
    mean: Sequence[float] = IMAGENET_MEAN
    std: Sequence[float] = IMAGENET_STD
    max_detections: int = 100


class DetectionModel(nn.Module, KnowsHeads):
    """`model(batch)` gives the losses, and `model.detect(batch)` the boxes."""

    spec: ModelSpec
    pixel_mean: torch.Tensor
    pixel_std: torch.Tensor
    class_of_output: torch.Tensor

    def adopt(self, spec: ModelSpec) -> None:
        """Subclasses call this once their layers exist."""
        self.spec = spec
        class_of_output = torch.full((spec.head_size,), -1)
        class_of_output[spec.class_outputs] = torch.arange(len(spec.classes))
        for name, value in {
            "pixel_mean": 255 * torch.tensor(spec.mean).view(1, 3, 1, 1),
            "pixel_std": 255 * torch.tensor(spec.std).view(1, 3, 1, 1),
            "class_of_output": class_of_output,
        }.items():
            self.register_buffer(name, value, persistent=False)

    def count_items(self, batch: BoxBatch) -> dict[str, int]:
        """The denominators of this model's losses, from the host batch."""
        return {}

    def find(self, images: torch.Tensor, sizes: Sequence[Size]) -> list[Found]:
        """Each padded uint8 image's detections in its own pixels, the highest score first."""
        raise NotImplementedError

    def detect(self, batch: BoxBatch) -> list[Boxes]:
        """Each image's detections, in the pixels of the original image.

        Padding changes a network's output, so each image is padded as if it were alone.
        """
        members = defaultdict(list)
        sizes = [(height, width) for height, width in batch.sizes.tolist()]
        for position, size in enumerate(sizes):
            members[self.spec.sizing.padded(*size)].append(position)
        detections = {}
        for (height, width), positions in members.items():
            images = batch.images[positions, :, :height, :width]
            with torch.autocast(images.device.type, enabled=False):  # in fp32, as when deployed
                results = self.find(images, [sizes[position] for position in positions])
            for position, (corners, scores, labels) in zip(positions, results, strict=True):
                found = Boxes(corners, labels, scores)
                found.xyxy *= np.tile((batch.original_sizes[position] / sizes[position])[::-1], 2)
                detections[position] = found
        return [detections[position] for position in range(len(sizes))]

    def for_inference(self) -> "DetectionModel":
        """The model that predictors run: this one, or a quicker copy that cannot be trained."""
        return self

    def describe(self) -> dict[str, Any]:
        return {"version": DESCRIPTION_VERSION, **asdict(self.spec)}

    def class_heads(self) -> Heads | None:
        if not hasattr(self, "spec"):
            return None
        spec, rows = self.spec, rows_of(self, self._class_layers())
        return Heads(rows, spec.head_size, spec.class_outputs, spec.model == "faster_rcnn")

    def _class_layers(self) -> dict[str, Rows]:
        return {}

    def normalise(self, images: torch.Tensor) -> torch.Tensor:
        return (images.to(self.pixel_mean.dtype) - self.pixel_mean) / self.pixel_std

    def head_labels(self, batch: BoxBatch) -> np.ndarray:
        return np.array(self.spec.class_outputs)[batch.labels]

    def to_device(self, values: np.ndarray) -> torch.Tensor:
        dtype = self.pixel_mean.dtype if values.dtype.kind == "f" else None
        return upload(values, self.pixel_mean.device, dtype)

    def per_image(self, values: np.ndarray, batch: BoxBatch) -> Sequence[torch.Tensor]:
        """One value per box, copied to the device in one piece and then split by image."""
        return self.to_device(values).split(batch.box_counts.tolist())


def upload(
    values: np.ndarray, device: torch.device, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """A non-blocking copy to the device. From memory that is not pinned, CUDA may block."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def widened(value: Any) -> Any:
    """Half-precision tensors as float32: bf16 cannot tell pixel 600 from pixel 602."""
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype in (torch.float16, torch.bfloat16) else value
    if isinstance(value, dict):
        return {key: widened(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(widened(item) for item in value)
    return value


def widen_output(module: nn.Module, inputs: Any, output: Any) -> Any:
    """A forward hook, for a layer whose output dtype becomes that of the box coordinates."""
    return widened(output)
