"""The clip that is timed: a photograph under a circling camera, at any size. Needs no PyAV."""

import math
from functools import cache
from typing import NamedTuple, cast

import cv2
import numpy as np

from keepsight import sample
from keepsight.boxes import Box, Pixels

SIZES = {
    "tiny": (32, 32),
    "480p": (854, 480),
    "720p": (1280, 720),
    "1080p": (1920, 1080),
    "4K": (3840, 2160),
}

_FRAMES = 8
_SWAY = 0.01
# An enlarged photograph is smoother than a camera's frame, and would decode too quickly.
_GRAIN = 8


class Clip(NamedTuple):
    """JPEG frames that loop without a jump, and targets on the first."""

    jpegs: tuple[bytes, ...]
    boxes: tuple[Box, ...]


def clip(size: str, targets: int = 1) -> Clip:
    """The clip at one of `SIZES`."""
    width, height = SIZES[size]
    places = [(0.45 - 0.1 * (index % 4), 0.5 - 0.3 * (index // 4 % 2)) for index in range(targets)]
    boxes = tuple(Box(x * width, y * height, 0.2 * width, 0.3 * height) for x, y in places)
    return Clip(_jpegs(width, height), boxes)


def decode(image: bytes) -> Pixels:
    """A picture's pixels, as research code gets them: from OpenCV, with no checks."""
    return cast(Pixels, cv2.imdecode(np.frombuffer(image, np.uint8), cv2.IMREAD_COLOR_RGB))


@cache
def _jpegs(width: int, height: int) -> tuple[bytes, ...]:
    sway = math.ceil(_SWAY * height)
    photograph = sample.photograph("coffee", (width + 2 * sway, height + 2 * sway))
    scene = cv2.cvtColor(photograph, cv2.COLOR_RGB2BGR)
    scene = cv2.add(scene, np.random.default_rng(0).integers(0, _GRAIN, scene.shape, np.uint8))
    jpegs = []
    for angle in np.linspace(0, 2 * math.pi, _FRAMES, endpoint=False):
        x, y = (round(sway * (1 + wave(angle))) for wave in (math.cos, math.sin))
        view = scene[y : y + height, x : x + width]
        jpegs.append(cv2.imencode(".jpg", view, [cv2.IMWRITE_JPEG_QUALITY, 90])[1].tobytes())
    return tuple(jpegs)
