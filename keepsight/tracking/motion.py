"""Where a target should be, and how fast its box may change."""

import numpy as np

from keepsight.boxes import Bools, Floats
from keepsight.tracking.geometry import denormalize, extent, join, normalize
from keepsight.tracking.targets import Numbers, Targets

NUMBERS: Numbers = {"box": np.zeros(4), "first_aspect": 1.0, "doubted": 0.0}
"""The last box, the first one's width over its height, and the frames in a row spent in doubt."""

_EITHER_WAY = np.array([0.5, -0.5])


def start(targets: Targets) -> None:
    """Begin at the boxes that were given. Less than a pixel counts as one."""
    low, size = targets["corners"][:, :2], np.maximum(extent(targets["corners"]), 1)
    targets["corners"] = join(low, low + size)
    targets["box"] = normalize(targets["corners"], targets["limit"])
    targets["first_aspect"] = size[:, 0] / size[:, 1]


def predict(targets: Targets) -> None:
    """Expect each target where it last was."""
    targets["corners"] = denormalize(targets["box"], targets["limit"])


def reach(targets: Targets) -> Floats:
    """How far each may have moved, against one usual interval of a target that is not in doubt."""
    return np.asarray(np.sqrt(np.maximum(targets["gap"], 1) + targets["doubted"] / 5))


def move(targets: Targets, where: Bools) -> None:
    """Take this frame's corners as the last box."""
    boxes = normalize(targets["corners"], targets["limit"])
    np.copyto(targets["box"], boxes, where=where[:, None])


def resized(targets: Targets, old: Floats, new: Floats, rate: Floats, pull: float) -> Floats:
    """Sizes [N, 2] moved by `rate` [N] of the way to `new`, and by `pull` to their first shape.

    A box that has taken in a neighbour is as stable as the right one, unless something pulls.
    """
    size = old * (new / old) ** rate[:, None]
    squeezed = targets["first_aspect"] * size[:, 1] / size[:, 0]
    return np.asarray(size * squeezed[:, None] ** (pull * _EITHER_WAY))
