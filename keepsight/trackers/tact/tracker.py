"""TACT's two search modes behind the `Tracker` protocol."""

from keepsight.errors import InvalidInputError
from keepsight.models.common.weights import Manifest
from keepsight.models.tact.architecture import Architecture
from keepsight.results import Search
from keepsight.runtime.engine import Engine
from keepsight.trackers.on_engine import EngineTracker, Method
from keepsight.trackers.states import Arrays
from keepsight.trackers.tact.auto import AutoSearch
from keepsight.trackers.tact.coasting import MOST_FRAMES, Anchor, adrift
from keepsight.trackers.tact.full import FullSearch
from keepsight.trackers.tact.layouts import layouts
from keepsight.trackers.tact.track import Track
from keepsight.tracking.base import ModelInfo
from keepsight.tracking.geometry import is_possible


class TactTracker(EngineTracker):
    """Searches in `auto` or in `full`."""

    on_host = ("track", "look_alike", "anchor", "boxes")

    def __init__(
        self,
        architecture: Architecture,
        manifest: Manifest,
        engine: Engine,
        info: ModelInfo,
        lost_below: float | None,
    ) -> None:
        full_below, auto_below = (
            own.lost_below if lost_below is None else lost_below
            for own in (manifest, manifest.calibration or manifest)
        )
        searches: dict[Search, Method] = {
            "auto": AutoSearch(manifest.calibration, auto_below),
            "full": FullSearch(full_below),
        }
        super().__init__(engine, info, searches, layouts(architecture))

    def _from_format_1(self, arrays: Arrays) -> Arrays:
        return {**arrays, **adrift()} if "track" in arrays else arrays

    def _check(self, arrays: Arrays) -> None:
        if "track" in arrays:
            Track(*arrays["track"].tolist()).check()
            held = Anchor(*arrays["anchor"].tolist())
            if held.frames_left > MOST_FRAMES or (held.frames_left and not is_possible(held[:4])):
                raise InvalidInputError("the target state holds an impossible position")
