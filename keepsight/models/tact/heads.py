"""TACT's learned blocks after the backbone. Equation numbers are the paper's."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from keepsight.models.common.ops import correlate
from keepsight.models.tact.architecture import POOLED, PYRAMID

GROUPS = 16


def tower(width: int, outputs: int, kernel: int, padding: int) -> nn.Sequential:
    """Two normalised 1x1 layers and a read-out."""
    layers: list[nn.Module] = []
    for _ in range(2):
        layers += [nn.Conv2d(width, width, 1), nn.GroupNorm(GROUPS, width), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(width, outputs, kernel, padding=padding))


class Attention(nn.Module):
    """CBAM: a gate over channels, which picks the scale, then one over positions."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.squeeze = nn.Conv2d(channels, channels // 16, 1)
        self.excite = nn.Conv2d(channels // 16, channels, 1)
        self.spatial = nn.Conv2d(2, 1, 5, padding=2)

    def forward(self, x: Tensor) -> Tensor:
        pooled = torch.cat([x.mean((2, 3), keepdim=True), x.amax((2, 3), keepdim=True)], 2)
        x = x * self.excite(self.squeeze(pooled).relu()).sum(2, keepdim=True).sigmoid()
        summary = torch.cat([x.mean(1, keepdim=True), x.amax(1, keepdim=True)], 1)
        gated: Tensor = x * self.spatial(summary).sigmoid()
        return gated


class NonLocal(nn.Module):
    """Self-attention over the whole map, with keys and values pooled 2x2 and unscaled logits."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key, self.value = (nn.Conv2d(width, width // 2, 1) for _ in range(3))
        self.out = nn.Sequential(nn.Conv2d(width // 2, width, 1), nn.GroupNorm(GROUPS, width))

    def forward(self, x: Tensor) -> Tensor:
        queries = self.query(x)
        keys, values = (F.max_pool2d(layer(x), 2).flatten(2) for layer in (self.key, self.value))
        weights = (queries.flatten(2).transpose(1, 2) @ keys).softmax(-1)
        gathered: Tensor = self.out((values @ weights.transpose(1, 2)).reshape(queries.shape))
        return x + gathered


class Proposer(nn.Module):
    """The region proposal network: TridentAlign correlation (eq. 1) and an FCOS head."""

    kernel_gain: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        # Ones in the authors' networks. Our training averages each level instead of summing it,
        # so that the three learn at one rate.
        self.register_buffer("kernel_gain", torch.ones(len(PYRAMID)))
        self.attention = Attention(len(PYRAMID) * width)
        self.reduce = nn.Conv2d(len(PYRAMID) * width, width, 1)
        self.non_local = NonLocal(width)
        self.classify = tower(width, 2, kernel=3, padding=1)
        self.regress = tower(width, 4, kernel=3, padding=1)
        self.distance_gain = nn.Parameter(torch.ones(1))

    def forward(self, search: Tensor, pyramid: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The attended map, the class logits, and each cell's distances to the box's four sides."""
        levels = pyramid.split([side * side for side in PYRAMID], 2)
        correlations = [
            correlate(search, (level * self.kernel_gain[index]).unflatten(2, (side, side)))
            for index, (level, side) in enumerate(zip(levels, PYRAMID, strict=True))
        ]
        attended = self.non_local(self.reduce(self.attention(torch.cat(correlations, 1))))
        # Boxes are clamped to the canvas anyway; this keeps the exponential finite.
        log_distances = (self.distance_gain * self.regress(attended)).clamp(max=8)
        return attended, self.classify(attended), log_distances.exp()


class ContextEmbedding(nn.Module):
    """FiLM: scales and shifts pooled features by what else in the frame resembles the target."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.summarise = nn.Conv2d(2 * (width + 2), width, 3, padding=1)
        self.scale, self.shift = (
            nn.Sequential(
                nn.Conv2d(width, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, width, 1)
            )
            for _ in range(2)
        )
        # With both gains at zero the module does nothing, which is how training begins.
        self.scale_gain = nn.Parameter(torch.zeros(1, width, POOLED, POOLED))
        self.shift_gain = nn.Parameter(torch.zeros(1, width, POOLED, POOLED))

    def forward(self, features: Tensor, context: Tensor) -> Tensor:
        """Embed `context` [B, 6, C + 2, 5, 5] into `features` [B, N, C, 5, 5]."""
        summary = self.summarise(torch.cat([context.amax(1), context.mean(1)], 1)).relu()
        scale: Tensor = 1 + self.scale_gain * self.scale(summary)
        shift: Tensor = self.shift_gain * self.shift(summary)
        return scale[:, None] * features + shift[:, None]


class Classifier(nn.Module):
    """The second stage: compares each candidate with the target, and corrects its box."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.target = nn.Conv2d(width, width, 1)
        self.candidate = nn.Conv2d(width, width, 1)
        self.classify = tower(width, 2, kernel=POOLED, padding=0)
        self.regress = tower(width, 4, kernel=POOLED, padding=0)

    def forward(self, target: Tensor, candidates: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """The logits [B, N] that each candidate is the target, and the refined boxes."""
        rows = boxes.shape[:2]
        projected = self.candidate(candidates.flatten(0, 1)).unflatten(0, rows)
        joint = (self.target(target)[:, None] * projected).flatten(0, 1)
        logits = _read_whole(self.classify, joint).reshape(*rows, 2)
        change = _read_whole(self.regress, joint).reshape(*rows, 4)
        size = boxes[..., 2:] - boxes[..., :2]
        centre = boxes[..., :2] + size * (0.5 + change[..., :2])
        half = size * change[..., 2:].clamp(max=4).exp() / 2
        return logits[..., 0] - logits[..., 1], torch.cat([centre - half, centre + half], -1)


def _read_whole(layers: nn.Sequential, x: Tensor) -> Tensor:
    """Apply a tower whose read-out covers its input: as a matrix product it is far cheaper."""
    *hidden, read_out = layers
    for layer in hidden:
        x = layer(x)
    weight, bias = (read_out.get_parameter(name) for name in ("weight", "bias"))
    return F.linear(x.flatten(1), weight.flatten(1), bias)
