"""The network that turns a frame into one feature map."""

from torch import Tensor, nn
from torch.nn import functional

STRIDE = 8


class SmallBackbone(nn.Module):
    """Small enough to train on a CPU. GroupNorm needs no exchange between ranks."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.fine = nn.Sequential(
            _convolution(3, width // 2, 4, stride=4),
            _convolution(width // 2, width, 4, stride=2),
            _convolution(width, width),
        )
        self.coarse = nn.Sequential(
            _convolution(width, width, 4, stride=2), _convolution(width, width)
        )
        self.merge = _convolution(width, width)

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        fine = self.fine(pixels)
        return {"0": self.merge(fine + functional.interpolate(self.coarse(fine), scale_factor=2))}


def _convolution(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - stride) // 2, bias=False)
    return nn.Sequential(layer, nn.GroupNorm(4, outputs), nn.ReLU(inplace=True))
