"""Box operations with static shapes, so that one definition trains, exports and captures.

Boxes here are `x0, y0, x1, y1` in the last dimension.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F


def overlap(a: Tensor, b: Tensor) -> Tensor:
    """Intersection over union of boxes whose leading dimensions broadcast."""
    ax0, ay0, ax1, ay1 = a.unbind(-1)
    bx0, by0, bx1, by1 = b.unbind(-1)
    width = (torch.minimum(ax1, bx1) - torch.maximum(ax0, bx0)).relu()
    height = (torch.minimum(ay1, by1) - torch.maximum(ay0, by0)).relu()
    common = width * height
    return common / ((ax1 - ax0) * (ay1 - ay0) + (bx1 - bx0) * (by1 - by0) - common + 1e-9)


def take(boxes: Tensor, indices: Tensor) -> Tensor:
    """Rows `indices` [B, K] of `boxes` [B, N, 4]."""
    return boxes.gather(1, indices[..., None].expand(-1, -1, 4))


def suppress(boxes: Tensor, scores: Tensor, threshold: float, keep: int) -> Tensor:
    """Greedy non-maximum suppression, unrolled: the indices [B, keep] of the survivors, best first.

    `boxes` is [B, N, 4] and `scores` [B, N], within 0..1. If fewer survive, the last is repeated.
    """
    batch, count = scores.shape
    cells = torch.arange(count, device=scores.device)
    first_row = torch.arange(batch, device=scores.device) * count
    beaten = overlap(boxes[:, :, None], boxes[:, None]) > threshold
    # A box with no area does not overlap itself, yet must not be chosen twice.
    beaten = (beaten | (cells[:, None] == cells)).reshape(batch * count, count)
    chosen, alive = [], []
    for _ in range(keep):
        best, index = scores.max(1)
        chosen.append(index)
        alive.append(best)
        scores = scores.masked_fill(beaten.index_select(0, index + first_row), -1.0)
    survivors = (torch.stack(alive, 1) >= 0).sum(1, keepdim=True)
    rank = torch.minimum(torch.arange(keep, device=scores.device), (survivors - 1).clamp(min=0))
    return torch.stack(chosen, 1).gather(1, rank)


def roi_align(features: Tensor, boxes: Tensor, size: int, stride: int) -> Tensor:
    """Pool `boxes` [B, N, 4] from `features` [B, C, H, W] into [B, N, C, size, size].

    This is torchvision's RoIAlign with adaptive sampling and `aligned=False`, for boxes no larger
    than the map. It is linear and separable, so it takes two matrix products and no plugin.
    """
    batch, channels, height, width = features.shape
    count = boxes.shape[1]
    x0, y0, x1, y1 = (boxes / stride).unbind(-1)
    across = _bin_weights(x0, x1, size, width).reshape(batch, count * size, width)
    down = _bin_weights(y0, y1, size, height)
    columns = across @ features.reshape(batch, channels * height, width).transpose(1, 2)
    pooled = down @ columns.reshape(batch, count, size * channels, height).transpose(2, 3)
    return pooled.reshape(batch, count, size, size, channels).permute(0, 1, 4, 2, 3)


def _bin_weights(start: Tensor, end: Tensor, bins: int, cells: int) -> Tensor:
    """How much each of `cells` contributes to each bin along one axis: [B, N, bins, cells]."""

    def count_to(limit: int) -> Tensor:
        return torch.arange(limit, device=start.device, dtype=start.dtype)

    most_samples = math.ceil(cells / bins)
    step = ((end - start).clamp(min=1) / bins)[..., None, None]
    samples = step.ceil().clamp(max=most_samples)
    sample = count_to(most_samples)
    position = start[..., None, None] + step * (count_to(bins)[:, None] + (sample + 0.5) / samples)
    used = (sample < samples) & (position >= -1) & (position <= cells)
    bilinear = (1 - (position.clamp(0, cells - 1)[..., None] - count_to(cells)).abs()).relu()
    return (bilinear * (used.to(start.dtype) / samples)[..., None]).sum(3)


def correlate(features: Tensor, kernels: Tensor) -> Tensor:
    """Depthwise correlation of each row of [B, C, H, W] with its own [B, C, k, k], zero padded."""
    batch, channels, height, width = features.shape
    side = kernels.shape[-1]
    return F.conv2d(
        features.reshape(1, batch * channels, height, width),
        kernels.reshape(batch * channels, 1, side, side),
        padding=side // 2,
        groups=batch * channels,
    ).reshape(features.shape)
