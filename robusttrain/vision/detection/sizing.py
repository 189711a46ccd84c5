"""Resize and pad an image to a detector's input size."""

from dataclasses import dataclass

import numpy as np
import torch
from torchvision.transforms.v2 import functional

# ImageNet's mean colour, which normalisation turns into nearly zero.
PADDING_COLOR = (124, 116, 104)


@dataclass(frozen=True)
class Sizing:
    """The longer side becomes `longer_side`, unless the other would then exceed `shorter_side`."""

    longer_side: int
    shorter_side: int | None = None
    stretch: bool = False
    """Both sides become `longer_side`, as RT-DETR is trained."""
    multiple: int = 32
    """The network's input is padded, right and below, to a multiple of this."""

    def resized(self, height: int, width: int) -> tuple[int, int]:
        if self.stretch:
            return self.padded(self.longer_side, self.longer_side)
        short, long = sorted((height, width))
        scale = min(self.longer_side / long, (self.shorter_side or self.longer_side) / short)
        short, long = max(1, round(short * scale)), max(1, int(long * scale + 1e-6))
        return (short, long) if height < width else (long, short)

    def padded(self, height: int, width: int) -> tuple[int, int]:
        step = self.multiple
        return (height + step - 1) // step * step, (width + step - 1) // step * step

    def canvas(self, sizes: np.ndarray) -> tuple[int, int]:
        """The smallest input that holds an image of each of these heights and widths."""
        resized = [self.resized(*size) for size in np.unique(sizes, axis=0).tolist()]
        return self.padded(*np.max(resized, axis=0).tolist())

    def resize(self, picture: np.ndarray) -> torch.Tensor:
        """An HxWx3 image as the network's 3xHxW uint8 input, not yet padded."""
        size = self.resized(*picture.shape[:2])
        return functional.resize(as_tensor(picture), list(size), antialias=True)

    def describe(self) -> str:
        if self.stretch:
            return f"Stretched to {self.resized(1, 1)[0]} px on both sides (bilinear, antialiased)."
        limit = f" or the shorter {self.shorter_side} px, if sooner" if self.shorter_side else ""
        return (
            f"Resized (bilinear, antialiased) in proportion until the longer side is "
            f"{self.longer_side} px{limit}."
        )


def as_tensor(picture: np.ndarray) -> torch.Tensor:
    # Left channels-last in memory, for which uint8 resizing has its vectorised kernel.
    return torch.from_numpy(np.require(picture, requirements=["C", "W"])).permute(2, 0, 1)


def blank_images(count: int, height: int, width: int) -> torch.Tensor:
    """[count, 3, height, width] in the padding colour, channels-last."""
    row = np.tile(np.array(PADDING_COLOR, np.uint8), (width, 1))
    return torch.from_numpy(np.tile(row, (count, height, 1, 1))).permute(0, 3, 1, 2)
