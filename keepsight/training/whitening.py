"""Starts a projection as the backbone's strongest principal components, each of variance 1."""

import torch
from torch import Tensor
from torch.nn import functional as F

from keepsight.models.common.layers import Projection


@torch.no_grad()
def whiten(projection: Projection, levels: list[Tensor], fine_emphasis: float) -> None:
    """Set it from the backbone's output on some training views. The strongest channel is first."""
    gains = torch.cat(
        [
            (emphasis / level.std()).expand(level.shape[1])
            for level, emphasis in zip(levels, (1, fine_emphasis), strict=False)
        ]
    )
    stacked = torch.cat([F.interpolate(level, levels[-1].shape[2:]) for level in levels], 1)
    samples = stacked.permute(1, 0, 2, 3).flatten(1) * gains[:, None]
    variances, axes = torch.linalg.eigh(samples.cov())
    rows = (axes / variances.clamp(min=1e-4).sqrt()).T.flip(0)[: projection.coarse.out_channels]
    weight, coarse = (rows * gains)[..., None, None], levels[0].shape[1]
    projection.coarse.weight.copy_(weight[:, :coarse])
    projection.coarse.get_parameter("bias").copy_(-rows @ samples.mean(1))
    if projection.fine is not None:
        projection.fine.weight.copy_(weight[:, coarse:])
