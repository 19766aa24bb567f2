"""CapsuleRRT's sizes, and the rows of its ablation. Imports no torch."""

from dataclasses import dataclass
from typing import Literal, get_args

VGG = "timm/vgg16.tv_in1k"

AREA = (192, 192)
"""Height and width of the search area."""

TARGET_SIDE = 52
"""The area is zoomed so that the target is about as large as a square of this side."""

STRIDE = 8
CELLS = AREA[0] // STRIDE
WIDTH = 128
"""Channels of the fused conv4 and conv5 map."""

TYPES = 16
ROUTED_TYPES = (TYPES, TYPES, 2)
"""The capsule types that ConvCaps1, ConvCaps2 and RegCaps put out."""

CLIP = (8 * 3, AREA[0] // 2, AREA[1] // 2)
"""T-Caps' buffer: the last eight search areas at half size, oldest first."""

FILTER_CHANNELS, FILTER_TAPS, FILTER_SAMPLES = 64, 81, 18
"""The online filter's size, and how many search areas it remembers."""

VIEWS = (
    ((-1.0, 0.0), (0.0, 1.0)),
    ((1.1, -0.24), (0.24, 1.1)),
    ((0.87, 0.19), (-0.19, 0.87)),
)
"""The first frame is also learned mirrored, and turned and zoomed each way, about its middle."""

Parts = Literal["filter", "s-caps", "t-caps", "prior", "kdpmc"]
"""The last part that a network has. Each includes those before it."""


@dataclass(frozen=True)
class Architecture:
    """The whole tracker, or a row of its ablation."""

    parts: Parts = "kdpmc"
    name = "capsulerrt"

    def has(self, part: Parts) -> bool:
        """Whether the network includes `part`."""
        return get_args(Parts).index(part) <= get_args(Parts).index(self.parts)

    @property
    def pose_rows(self) -> int:
        """A pose is a matrix of this many rows and four columns."""
        return 2 if self.has("kdpmc") else 4

    @property
    def memory(self) -> tuple[str, ...]:
        """What the capsules keep of a target, by its name in the state and in the graphs."""
        return ("clip",) * self.has("t-caps") + ("prior",) * self.has("prior")
