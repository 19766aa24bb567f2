"""Frame skipping: spares the network a few frames, while a sure target's pixels merely shift."""

import numpy as np

from keepsight.boxes import Bools, Floats
from keepsight.runtime.crops import Crops
from keepsight.runtime.engine import Engine
from keepsight.tracking import motion
from keepsight.tracking.geometry import denormalize, join, normalize, shifted
from keepsight.tracking.targets import Numbers, Targets, Tensors

SIDE, MARGIN = 44, 6
"""Of the grey patch that is matched, and how much of each side is not the box."""
MOST_FRAMES = 4

NUMBERS: Numbers = {"keyframe_box": np.zeros(4), "keyframe_score": 0.0, "skips_left": 0.0}
"""The network's last sure box, and what it scored."""
TENSORS: Tensors = {"keyframe_patch": (np.float32, (SIDE, SIDE))}

_SIMILAR_ABOVE = 0.82
_LONGEST_GAP = 1.5
_REACH = 0.5 + MARGIN / (SIDE - 2 * MARGIN)
"""Of the patch from the box's middle, in the box's sizes."""
_SHIFTS = 2 * MARGIN + 1
_PEAK_AND_NEIGHBOURS = np.array([0, -1, -_SHIFTS, 1, _SHIFTS])
_SHIFT_AT = np.indices((_SHIFTS, _SHIFTS))[::-1].reshape(2, -1).T - MARGIN
_IS_INSIDE = np.abs(_SHIFT_AT).max(1) < MARGIN
"""A best match on the rim may be the slope of a better one beyond it."""


def skip(engine: Engine, targets: Targets) -> Bools:
    """Move the targets whose keyframe's patch looks the same close by, and say which they are."""
    skipped = (targets["skips_left"] >= 1) & (targets["gap"] <= _LONGEST_GAP)
    skipped &= targets["crowding"] < 1  # Its patch may be following whoever is in front.
    if not skipped.any():
        return skipped
    crops, in_frame = _surroundings(targets, targets["keyframe_box"])
    skipped &= in_frame
    if not len(rows := skipped.nonzero()[0]):
        return skipped
    crops = crops[rows]
    inputs = {**_patches(engine, crops), "earlier": targets["keyframe_patch"][rows]}
    similarity = engine.run("glimpse_compare", inputs, ("likeness",))["likeness"]
    similarity = similarity.reshape(len(rows), -1)
    peak = similarity.argmax(1)
    nearby = (peak[:, None] + _PEAK_AND_NEIGHBOURS) % _SHIFTS**2
    values = similarity[np.arange(len(rows))[:, None], nearby]
    best, before, after = values[:, :1], values[:, 1:3], values[:, 3:]
    skipped[rows] = (best[:, 0] >= _SIMILAR_ABOVE) & _IS_INSIDE[peak]
    # Where the parabola through three neighbours peaks.
    summit = (after - before) / (2 * (2 * best - before - after) + 1e-6)
    shift = np.zeros((len(targets), 2))
    shift[rows] = (_SHIFT_AT[peak] + summit) * crops.scale
    moved = shifted(denormalize(targets["keyframe_box"], targets["limit"]), shift)
    np.copyto(targets["corners"], moved, where=skipped[:, None])
    motion.observe(targets, skipped)
    motion.move(targets, skipped)
    targets["score"] = targets["keyframe_score"]
    targets["skips_left"] -= skipped
    return skipped


def set_keyframes(engine: Engine, targets: Targets, sure: Bools) -> None:
    """After the network has looked: let the `sure` targets skip the next few frames."""
    if sure.any():
        boxes = normalize(targets["corners"], targets["limit"])
        crops, in_frame = _surroundings(targets, boxes)
        sure = sure & in_frame
        if len(rows := sure.nonzero()[0]):
            targets["keyframe_box"][rows] = boxes[rows]
            targets["keyframe_score"][rows] = targets["score"][rows]
            targets["keyframe_patch"][rows] = _patches(engine, crops[rows])["grey"]
    targets["skips_left"] = MOST_FRAMES * sure


def _patches(engine: Engine, crops: Crops) -> dict[str, Floats]:
    return dict(engine.run("glimpse_grey", {"image": crops}, keep=("grey",)))


def _surroundings(targets: Targets, boxes: Floats) -> tuple[Crops, Bools]:
    """Each box and a margin, stretched to a square; and whether the box is within the frame."""
    scaled = boxes * targets["limit"]
    middle, reach = scaled[:, :2], scaled[:, 2:] * _REACH
    low, high = np.rint(middle - reach), np.rint(middle + reach)
    start, end = np.maximum(low, 0), np.minimum(high, targets.size)
    zoom, length = SIDE / np.maximum(high - low, 1), end - start
    before, after = np.rint((start - low) * zoom), np.rint((high - end) * zoom)
    fits = (length > 0) & (np.maximum(before, after) <= MARGIN)
    source, target = join(start, length), join(before, SIDE - before - after)
    smooth = np.minimum(length[:, 0], length[:, 1]) > 2 * SIDE
    crops = Crops(targets.pictures, targets.frame, source, target, smooth, (SIDE, SIDE))
    return crops, fits[:, 0] & fits[:, 1]
