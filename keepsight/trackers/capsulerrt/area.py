"""Which part of a frame CapsuleRRT looks at."""

import math

import numpy as np

from keepsight.boxes import Floats
from keepsight.models.capsulerrt.architecture import AREA, TARGET_SIDE
from keepsight.runtime.engine import Crop
from keepsight.tracking.geometry import centre, viewed_size, window

_ZOOMS_PER_OCTAVE = 4
_STEP = 16
"""Pixels of the search area: one cell of conv5."""
_NEAREST_AREAS = 12


def search_area(width: int, height: int, corners: Floats) -> Crop:
    """The area round a box.

    It moves and zooms in steps, so that it mostly holds still and T-Caps sees the target move.
    """
    octaves = math.log2(TARGET_SIDE / viewed_size(corners))
    zoom = 2 ** (round(octaves * _ZOOMS_PER_OCTAVE) / _ZOOMS_PER_OCTAVE)
    middle = np.round(centre(corners) * zoom / _STEP) * _STEP / zoom
    return window(width, height, middle, zoom, AREA)


def swept(width: int, height: int, corners: Floats, count: int) -> Floats:
    """The box moved to the middle of another part of the frame: the nearer, the lower `count`."""
    rooms = search_area(width, height, corners).source[2:]
    # Neighbours overlap, so that a target on the seam is whole in one of them. The outermost aim a
    # step past the edge, which `search_area` might otherwise round away from.
    apart, inset = 1 - TARGET_SIDE / AREA[0], 0.5 - _STEP / AREA[0]
    across, down = (
        np.linspace(inset * room, limit - inset * room, 1 + math.ceil((limit / room - 1) / apart))
        for limit, room in zip((width, height), rooms, strict=True)
    )
    shifts = np.stack(np.meshgrid(across, down), -1).reshape(-1, 2) - centre(corners)
    # A target that has been gone for long is still likeliest to come back near where it went.
    lap, place = divmod(count, _NEAREST_AREAS)
    rank = place + (lap // 2 * _NEAREST_AREAS if lap % 2 else 0)
    order = np.argsort(np.square(shifts).sum(1), kind="stable")
    return np.asarray(corners + np.tile(shifts[order[rank % len(order)]], 2))
