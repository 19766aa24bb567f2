"""A filter that learns one target from its own frames: ridge regression onto a Gaussian.

The filter and its samples are arguments, so targets share a batch and learning needs no autograd.
Samples are [B, M, C, H, W], filters are [B, k·k, C], and positions are `x, y` in cells.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

_LEVELS_PER_UNIT = 32
_LABEL_WIDTH = 0.9
_TARGET_EMPHASIS = 3.0
_RIDGE = 0.05
_STEPS = 4


def pack(features: Tensor) -> Tensor:
    """A map [B, C, H, W] as one byte a value. Each cell is normalised, so contrast drops out."""
    unit = features * (features.square().mean(1, keepdim=True) + 0.05).rsqrt()
    levels = (unit * _LEVELS_PER_UNIT + 128).clamp(0, 255)
    # Rounding has no gradient, and training needs one.
    return levels if levels.requires_grad else levels.round()


def replace(samples: Tensor, slot: Tensor, packed: Tensor) -> Tensor:
    """The stored uint8 `samples`, with `packed` in place of the one marked in `slot` [B, M]."""
    return torch.where(slot[..., None, None, None] > 0, packed, samples.to(packed.dtype))


def respond(kernel: Tensor, packed: Tensor) -> Tensor:
    """The filter's response [B, M, H, W] to packed samples: near 1 on the target, 0 elsewhere."""
    return _correlate(kernel, _unpack(packed, kernel))


def fit(kernel: Tensor, packed: Tensor, centres: Tensor, weights: Tensor) -> Tensor:
    """A few conjugate-gradient steps from `kernel`, on samples with the target at `centres`.

    `centres` is [B, M, 2], and `weights` [B, M] sum to 1.
    """
    samples = _unpack(packed, kernel)
    labels = gaussian(centres, samples, _LABEL_WIDTH)
    response = _correlate(kernel, samples)
    # Background that already scores below zero needs no pulling back up.
    counted = ((labels > 0.05) | (response > -0.05)).to(kernel.dtype)
    emphasis = weights[..., None, None] * counted * (1 + _TARGET_EMPHASIS * labels)

    def dot(a: Tensor, b: Tensor) -> Tensor:
        return (a * b).sum((1, 2), keepdim=True) + 1e-12

    taps = kernel.shape[1]
    residual = _back_project(emphasis * (labels - response), samples, taps) - _RIDGE * kernel
    direction, remaining = residual, dot(residual, residual)
    for _ in range(_STEPS):
        moved = emphasis * _correlate(direction, samples)
        curved = _back_project(moved, samples, taps) + _RIDGE * direction
        step = remaining / dot(direction, curved)
        kernel, residual = kernel + step * direction, residual - step * curved
        before, remaining = remaining, dot(residual, residual)
        direction = residual + remaining / before * direction
    return kernel


def gaussian(centres: Tensor, like: Tensor, width: float | Tensor) -> Tensor:
    """Bumps [B, M, H, W] of height 1 at `centres` [B, M, 2], on the grid of `like`."""
    y, x = (torch.arange(count, device=like.device, dtype=like.dtype) for count in like.shape[-2:])
    across, down = ((axis - centres[..., i, None]).square() for i, axis in enumerate((x, y)))
    return ((down[..., None] + across[..., None, :]) / (-2 * width**2)).exp()


def _unpack(packed: Tensor, kernel: Tensor) -> Tensor:
    # Scaled so that a patch of the filter's size has a norm near 1.
    scale = 1 / (_LEVELS_PER_UNIT * math.sqrt(kernel.shape[1] * kernel.shape[2]))
    return (packed.to(kernel.dtype) - 128) * scale


def _shifts(taps: int, like: Tensor) -> Tensor:
    return torch.eye(math.isqrt(taps), device=like.device, dtype=like.dtype)


def _correlate(kernel: Tensor, samples: Tensor) -> Tensor:
    """One product for every tap at every cell, then constant convolutions to line the taps up."""
    batch, count, _, height, width = samples.shape
    shifts = _shifts(kernel.shape[1], kernel)
    side = len(shifts)
    products = (kernel[:, None] @ samples.flatten(3)).reshape(-1, side, height, width)
    rows = F.conv2d(products, shifts[None, :, None], padding=(0, side // 2))
    rows = rows.reshape(-1, side, height, width)
    summed = F.conv2d(rows, shifts[None, ..., None], padding=(side // 2, 0))
    return summed.reshape(batch, count, height, width)


def _back_project(errors: Tensor, samples: Tensor, taps: int) -> Tensor:
    """The adjoint of `_correlate`: from [B, M, H, W] to the shape of a filter."""
    batch, count, height, width = errors.shape
    shifts = _shifts(taps, errors).flip(0)[:, None]
    reach = len(shifts) // 2
    rows = F.conv2d(errors.reshape(-1, 1, height, width), shifts[..., None], padding=(reach, 0))
    spread = F.conv2d(rows.reshape(-1, 1, height, width), shifts[:, None], padding=(0, reach))
    return (spread.reshape(batch, count, taps, -1) @ samples.flatten(3).transpose(2, 3)).sum(1)
