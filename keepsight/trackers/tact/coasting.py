"""Spares the network a few frames, while a sure target's pixels merely shift."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keepsight.boxes import Floats
from keepsight.models.tact.architecture import GLIMPSE, GLIMPSE_MARGIN
from keepsight.runtime.engine import Crop, Rectangle, Row, Value
from keepsight.trackers.routines import Call, Frame, Look, Routine
from keepsight.tracking.geometry import from_shares, to_shares

MOST_FRAMES = 4
_ALIKE_ABOVE = 0.82
_SHARE = GLIMPSE_MARGIN / (GLIMPSE[0] - 2 * GLIMPSE_MARGIN)
"""How far a glimpse reaches past the box, in the box's sizes."""


class Anchor(NamedTuple):
    """The network's last box, in shares of the frame, and the evidence that it had."""

    x: float = 0.0
    y: float = 0.0
    width: float = 0.0
    height: float = 0.0
    evidence: float = 0.0
    target_log_odds: float = 0.0
    frames_left: float = 0.0


def adrift() -> Row:
    """The arrays of a state whose next frame needs the network."""
    return {"anchor": np.array(Anchor()), "glimpse": np.zeros(GLIMPSE, np.float32)}


def anchor(frame: Frame, corners: Floats, evidence: float, target_log_odds: float) -> Routine[Row]:
    """The arrays of a state whose target is surely at `corners`."""
    shares = to_shares(corners, frame.width, frame.height)
    if (crop := _surroundings(frame, shares)) is None:
        return {"anchor": np.array(Anchor())}
    seen = yield Look("glimpse_grey", crop, ("grey",))
    held = np.array([*shares, evidence, target_log_odds, MOST_FRAMES])
    return {"anchor": held, "glimpse": seen["grey"]}


def coast(frame: Frame, held: Anchor, earlier: Value, gap: float) -> Routine[Floats | None]:
    """Where the anchored box has moved to, if what was in it looks the same there."""
    if held.frames_left < 1 or gap > 1.5 or (crop := _surroundings(frame, held[:4])) is None:
        return None
    seen = yield Look("glimpse_grey", crop, ("grey",))
    found = yield Call("glimpse_compare", {**seen, "earlier": earlier}, ("likeness",))
    likeness = found["likeness"]
    y, x = divmod(int(likeness.argmax()), len(likeness))
    # A best match on the rim may be the slope of a better one beyond it.
    if likeness[y, x] < _ALIKE_ABOVE or {x, y} & {0, len(likeness) - 1}:
        return None
    shift = np.array(
        [x + _summit(*likeness[y, x - 1 : x + 2]), y + _summit(*likeness[y - 1 : y + 2, x])]
    )
    shift = (shift - GLIMPSE_MARGIN) * crop.source[2:] / crop.target[2:]
    return np.asarray(from_shares(held[:4], frame.width, frame.height) + np.tile(shift, 2))


def _summit(before: float, best: float, after: float) -> float:
    """Where the parabola through three neighbours peaks."""
    return float((after - before) / (2 * (2 * best - before - after) + 1e-6))


def _surroundings(frame: Frame, shares: Sequence[float]) -> Crop | None:
    """The box and a margin, stretched to a square. `None` if the box is leaving the frame."""
    sources, targets = [], []
    for middle, size, limit in zip(
        shares[:2], shares[2:], (frame.width, frame.height), strict=True
    ):
        reach = size * limit * (0.5 + _SHARE)
        low, high = round(middle * limit - reach), round(middle * limit + reach)
        start, end, zoom = max(0, low), min(limit, high), GLIMPSE[0] / max(1, high - low)
        left, right = round((start - low) * zoom), round((high - end) * zoom)
        if end <= start or max(left, right) > GLIMPSE_MARGIN:
            return None
        sources.append((start, end - start))
        targets.append((left, GLIMPSE[0] - left - right))
    source, target = (Rectangle(x, y, w, h) for (x, w), (y, h) in (sources, targets))
    return Crop(source, target, GLIMPSE, smooth=min(source[2:]) > 2 * GLIMPSE[0])
