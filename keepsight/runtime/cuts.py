"""`Engine.crop` on the device, for several frames at once."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from keepsight.runtime.engine import Crop

# Bounds the floating-point copy of the sources: 32 frames of 720p go together, but only 4 of 4K.
_MOST_PIXELS = 1 << 25


class Cut(NamedTuple):
    """A crop that is not made until a graph needs it, when equal crops share their kernels."""

    frame: Tensor
    crop: Crop


def draw(frames: Sequence[Tensor], crop: Crop, canvases: Tensor) -> None:
    """Make the same crop of each uint8 frame [H, W, 3] in `canvases` [N, height, width, 3]."""
    source, target = crop.source, crop.target
    if (target.h, target.w) != crop.canvas:
        canvases.zero_()
    whole = (source.h, source.w, 3)
    parts = [frame if frame.shape == whole else frame[source.slices] for frame in frames]
    step = max(1, _MOST_PIXELS // (source.w * source.h))
    for start in range(0, len(parts), step):
        planes = torch.stack(parts[start : start + step]).permute(0, 3, 1, 2)
        planes = planes.to(torch.float32, memory_format=torch.contiguous_format)
        if crop.smooth:
            down = _coverage(source.h, target.h, planes.device)
            resized = down @ (planes @ _coverage(source.w, target.w, planes.device).T)
        else:
            resized = F.interpolate(planes, (target.h, target.w), mode="bilinear")
        canvases[start : start + step, *target.slices] = resized.round_().permute(0, 2, 3, 1)


def _coverage(old: int, new: int, device: torch.device) -> Tensor:
    """[new, old]: the share of each new pixel that each old one covers, as in `cv2.INTER_AREA`."""
    edges = torch.arange(new + 1, device=device)[:, None] * (old / new)
    passed = (edges - torch.arange(old, device=device)).clamp(0, 1)
    return (passed[1:] - passed[:-1]) * (new / old)
