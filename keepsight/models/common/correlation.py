"""The graphs that carry a box over a frame in which the target has barely changed."""

import torch
from torch import Tensor, nn

from keepsight.models.common.spec import Tensors
from keepsight.models.tact.architecture import GLIMPSE, GLIMPSE_MARGIN

_SIDE = GLIMPSE[0] - 2 * GLIMPSE_MARGIN
_NOISE = 0.1
"""In the units of `grey`, squared. A patch with less contrast than this matches nothing."""


def grey(_: nn.Module, image: Tensor) -> Tensors:
    """A small picture's brightness [B, H, W], round 0, in steps of 16 levels."""
    brightness = image.float().mean(3) / 16
    return {"grey": brightness - brightness.mean((1, 2), keepdim=True)}


def compare(_: nn.Module, grey: Tensor, earlier: Tensor) -> Tensors:
    """The normalised correlation of the middle of `earlier` with `grey`, at each shift."""
    steps = (torch.arange(_SIDE, device=grey.device) + 0.5) / _SIDE
    # The box's corners are mostly background.
    taper = (steps * (1 - steps)).sqrt()
    taper = taper / taper.sum()
    weights = taper[:, None] * taper
    target = earlier[:, GLIMPSE_MARGIN:-GLIMPSE_MARGIN, GLIMPSE_MARGIN:-GLIMPSE_MARGIN]
    target = target - (target * weights).sum((1, 2), keepdim=True)
    own = (target.square() * weights).sum((1, 2), keepdim=True)

    # Matrix products throughout: on a CPU, a convolution with so large a kernel is far slower.
    cells, shifts = torch.arange(GLIMPSE[0], device=grey.device), 2 * GLIMPSE_MARGIN + 1
    # [shift, target's row, picture's row]: 1 where the two rows meet.
    meet = (cells[:shifts, None, None] + cells[:_SIDE, None] == cells).float()
    blur = (taper[:, None] * meet).sum(1)
    variance = blur @ grey.square() @ blur.T - (blur @ grey @ blur.T).square()
    across = torch.stack([grey[..., shift : shift + _SIDE] for shift in range(shifts)], 1)
    rows = (target * weights)[:, None] @ across.transpose(2, 3)
    shared = meet.flatten(1) @ rows.flatten(2).transpose(1, 2)
    return {"likeness": shared * (own * variance.relu() + _NOISE**2).rsqrt()}
