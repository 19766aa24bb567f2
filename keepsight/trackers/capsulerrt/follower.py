"""CapsuleRRT from frame to frame (section 3.6): the response's peak is the target's position."""

import math
from typing import NamedTuple

import numpy as np

from keepsight.boxes import Box, Floats
from keepsight.models.capsulerrt.architecture import Architecture
from keepsight.runtime.engine import Crop, Row
from keepsight.trackers.capsulerrt import adaptation
from keepsight.trackers.capsulerrt.area import search_area, swept
from keepsight.trackers.routines import Call, Frame, Routine
from keepsight.tracking.base import TargetResult
from keepsight.tracking.geometry import (
    centre,
    from_shares,
    to_canvas,
    to_frame,
    to_shares,
    viewed_size,
)

_UPDATE_EVERY, _KEEP_EVERY = 20, 3
_WRAP = 60_000
"""Counts start again here, because a stored state takes no very large number."""

_SWEEP_AFTER = 2
"""Doubtful frames in a row, after which each also looks at one other part of the frame."""
_RESIZE_RATE, _SHAPE_PULL, _FITTED_SHARE = 0.4, 0.05, 0.7


class Thresholds(NamedTuple):
    """How high the response must peak to move the box, to keep the area, and so on."""

    move: float
    keep: float
    stay: float
    """To look nowhere else."""
    jump: float
    """To move to another part of the frame."""
    sure: float
    """To resize the box at the full rate."""
    far: float
    """The share of its height that a peak counts for, however far it is from the last box."""
    reach: float
    """In target sizes: within this of the last box, a peak counts nearly in full."""


_FOR_DECODER = Thresholds(move=0.1, keep=0.3, stay=0.5, jump=0.6, sure=0.6, far=0.5, reach=0.55)
_FOR_FILTER = Thresholds(move=0.1, keep=0.2, stay=0.2, jump=0.35, sure=0.4, far=0.4, reach=0.9)
"""The filter alone peaks at 0.5 on its target and 0.2 on a rival; the decoder, at 0.7 and 0.45."""


class Track(NamedTuple):
    """The middle and size of the last box, in shares of the frame, and some counts."""

    x: float
    y: float
    width: float
    height: float
    first_aspect: float
    frames: float = 0.0
    doubted: float = 0.0
    """Frames in a row with a low peak."""
    kept: float = 0.0
    """Areas that have been kept for updates."""


class _Peak(NamedTuple):
    """The best place in one search area."""

    corners: Floats
    """The last box, moved there."""
    height: float
    crop: Crop
    seen: Row
    state: Row
    """The target's, with this area in T-Caps' buffer."""


class Follower:
    """A target's state is its filter, its patch, its capsules' `memory` and its track."""

    def __init__(self, architecture: Architecture, lost_below: float) -> None:
        self._memory = architecture.memory
        self._above = _FOR_DECODER if architecture.has("s-caps") else _FOR_FILTER
        self._lost_below = lost_below

    def open(self, frame: Frame, box: Box) -> Routine[TargetResult]:
        """Start on a target. Less than a pixel counts as one."""
        least = box._replace(w=max(box.w, 1), h=max(box.h, 1))
        corners = np.array(least.corners)
        crop = search_area(frame.width, frame.height, corners)
        known = yield from adaptation.enrol(crop, _on_canvas(corners, crop), self._memory)
        track = Track(*to_shares(corners, frame.width, frame.height), least.w / least.h)
        return TargetResult({**known, "track": np.array(track)}, box, 1.0)

    def follow(self, frame: Frame, state: Row, gap: float) -> Routine[TargetResult]:
        """Find it in a later frame, `gap` usual intervals after the last."""
        last, size = Track(*state["track"].tolist()), (frame.width, frame.height)
        expected, above = from_shares(last[:4], *size), self._above
        reach = above.reach * math.sqrt(max(gap, 1) + last.doubted / 5)
        found = yield from self._search(frame, state, expected, reach)
        doubted = last.doubted + 1 if found.height < above.stay else 0
        if doubted > _SWEEP_AFTER:
            elsewhere = swept(*size, expected, int(doubted) - _SWEEP_AFTER - 1)
            other = yield from self._search(frame, state, elsewhere, math.inf)
            if other.height > above.jump:
                found, doubted = other, 0

        corners, height, crop, seen, state = found
        track = last._replace(frames=(last.frames + 1) % _WRAP, doubted=doubted % _WRAP)
        if height > above.move:
            inputs = {name: state[name] for name in ("first_patch", "patch")}
            inputs |= {"features": seen["features"], "box": _on_canvas(corners, crop)}
            measured = yield Call("measure", inputs, ("fitted",), ("next_patch",))
            fitted = to_frame(measured["fitted"], crop)
            corners = _resized(corners, fitted, last.first_aspect, height / above.sure, size)
            track = Track(*to_shares(corners, *size), *track[4:])
            if height > above.keep and track.frames % _KEEP_EVERY == 0:
                label = _on_canvas(corners + _FITTED_SHARE * (fitted - corners), crop)
                state = {**state, "patch": measured["next_patch"]}
                state = yield from adaptation.remember(state, seen, label, int(track.kept))
                track = track._replace(kept=(track.kept + 1) % _WRAP)
        if track.frames % _UPDATE_EVERY == 0:
            state = yield from adaptation.update(state)
        score = min(1.0, max(0.0, height))
        box = Box.from_corners(*corners).clipped(*size) if score >= self._lost_below else None
        return TargetResult({**state, "track": np.array(track, float)}, box, score)

    def _search(self, frame: Frame, state: Row, expected: Floats, reach: float) -> Routine[_Peak]:
        """Look round the box `expected`, favouring places within `reach` of its sizes."""
        crop = search_area(frame.width, frame.height, expected)
        seen = yield from adaptation.look(crop)
        inputs = {name: state[name] for name in ("kernel", *self._memory)}
        if "clip" in inputs:
            found = yield Call("locate", {**inputs, **seen}, ("response",), ("next_clip",))
            state = {**state, "clip": found["next_clip"]}
        else:
            found = yield Call("locate", {**inputs, "features": seen["features"]}, ("response",))
        middle, height = _peak(found["response"], crop, expected, reach, self._above.far)
        return _Peak(expected + np.tile(middle - centre(expected), 2), height, crop, seen, state)


def _peak(
    response: Floats, crop: Crop, expected: Floats, reach: float, far: float
) -> tuple[Floats, float]:
    """Where in the frame the response peaks, and how high."""
    on_canvas = to_canvas(expected, crop)
    unit, response = viewed_size(on_canvas), response[crop.target.slices]
    x, y = (
        start + 0.5 + np.arange(count, dtype=np.float32)
        for start, count in zip(crop.target[:2], crop.target[2:], strict=True)
    )
    across, down = (
        np.exp(-0.5 * ((axis - middle) / (reach * unit)) ** 2, dtype=np.float32)
        for axis, middle in zip((x, y), centre(on_canvas), strict=True)
    )
    favoured = response * (far + np.outer((1 - far) * down, across))
    row, column = divmod(int(favoured.argmax()), len(x))
    rows, columns = (np.s_[max(0, at - 16) : at + 17] for at in (row, column))
    # The middle of the peak's top is steadier than its highest pixel.
    height = float(response[rows, columns].max())
    top = (response[rows, columns] - height + 0.5 * abs(height)).clip(0) + 1e-9
    middle = np.array([top.sum(0) @ x[columns], top.sum(1) @ y[rows]]) / top.sum()
    return to_frame(np.tile(middle, 2), crop)[:2], height


def _resized(
    corners: Floats, fitted: Floats, first_aspect: float, trust: float, limit: tuple[int, int]
) -> Floats:
    """The box with its size moved towards `fitted`, the further the more `trust`."""
    old, new = corners[2:] - corners[:2], (fitted[2:] - fitted[:2]).clip(1)
    size = old * (new / old) ** (_RESIZE_RATE * min(1, trust))
    size *= (first_aspect * size[1] / size[0]) ** (_SHAPE_PULL * np.array([0.5, -0.5]))
    half = size.clip(min(2, *limit), limit) / 2
    return np.concatenate([centre(corners) - half, centre(corners) + half])


def _on_canvas(corners: Floats, crop: Crop) -> Floats:
    return to_canvas(corners, crop).astype(np.float32)
