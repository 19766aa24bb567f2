"""Matrix capsules with EM routing (Hinton et al., 2018), guided by the first frame (section 3.4).

A layer's capsules lie on a map. A pose is a matrix of R rows and 4 columns, stored column by
column as P = 4R numbers. Positions come last, so that every sum runs over whole rows of memory.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

ITERATIONS = 3
LEAST_VARIANCE = 0.25
"""Added to every variance. Without it, assignments are all or nothing, and flip on rounding."""


class Capsules(NamedTuple):
    """T types of capsule at each place of a map."""

    poses: Tensor
    """[B, T, P, H, W]"""
    activations: Tensor
    """[B, T, H, W], from 0 to 1."""


class PrimaryCaps(nn.Module):
    """The paper's SpatialCaps and TemporalCaps: a convolution for poses and one for activations."""

    def __init__(self, channels: int, types: int, rows: int) -> None:
        super().__init__()
        self.pose = nn.Conv2d(channels, types * 4 * rows, 3, padding=1)
        self.activation = nn.Conv2d(channels, types, 3, padding=1)

    def forward(self, maps: Tensor) -> Capsules:
        activations = self.activation(maps).sigmoid()
        return Capsules(self.pose(maps).unflatten(1, (activations.shape[1], -1)), activations)


class ConvCaps(nn.Module):
    """Routes I types of capsule to J types, at each place on its own."""

    def __init__(self, below: int, above: int) -> None:
        super().__init__()
        # Votes for one type start out alike in part, or their mean would be next to nothing.
        common, own = torch.randn(1, above, 4, 4), torch.randn(below, above, 4, 4)
        self.transforms = nn.Parameter(0.3 * common + 0.9 * own)
        self.cost = nn.Parameter(torch.zeros(above))
        self.allowance = nn.Parameter(torch.zeros(above))

    def forward(self, below: Capsules, prior: Tensor | None = None) -> Capsules:
        """`prior` [B, J, P] is this layer's poses on the target in its first frame."""
        batch, inputs, numbers, height, width = below.poses.shape
        outputs = len(self.cost)
        # Equation 1, transposed: [I, J·4, 4] times [B, I, 4, R·N].
        transforms = self.transforms.transpose(2, 3).flatten(1, 2)
        votes = transforms @ below.poses.reshape(batch, inputs, 4, -1)
        votes = votes.reshape(batch, inputs, outputs, numbers, height * width)
        given = below.activations.flatten(2)[:, :, None]
        guide = 1.0 if prior is None else 1 + _guidance(below.poses.flatten(3), prior)

        shares = given.expand(-1, -1, outputs, -1) / outputs
        for _ in range(ITERATIONS - 1):
            # Gradients pass through the last round alone, which halves the time to train.
            _, *fitted = self._maximise(votes.detach(), shares.detach())
            shares = _assign(*fitted).detach() * guide * given  # Equation 4.
        mean, logits, _, _ = self._maximise(votes, shares)
        return Capsules(
            mean.reshape(batch, outputs, numbers, height, width),
            logits.sigmoid().reshape(batch, outputs, height, width),
        )

    def _maximise(self, votes: Tensor, shares: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The M step, from votes [B, I, J, P, N] and how much each counts, [B, I, J, N]."""
        inputs, outputs = shares.shape[1:3]
        total = shares.sum(1) + 1e-4
        weights = (shares / total[:, None])[:, :, :, None]
        mean = (weights * votes).sum(1)
        squares = (votes - mean[:, None]).square()
        variance = (weights * squares).sum(1) + LEAST_VARIANCE
        # Per number and per usual share, so that it has one scale in every layer.
        cost = (self.cost[:, None] + variance.log().mean(2) / 2) * total * (outputs / inputs)
        return mean, self.allowance[:, None] - cost, squares, variance


def _assign(logits: Tensor, squares: Tensor, variance: Tensor) -> Tensor:
    """The E step: the chance [B, I, J, N] that each capsule belongs to each one above it."""
    distances = (squares * (-0.5 / variance)[:, None]).sum(3)
    heights = -F.softplus(-logits) - variance.log().sum(2) / 2
    return (distances + heights[:, None]).softmax(2)


def _guidance(poses: Tensor, prior: Tensor) -> Tensor:
    """Equations 2 and 3: c [B, I, J, N], for poses [B, I, P, N].

    As printed, it favours capsules unlike the prior.
    """

    def unit(vectors: Tensor) -> Tensor:
        return vectors * (vectors.square().sum(2, keepdim=True) + 1e-6).rsqrt()

    return 1 - unit(prior)[:, None] @ unit(poses)
