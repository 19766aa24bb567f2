"""The arrays in a TACT target's state. Stored states depend on these: see `states.FORMAT`."""

import numpy as np

from keepsight.models.common.sizes import PATCH
from keepsight.models.tact.architecture import (
    FILTER_CHANNELS,
    FILTER_SAMPLES,
    FILTER_TAPS,
    GLIMPSE,
    POOLED,
    PYRAMID,
    Architecture,
)
from keepsight.trackers.states import Layout
from keepsight.trackers.tact.appearance import CELLS
from keepsight.trackers.tact.coasting import Anchor
from keepsight.trackers.tact.look_alike import LookAlike
from keepsight.trackers.tact.track import Track


def layouts(architecture: Architecture) -> list[Layout]:
    """The state of `full` search, and that of `auto` search."""
    width = architecture.width
    pyramid = np.float32, (width, sum(side * side for side in PYRAMID))
    target = np.float32, (width, POOLED, POOLED)
    patch = np.float32, (width, PATCH, PATCH)
    auto: Layout = {
        **dict.fromkeys(("pyramid", "first_pyramid", "frame_pyramid"), pyramid),
        **dict.fromkeys(("target", "frame_target"), target),
        **dict.fromkeys(("patch", "first_patch"), patch),
        "kernel": (np.float32, (FILTER_TAPS, FILTER_CHANNELS)),
        "samples": (np.uint8, (FILTER_SAMPLES, FILTER_CHANNELS, *CELLS)),
        "boxes": (np.float32, (FILTER_SAMPLES, 4)),
        "track": (np.float64, (len(Track._fields),)),
        "glimpse": (np.float32, GLIMPSE),
        "anchor": (np.float64, (len(Anchor._fields),)),
        "look_alike": (np.float64, (len(LookAlike._fields),)),
    }
    return [{"pyramid": pyramid, "target": target}, auto]
