"""S-Caps, T-Caps, STCaps learning and the decoder (sections 3.1 to 3.3)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from keepsight.models.capsulerrt import pmd
from keepsight.models.capsulerrt.architecture import (
    CELLS,
    CLIP,
    ROUTED_TYPES,
    TYPES,
    WIDTH,
    Architecture,
)
from keepsight.models.capsulerrt.routing import Capsules, ConvCaps, PrimaryCaps

_REDUCED = 16
_FILTER_GAIN = 6.0
"""Brings the filter's response, which is 0 in most places, to the scale of the other channels."""


class TemporalCaps(nn.Module):
    """From the buffer of search areas to capsules."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(CLIP[0], 16, 4, stride=2, padding=1)
        self.second = nn.Conv2d(16, CELLS, 4, stride=2, padding=1)
        self.pmd = pmd.Pmd()
        self.reduce = nn.Conv2d(pmd.HIDDEN * CELLS, _REDUCED, 1)
        self.capsules = PrimaryCaps(_REDUCED, TYPES, rows)

    def forward(self, clip: Tensor) -> Capsules:
        cube = self.second(self.first((clip - 128) / 32).relu())
        capsules: Capsules = self.capsules(self.reduce(self.pmd(cube).flatten(1, 2)))
        return capsules


class Decoder(nn.Module):
    """From RegCaps to a correction of the filter's response, at every pixel of the search area."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.poses = _doubling(ROUTED_TYPES[-1] * 4 * rows, 64)
        self.skip = nn.Conv2d(1, 64, 3, padding=1)
        self.rest = nn.Sequential(
            *(nn.ReLU(), _doubling(64, 16), nn.ReLU(), _doubling(16, 4), _doubling(4, 1))
        )
        # Stages that start as plain interpolation leave no chequered pattern.
        tent = torch.tensor([0.25, 0.75, 0.75, 0.25])
        with torch.no_grad():
            for layer, scale in zip(self.rest[1::2], (0.15, 0.2), strict=True):
                mix = scale * torch.randn(*layer.get_parameter("weight").shape[:2], 1, 1)
                layer.get_parameter("weight").copy_(mix * tent.outer(tent))
            self.rest[-1].get_parameter("weight").copy_(0.01 * tent.outer(tent))
            self.rest[-1].get_parameter("bias").zero_()

    def forward(self, regression: Capsules, filtered: Tensor) -> Tensor:
        poses = (regression.poses * regression.activations[:, :, None]).flatten(1, 2)
        decoded: Tensor = self.rest(self.poses(poses) + self.skip(_FILTER_GAIN * filtered))
        return decoded[:, 0]


class Head(nn.Module):
    """All the capsule layers. `filtered` is always the online filter's response, [B, 1, H, W]."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        rows = architecture.pose_rows
        self.architecture = architecture
        self.reduce = nn.Conv2d(WIDTH, _REDUCED - 1, 1)
        self.spatial = PrimaryCaps(_REDUCED, TYPES, rows)
        self.decoder = Decoder(rows)
        below = (TYPES * (1 + architecture.has("t-caps")), *ROUTED_TYPES[:-1])
        self.layers = nn.ModuleList(map(ConvCaps, below, ROUTED_TYPES))
        self.temporal = TemporalCaps(rows) if architecture.has("t-caps") else None

    def primary(self, features: Tensor, filtered: Tensor, clip: Tensor) -> Capsules:
        """STCaps. One channel of the reduction is the target's own filter."""
        reduced = torch.cat([self.reduce(features), _FILTER_GAIN * filtered], 1)
        spatial: Capsules = self.spatial(reduced)
        if self.temporal is None:
            return spatial
        both = zip(spatial, self.temporal(clip), strict=True)
        return Capsules(*(torch.cat(pair, 1) for pair in both))

    def route(self, capsules: Capsules, prior: Tensor | None) -> list[Capsules]:
        """What ConvCaps1, ConvCaps2 and RegCaps make of STCaps. `prior` is from `summarise`."""
        priors: Sequence[Tensor | None] = [None] * len(self.layers)
        if prior is not None and self.architecture.has("prior"):
            priors = prior.split([*ROUTED_TYPES], 1)
        routed: list[Capsules] = []
        for layer, its_prior in zip(self.layers, priors, strict=True):
            routed.append(layer(capsules, its_prior))
            capsules = _halved(routed[-1]) if len(routed) == 1 else routed[-1]
        return routed

    @staticmethod
    def summarise(routed: list[Capsules], on_target: Tensor) -> Tensor:
        """The prior [B, 34, P]: each routed type's pose, weighted by `on_target` [B, 1, H, W]."""
        weights = [on_target, *[F.avg_pool2d(on_target, 2)] * 2]
        pairs = zip(routed, weights, strict=True)
        return torch.cat([(each.poses * weight[:, None]).sum((3, 4)) for each, weight in pairs], 1)


def _doubling(before: int, after: int) -> nn.ConvTranspose2d:
    return nn.ConvTranspose2d(before, after, 4, stride=2, padding=1)


def _halved(capsules: Capsules) -> Capsules:
    """Capsule pooling: each type's mean over 2x2 places."""
    poses = F.avg_pool2d(capsules.poses.flatten(1, 2), 2).unflatten(1, capsules.poses.shape[1:3])
    return Capsules(poses, F.avg_pool2d(capsules.activations, 2))
