"""`Crops.draw` on the device: any crops of any frames at once, with static shapes."""

import math

import numpy as np
import torch
from torch import Tensor

from keepsight.boxes import Floats
from keepsight.runtime.crops import Crops

NUMBERS = 11
"""Of one crop: its frame's first pixel and its width, the source, the target, and `smooth`."""

_MOST_READS = 1 << 22
"""For one canvas. A source that shrinks by more than this allows is sampled evenly, not wholly."""


def describe(crops: Crops, places: Floats) -> Floats:
    """[N, NUMBERS], given each picture's first pixel and width."""
    return np.concatenate(
        (places[crops.frame], crops.source, crops.target, crops.smooth[:, None]), 1
    )


def taps_for(crops: Crops) -> int:
    """How many source pixels along each axis go into one of the canvas. It takes few values."""
    if not crops.smooth.any():
        return 2
    needed = math.ceil(crops.scale[crops.smooth].max())
    return min(1 << needed.bit_length(), math.isqrt(_MOST_READS // math.prod(crops.canvas)))


def draw(pixels: Tensor, crops: Tensor, taps: int, canvases: Tensor) -> None:
    """Fill `canvases` [B, H, W, 3] from all the frames' `pixels` [P, 3], as `describe` says."""
    start, width, x, y, w, h, left, top, drawn_w, drawn_h, smooth = crops.T[..., None, None]
    columns, across = _taps(x, w, left, drawn_w, smooth, canvases.shape[2], taps)
    rows, down = _taps(y, h, top, drawn_h, smooth, canvases.shape[1], taps)
    rows = start.long() + rows * width.long()
    total = torch.zeros_like(canvases, dtype=torch.float32)
    for tap in range(taps):
        taken = pixels[rows[:, :, tap, None, None] + columns[:, None]]
        total += (taken * across[:, None, ..., None]).sum(3) * down[:, :, tap, None, None]
    canvases.copy_(total.round_())


def _taps(
    start: Tensor,
    length: Tensor,
    inset: Tensor,
    drawn: Tensor,
    smooth: Tensor,
    side: int,
    taps: int,
) -> tuple[Tensor, Tensor]:
    """Along one axis, the source pixels [B, side, taps] under each drawn one, and their weights.

    A pixel is the mean over a span of the source. Over a span of 1, that is linear interpolation.
    """
    place = torch.arange(side, device=start.device)[:, None] - inset
    span = torch.where(smooth > 0, length / drawn, 1)
    low = (place + 0.5) * length / drawn - span / 2
    stride = ((span.ceil() + 1) / taps).ceil()
    first = low.floor() + stride * torch.arange(taps, device=start.device)
    covered = (torch.minimum(first + stride, low + span) - torch.maximum(first, low)).relu()
    pixel = torch.minimum((first + (stride / 2).floor()).relu(), length - 1)
    return (start + pixel).long(), (covered / span * ((place >= 0) & (place < drawn))).float()
