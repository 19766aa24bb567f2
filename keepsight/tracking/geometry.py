"""Which part of a frame a graph looks at, and boxes to and from that canvas."""

import math
from collections.abc import Sequence

import numpy as np

from keepsight.boxes import Floats
from keepsight.runtime.engine import Crop, Rectangle


def side(corners: Floats) -> float:
    """The side of a square as large as the box."""
    return float(np.sqrt((corners[2] - corners[0]) * (corners[3] - corners[1])))


def centre(corners: Floats) -> Floats:
    """The middle of boxes [..., 4]."""
    return (corners[..., :2] + corners[..., 2:]) / 2


def viewed_size(corners: Floats) -> float:
    """The size that a window is zoomed for. A very thin box must still fit with room to move."""
    return max(side(corners), (corners[2:] - corners[:2]).max() / 2.4, 4)


def to_shares(corners: Floats, width: int, height: int) -> tuple[float, float, float, float]:
    """A box's middle and size in shares of the frame, as a state holds it."""
    x0, y0, x1, y1 = (corners / ((width, height) * 2)).tolist()
    return (x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0


def from_shares(shares: Sequence[float], width: int, height: int) -> Floats:
    """The corners, in pixels, of what `to_shares` gave. They may reach past the frame's edge."""
    middle, size = np.reshape(shares, (2, 2)) * (width, height)
    return np.concatenate([middle - size / 2, middle + size / 2])


def is_possible(shares: Sequence[float]) -> bool:
    """Whether tracking can have led to this box."""
    in_frame = all(-0.5 <= share <= 1.5 for share in shares[:2])
    return in_frame and all(1e-6 <= share <= 1.001 for share in shares[2:])


def whole_frame(width: int, height: int, canvas: tuple[int, int]) -> Crop:
    """The frame as large as fits, at the canvas's top left."""
    zoom = min(canvas[0] / height, canvas[1] / width)
    target = Rectangle(0, 0, max(1, int(width * zoom)), max(1, int(height * zoom)))
    return Crop(Rectangle(0, 0, width, height), target, canvas)


def window(width: int, height: int, centre: Floats, zoom: float, canvas: tuple[int, int]) -> Crop:
    """The surroundings of `centre`, magnified by about `zoom`, moved to waste little canvas."""
    sources, targets = [], []
    for limit, middle, room in zip((width, height), centre, canvas[::-1], strict=True):
        length = max(1, min(limit, math.floor(room / zoom)))
        start = min(max(0, round(float(middle) - length / 2)), limit - length)
        drawn = max(1, min(room, round(length * zoom)))
        sources.append((start, length))
        targets.append(((room - drawn) // 2, drawn))
    source, target = (Rectangle(x, y, w, h) for (x, w), (y, h) in (sources, targets))
    return Crop(source, target, canvas, smooth=zoom < 0.4)


def to_canvas(corners: Floats, crop: Crop) -> Floats:
    """Corners [..., 4] in the frame, on the canvas."""
    return _move(corners, crop.source, crop.target)


def to_frame(corners: Floats, crop: Crop) -> Floats:
    """Corners [..., 4] on the canvas, in the frame."""
    return _move(corners, crop.target, crop.source)


def _move(corners: Floats, old: Rectangle, new: Rectangle) -> Floats:
    scale = np.array((new.w / old.w, new.h / old.h) * 2)
    return np.asarray((corners - np.array(old[:2] * 2)) * scale + new[:2] * 2)
