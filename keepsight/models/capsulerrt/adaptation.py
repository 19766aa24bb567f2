"""How CapsuleRRT learns a target: from its first frame, and then from areas that it has kept."""

import numpy as np

from keepsight.boxes import Floats
from keepsight.models.capsulerrt.architecture import (
    AREA,
    CELLS,
    CLIP,
    FILTER_CHANNELS,
    FILTER_SAMPLES,
    FILTER_TAPS,
    ROUTED_TYPES,
    VIEWS,
    WIDTH,
    Architecture,
)
from keepsight.models.common.sizes import PATCH
from keepsight.runtime.crops import Crops
from keepsight.runtime.engine import Engine, Handles
from keepsight.tracking.memory import Memory
from keepsight.tracking.targets import Targets, Tensors

_FIRST, _RECENT = 1 + len(VIEWS), 9
MEMORY = Memory(
    _FIRST,
    _RECENT,
    older=FILTER_SAMPLES - _FIRST - _RECENT,
    older_every=4,
    kernel=(FILTER_TAPS, FILTER_CHANNELS),
    cells=(CELLS, CELLS),
)
_ROUNDS = 2


def tensors(architecture: Architecture) -> Tensors:
    """A target's filter, its aligner patches, T-Caps' buffer and the prior."""
    return {
        **MEMORY.tensors,
        **dict.fromkeys(("patch", "first_patch"), (np.float32, (WIDTH, PATCH, PATCH))),
        "clip": (np.uint8, CLIP),
        "prior": (np.float32, (sum(ROUTED_TYPES), 4 * architecture.pose_rows)),
    }


def initialize(engine: Engine, targets: Targets, crops: Crops) -> None:
    """Learn the targets from their first areas."""
    count, box = len(targets), crops.to_canvas(targets["corners"]).astype(np.float32)
    seen = engine.run("extract", {"image": crops}, keep=("features", "frame"))
    _keep(engine, targets, seen["features"], box, np.zeros(count))
    names = tuple(f"view{number}" for number in range(len(VIEWS)))
    views, middle = engine.run("augment", {"image": crops}, keep=names), np.divide(AREA[::-1], 2)
    for place, (name, linear) in enumerate(zip(names, VIEWS, strict=True), 1):
        its = engine.run("extract", {"image": views[name]}, keep=("features",))
        moved = (box.reshape(count, 2, 2) - middle) @ np.transpose(linear) + middle
        _keep(engine, targets, its["features"], moved, np.full(count, place))
    refit(engine, targets)
    inputs = {**seen, "box": box, "kernel": targets["kernel"]}
    for name, kept in engine.run("enrol", inputs, keep=("patch", "clip", "prior")).items():
        targets[name] = kept
    targets["first_patch"] = targets["patch"]


def remember(engine: Engine, targets: Targets, features: Handles, box: Floats) -> None:
    """Keep areas, which have the targets at `box`, for the next `refit`."""
    _keep(engine, targets, features, box, MEMORY.next_place(targets))


def refit(engine: Engine, targets: Targets) -> None:
    """Fit the targets' filters to all that they have kept."""
    labels = MEMORY.labels(targets)
    for _ in range(_ROUNDS):
        inputs = {**targets.inputs("kernel", "samples"), **labels}
        targets["kernel"] = engine.run("adapt", inputs, keep=("next_kernel",))["next_kernel"]


def _keep(engine: Engine, targets: Targets, features: Handles, box: Floats, place: Floats) -> None:
    inputs = {"features": features, "samples": targets["samples"]}
    inputs["slot"] = MEMORY.add(targets, place, box)
    targets["samples"] = engine.run("remember", inputs, keep=("next_samples",))["next_samples"]
