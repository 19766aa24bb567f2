"""Full-frame search, as in the paper: each frame on its own, and the highest score wins."""

import numpy as np

from keepsight.boxes import Box
from keepsight.models.tact.architecture import CANVAS
from keepsight.runtime.engine import Row
from keepsight.trackers.routines import Call, Frame, Look, Routine
from keepsight.tracking.base import TargetResult
from keepsight.tracking.geometry import to_canvas, to_frame, whole_frame

_BOTH_MAPS = ("query", "search")


def enrol(frame: Frame, box: Box) -> Routine[Row]:
    """A target's template: its pyramid and its context target."""
    crop = whole_frame(frame.width, frame.height, CANVAS)
    maps = yield Look("frame_features", crop, _BOTH_MAPS)
    corners = to_canvas(np.array(box.corners), crop).astype(np.float32)
    return (yield Call("frame_enrol", {**maps, "box": corners}, keep=("pyramid", "target")))


def search(frame: Frame, template: Row, count: int) -> Routine[list[tuple[float, Box]]]:
    """The best few candidates, clipped to the frame, with their scores."""
    crop = whole_frame(frame.width, frame.height, CANVAS)
    enrolled = frame.seen.get(Look("frame_features", crop, _BOTH_MAPS))
    maps = enrolled or (yield Look("frame_features", crop, ("search",)))
    found = yield Call(
        "frame_match", {"search": maps["search"], **template}, read=("scores", "boxes")
    )
    corners = to_frame(found["boxes"], crop).clip(0, (frame.width, frame.height) * 2)
    # A candidate on the canvas's black padding is no answer.
    scores = np.where((corners[:, 2:] > corners[:, :2]).all(1), found["scores"], -1)
    best = np.argsort(-scores, kind="stable")[:count]
    return [(float(scores[i]), Box.from_corners(*corners[i])) for i in best if scores[i] >= 0]


class FullSearch:
    """A target's state is its template, and never changes."""

    def __init__(self, lost_below: float) -> None:
        self._lost_below = lost_below

    def open(self, frame: Frame, box: Box) -> Routine[TargetResult]:
        """Start on a target."""
        return TargetResult((yield from enrol(frame, box)), box, 1.0)

    def follow(self, frame: Frame, state: Row, gap: float) -> Routine[TargetResult]:
        """Find it in a later frame."""
        found = yield from search(frame, state, count=1)
        score, box = found[0] if found else (0.0, Box.from_corners(0, 0, frame.width, frame.height))
        return TargetResult(state, box if score >= self._lost_below else None, score)
