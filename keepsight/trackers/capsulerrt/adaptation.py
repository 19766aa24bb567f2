"""How CapsuleRRT learns a target: from its first frame, and then from areas that it has kept."""

import numpy as np

from keepsight.boxes import Floats
from keepsight.models.capsulerrt.architecture import (
    AREA,
    CELLS,
    FILTER_CHANNELS,
    FILTER_SAMPLES,
    FILTER_TAPS,
    VIEWS,
)
from keepsight.runtime.engine import Crop, Row
from keepsight.trackers.routines import Call, Look, Routine
from keepsight.tracking.memory import Memory

_FIRST, _RECENT = 1 + len(VIEWS), 9
_MEMORY = Memory(_FIRST, _RECENT, older=FILTER_SAMPLES - _FIRST - _RECENT, older_every=4)
_ROUNDS = 2


def look(crop: Crop) -> Routine[Row]:
    """A search area's features, and its frame for T-Caps."""
    return (yield Look("extract", crop, ("features", "frame")))


def enrol(crop: Crop, box: Floats, memory: tuple[str, ...]) -> Routine[Row]:
    """A target's filter, patch and capsule `memory`, from its first area, where it is at `box`."""
    seen = yield from look(crop)
    known: Row = {
        "kernel": np.zeros((FILTER_TAPS, FILTER_CHANNELS), np.float32),
        "samples": np.zeros((FILTER_SAMPLES, FILTER_CHANNELS, CELLS, CELLS), np.uint8),
        "boxes": np.zeros((FILTER_SAMPLES, 4), np.float32),
    }
    known = yield from _keep(known, seen, box, 0)
    views = yield Look("augment", crop, tuple(f"view{number}" for number in range(len(VIEWS))))
    middle = np.divide(AREA[::-1], 2)
    for number, linear in enumerate(VIEWS):
        its = yield Call("extract", {"image": views[f"view{number}"]}, keep=("features",))
        moved = (box.reshape(2, 2) - middle) @ np.transpose(linear) + middle
        known = yield from _keep(known, its, moved.ravel(), 1 + number)
    known = yield from update(known)
    inputs = {"features": seen["features"], "box": box}
    inputs |= dict([("frame", seen["frame"]), ("kernel", known["kernel"])][: len(memory)])
    first = yield Call("enrol", inputs, keep=("patch", *memory))
    return {**known, **first, "first_patch": first["patch"]}


def remember(known: Row, seen: Row, box: Floats, count: int) -> Routine[Row]:
    """Keep an area for the next update. `count` have been kept before it."""
    return (yield from _keep(known, seen, box, _MEMORY.slot(count)))


def update(known: Row) -> Routine[Row]:
    """Refit the target's filter to all that it has kept."""
    weights = _MEMORY.weights(known["boxes"])
    for _ in range(_ROUNDS):
        inputs = {name: known[name] for name in ("kernel", "samples", "boxes")}
        inputs["weights"] = weights
        fitted = yield Call("adapt", inputs, keep=("next_kernel",))
        known = {**known, "kernel": fitted["next_kernel"]}
    return known


def _keep(known: Row, seen: Row, box: Floats, slot: int) -> Routine[Row]:
    boxes = known["boxes"].copy()
    boxes[slot] = box
    marked = np.eye(FILTER_SAMPLES, dtype=np.float32)[slot]
    inputs = {"features": seen["features"], "samples": known["samples"], "slot": marked}
    kept = yield Call("remember", inputs, keep=("next_samples",))
    return {**known, "samples": kept["next_samples"], "boxes": boxes}
