"""CapsuleRRT behind the `Tracker` protocol."""

import numpy as np

from keepsight.errors import InvalidInputError
from keepsight.models.capsulerrt.architecture import (
    CELLS,
    CLIP,
    FILTER_CHANNELS,
    FILTER_SAMPLES,
    FILTER_TAPS,
    ROUTED_TYPES,
    WIDTH,
    Architecture,
)
from keepsight.models.common.sizes import PATCH
from keepsight.models.common.weights import Manifest
from keepsight.runtime.engine import Engine
from keepsight.trackers.capsulerrt.follower import Follower, Track
from keepsight.trackers.on_engine import EngineTracker
from keepsight.trackers.states import Arrays, Layout
from keepsight.tracking.base import ModelInfo
from keepsight.tracking.geometry import is_possible


class CapsuleTracker(EngineTracker):
    """It has no full-frame search: its network sees one area, at the target's own scale."""

    on_host = ("track", "boxes")

    def __init__(
        self,
        architecture: Architecture,
        manifest: Manifest,
        engine: Engine,
        info: ModelInfo,
        lost_below: float | None,
    ) -> None:
        below = manifest.lost_below if lost_below is None else lost_below
        follower = Follower(architecture, below)
        super().__init__(engine, info, {"auto": follower}, [layout(architecture)])

    def _check(self, arrays: Arrays) -> None:
        track = Track(*arrays["track"].tolist())
        has_sample = arrays["boxes"][0].any()
        if not (is_possible(track[:4]) and min(track[4:]) >= 0 < track.first_aspect and has_sample):
            raise InvalidInputError("the target state holds an impossible position")


def layout(architecture: Architecture) -> Layout:
    """The arrays in a target's state. Stored states depend on these: see `states.FORMAT`."""
    memory: Layout = {
        "clip": (np.uint8, CLIP),
        "prior": (np.float32, (sum(ROUTED_TYPES), 4 * architecture.pose_rows)),
    }
    return {
        **{name: memory[name] for name in architecture.memory},
        **dict.fromkeys(("patch", "first_patch"), (np.float32, (WIDTH, PATCH, PATCH))),
        "kernel": (np.float32, (FILTER_TAPS, FILTER_CHANNELS)),
        "samples": (np.uint8, (FILTER_SAMPLES, FILTER_CHANNELS, CELLS, CELLS)),
        "boxes": (np.float32, (FILTER_SAMPLES, 4)),
        "track": (np.float64, (len(Track._fields),)),
    }
