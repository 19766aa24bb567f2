"""CapsuleRRT from frame to frame (section 3.6): the response's peak is the target's position."""

from typing import NamedTuple

import numpy as np

from keepsight.boxes import Floats
from keepsight.models.capsulerrt import adaptation
from keepsight.models.capsulerrt.architecture import Architecture
from keepsight.models.capsulerrt.area import search_areas, tile
from keepsight.runtime.crops import Crops
from keepsight.runtime.engine import Engine, Handles
from keepsight.tracking import motion
from keepsight.tracking.geometry import around, centre, clamp, extent, join, shifted, viewed_size
from keepsight.tracking.memory import WRAP
from keepsight.tracking.method import Arrays, WindowMethod
from keepsight.tracking.targets import Layout, Targets

_REFIT_EVERY, _KEEP_EVERY = 20, 3
_REDETECT_AFTER = 2
"""Doubtful frames in a row, after which each also looks at one other part of the frame."""
_RESIZE_RATE, _SHAPE_PULL, _FITTED_WEIGHT = 0.4, 0.05, 0.7


class Peaks(NamedTuple):
    """The best place in each search area."""

    corners: Floats
    """The last box, moved there."""
    height: Floats
    crops: Crops
    features: Handles
    clip: Handles
    """T-Caps' buffer, with this area in it."""


class CapsuleSearch(WindowMethod[Peaks]):
    """Its methods are documented in `tracking.method`."""

    def __init__(self, engine: Engine, architecture: Architecture, lost_below: float) -> None:
        numbers = {**motion.NUMBERS, **adaptation.MEMORY.numbers, "frames": 0.0}
        super().__init__(engine, Layout(numbers, adaptation.tensors(architecture)), lost_below)
        self._above = architecture.thresholds

    def initialize(self, targets: Targets) -> None:
        crops = search_areas(targets.pictures, targets.frame, targets.size, targets["corners"])
        self.clear(targets, "kernel", "samples")
        adaptation.initialize(self.engine, targets, crops)

    def propose(self, targets: Targets) -> Peaks:
        return self._search(targets, targets["corners"], self._above.reach * motion.reach(targets))

    def judge(self, targets: Targets, found: Peaks) -> None:
        targets["doubted"] = (targets["doubted"] + 1) * (found.height < self._above.stay)
        targets["frames"] = (targets["frames"] + 1) % WRAP
        targets["velocity"] = 0  # It measures none, so one that came with a state must not last.

    def redetect(self, targets: Targets, found: Peaks) -> None:
        if not len(rows := (targets["doubted"] > _REDETECT_AFTER).nonzero()[0]):
            return
        due = targets.take(rows)
        middle, counts = centre(due["corners"]), due["doubted"].astype(int) - _REDETECT_AFTER - 1
        tiles = np.array([*map(tile, due.size, found.crops.source[rows, 2:], middle, counts)])
        other = self._search(due, shifted(due["corners"], tiles - middle), np.inf)
        jumps = (other.height > self._above.jump).nonzero()[0]
        for own, its in zip(found, other, strict=True):
            own[rows[jumps]] = its[jumps]  # type: ignore[index]
        targets["doubted"][rows[jumps]] = 0
        targets["doubted"] %= WRAP

    def update(self, targets: Targets, found: Peaks) -> None:
        targets["corners"], targets["clip"] = found.corners, found.clip
        targets["score"] = clamp(found.height, 0, 1)
        if len(rows := (found.height > self._above.move).nonzero()[0]):
            moved = targets.take(rows)
            self._measure(moved, found.height[rows], found.crops[rows], found.features[rows])
            targets.put(rows, moved)
        if len(rows := (targets["frames"] % _REFIT_EVERY == 0).nonzero()[0]):
            adaptation.refit(self.engine, due := targets.take(rows))
            targets.put(rows, due)

    def upgrade(self, arrays: Arrays) -> Arrays:
        # The ablation's rows left out the tensors that they do not read.
        shapes = {name: self.layout.tensors[name] for name in ("clip", "prior")}
        old = {
            **{name: np.zeros(shape, dtype) for name, (dtype, shape) in shapes.items()},
            **arrays,
        }
        track, boxes = old.pop("track"), old.pop("boxes").ravel().astype(float)
        counts = zip(("first_aspect", "frames", "doubted", "updates"), track[4:], strict=True)
        return {**old, "box": track[:4], **dict(counts), "sample_boxes": boxes}

    def _search(self, targets: Targets, expected: Floats, reach: Floats | float) -> Peaks:
        """Look round the boxes `expected`, favouring places within `reach` of their sizes."""
        engine = self.engine
        crops = search_areas(targets.pictures, targets.frame, targets.size, expected)
        seen = engine.run("extract", {"image": crops}, keep=("features", "frame"))
        inputs = {**seen, **targets.inputs("kernel", "clip", "prior")}
        located = engine.run("locate", inputs, keep=("response", "next_clip"))
        box, drawn = crops.to_canvas(expected), crops.target
        inputs = {
            "response": located["response"],
            "drawn": join(drawn[:, :2], drawn[:, :2] + drawn[:, 2:]),
            "expected": centre(box),
            "focus": 1 / (reach * viewed_size(box))[:, None],
        }
        peak = engine.run("peak", inputs, ("middle", "height"))
        corners = shifted(expected, crops.to_frame(peak["middle"]) - centre(expected))
        height = peak["height"][:, 0].astype(float)
        return Peaks(corners, height, crops, seen["features"], located["next_clip"])

    def _measure(self, targets: Targets, height: Floats, crops: Crops, features: Handles) -> None:
        """Move the boxes' sizes towards the aligner's, and keep some of the areas."""
        corners, limit = targets["corners"], targets.size
        inputs = {**targets.inputs("first_patch", "patch"), "features": features}
        inputs["box"] = crops.to_canvas(corners)
        measured = self.engine.run("measure", inputs, ("fitted",), ("next_patch",))
        fitted = crops.to_frame(measured["fitted"])
        rate = _RESIZE_RATE * np.minimum(height / self._above.sure, 1)
        old, new = extent(corners), np.maximum(extent(fitted), 1)
        size = motion.resized(targets, old, new, rate, _SHAPE_PULL)
        least = np.minimum(limit.min(1, keepdims=True), 2)
        targets["corners"] = corners = around(centre(corners), clamp(size, least, limit))
        motion.move(targets)
        is_kept = (height > self._above.keep) & (targets["frames"] % _KEEP_EVERY == 0)
        if len(rows := is_kept.nonzero()[0]):
            labels = crops.to_canvas(corners + _FITTED_WEIGHT * (fitted - corners))
            kept = targets.take(rows)
            kept["patch"] = measured["next_patch"][rows]
            adaptation.remember(self.engine, kept, features[rows], labels[rows])
            targets.put(rows, kept)
