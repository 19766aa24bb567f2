"""Which part of a frame CapsuleRRT looks at."""

import math
from collections.abc import Sequence

import numpy as np

from keepsight.boxes import Floats, Ints
from keepsight.models.capsulerrt.architecture import AREA, TARGET_SIDE
from keepsight.runtime.crops import Crops, Picture
from keepsight.tracking.geometry import centre, viewed_size, windows

_ZOOMS_PER_OCTAVE = 4
_STEP = 16
"""Pixels of the search area: one cell of conv5."""
_NEAREST_AREAS = 12


def search_areas(pictures: Sequence[Picture], frame: Ints, size: Floats, corners: Floats) -> Crops:
    """The areas round some boxes, in frames of `size` [N, 2].

    Each moves and zooms in steps, so that it mostly holds still and T-Caps sees the target move.
    """
    octaves = np.log2(TARGET_SIDE / viewed_size(corners))
    zoom = 2 ** (np.rint(octaves * _ZOOMS_PER_OCTAVE) / _ZOOMS_PER_OCTAVE)
    middle = np.rint(centre(corners) * zoom[:, None] / _STEP) * _STEP / zoom[:, None]
    return windows(pictures, frame, size, middle, zoom, AREA)


def tile(size: Floats, room: Floats, middle: Floats, count: int) -> Floats:
    """The middle of another area of size `room` in one frame: the nearer, the lower `count`."""
    # Neighbours overlap, so that a target on the seam is whole in one of them. The outermost aim a
    # step past the edge, which `search_areas` might otherwise round away from.
    apart, inset = 1 - TARGET_SIDE / AREA[0], 0.5 - _STEP / AREA[0]
    across, down = (
        np.linspace(inset * side, limit - inset * side, 1 + math.ceil((limit / side - 1) / apart))
        for limit, side in zip(size.tolist(), room.tolist(), strict=True)
    )
    # A target that has been gone for long is still likeliest to come back near where it went.
    lap, place = divmod(count, _NEAREST_AREAS)
    rank = place + (lap // 2 * _NEAREST_AREAS if lap % 2 else 0)
    squares = np.square(down - middle[1])[:, None] + np.square(across - middle[0])
    row, column = divmod(np.argsort(squares, None, stable=True)[rank % squares.size], len(across))
    return np.array((across[column], down[row]))
