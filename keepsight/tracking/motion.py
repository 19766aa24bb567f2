"""Where a target should be, and how fast its box may change."""

import numpy as np

from keepsight.boxes import Bools, Floats
from keepsight.tracking.geometry import area, centre, clamp, denormalize, extent, join, normalize
from keepsight.tracking.targets import Numbers, Targets

_AT_REST: Numbers = {
    "velocity": np.zeros(2),  # Normalized, in one usual interval.
    "jitter": 0.1,  # The mean square of the prediction's error, in target sizes.
    "observed": 0.0,  # How many frames the velocity rests on.
}
NUMBERS: Numbers = {
    "box": np.zeros(4),
    "first_aspect": 1.0,  # The first box's width over its height.
    "doubted": 0.0,  # Frames in a row.
    **_AT_REST,
}

_VELOCITY_RATE, _JITTER_RATE = 0.25, 0.1
_CROWDED_RATE = 0.3
"""What is left of those where a target overlaps another, whose motion may pass for its own."""
_UNSEEN_DECAY = 0.9
_LONGEST_GAP = 10
"""Usual intervals, past which a velocity says nothing more."""
_EITHER_WAY = np.array([0.5, -0.5])


def start(targets: Targets) -> None:
    """Begin at the boxes that were given. Less than a pixel counts as one."""
    low, size = targets["corners"][:, :2], np.maximum(extent(targets["corners"]), 1)
    targets["corners"] = join(low, low + size)
    targets["box"] = normalize(targets["corners"], targets["limit"])
    targets["first_aspect"] = size[:, 0] / size[:, 1]


def predict(targets: Targets) -> None:
    """Expect each target where its velocity leads, but no further out of the frame."""
    middle, size = targets["box"][:, :2], targets["box"][:, 2:]
    ahead = middle + targets["velocity"] * np.minimum(targets["gap"], _LONGEST_GAP)[:, None]
    ahead = clamp(ahead, np.minimum(middle, 0), np.maximum(middle, 1))
    targets["corners"] = targets["expected"] = denormalize(join(ahead, size), targets["limit"])


def reach(targets: Targets) -> Floats:
    """How far each may have moved, against one usual interval of a target that is not in doubt."""
    return np.asarray(np.sqrt(np.maximum(targets["gap"], 1) + targets["doubted"] / 5))


def observe(targets: Targets, weight: Floats | Bools) -> None:
    """Learn from how far `corners` are from `expected`, where they are believed by `weight`."""
    weight = weight * (1 - (1 - _CROWDED_RATE) * targets["crowding"])
    error = (
        centre(targets["corners"] - targets["expected"]) / np.maximum(targets["gap"], 1)[:, None]
    )
    targets["observed"] = np.minimum(targets["observed"] + weight, 100)
    rate = weight * np.maximum(_VELOCITY_RATE, 1 / (targets["observed"] + 1))
    targets["velocity"] += rate[:, None] * error / targets.size
    squared = np.minimum((error[:, 0] ** 2 + error[:, 1] ** 2) / area(targets["expected"]), 1)
    targets["jitter"] += weight * _JITTER_RATE * (squared - targets["jitter"])


def slow(targets: Targets, where: Bools) -> None:
    """Trust the velocity less, of targets that were not seen."""
    targets["velocity"][where] *= _UNSEEN_DECAY


def stop(targets: Targets, where: Bools) -> None:
    """Forget the motion of targets that turned up somewhere else."""
    for name, value in _AT_REST.items():
        targets[name][where] = value


def move(targets: Targets, where: Bools | None = None) -> None:
    """Take this frame's corners as the last box."""
    boxes = normalize(targets["corners"], targets["limit"])
    np.copyto(targets["box"], boxes, where=True if where is None else where[:, None])


def resized(targets: Targets, old: Floats, new: Floats, rate: Floats, pull: float) -> Floats:
    """Sizes [N, 2] moved by `rate` [N] of the way to `new`, and by `pull` to their first shape.

    A box that has taken in a neighbour is as stable as the right one, unless something pulls.
    """
    size = old * (new / old) ** rate[:, None]
    squeezed = targets["first_aspect"] * size[:, 1] / size[:, 0]
    return np.asarray(size * squeezed[:, None] ** (pull * _EITHER_WAY))
