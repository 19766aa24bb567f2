"""Layers that both trackers' backbones use."""

import torch
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torch.nn import functional as F


class Standardise(nn.Module):
    """RGB uint8 [B, H, W, 3] to what an ImageNet network takes, [B, 3, H, W]."""

    mean: Tensor
    deviation: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name, values in (("mean", IMAGENET_DEFAULT_MEAN), ("deviation", IMAGENET_DEFAULT_STD)):
            self.register_buffer(name, 255 * torch.tensor(values)[:, None, None], persistent=False)

    def forward(self, image: Tensor) -> Tensor:
        return (image.to(self.mean.dtype).permute(0, 3, 1, 2) - self.mean) / self.deviation


class Projection(nn.Module):
    """One 1x1 convolution over a backbone's levels, coarsest first, at the finest's resolution."""

    def __init__(self, channels: list[int], width: int, upsampling: str = "nearest") -> None:
        super().__init__()
        self.coarse = nn.Conv2d(channels[0], width, 1)
        self.fine = nn.Conv2d(channels[1], width, 1, bias=False) if channels[1:] else None
        self._upsampling = upsampling

    def forward(self, levels: list[Tensor]) -> Tensor:
        projected: Tensor = self.coarse(levels[0])
        if self.fine is not None:
            projected = F.interpolate(projected, scale_factor=2.0, mode=self._upsampling)
            projected = projected + self.fine(levels[1])
        return projected
