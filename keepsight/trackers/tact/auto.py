"""`auto` search: follow the target in a zoomed window, and search the whole frame when in doubt."""

import numpy as np

from keepsight.boxes import Box, Floats
from keepsight.models.common.weights import Calibration
from keepsight.runtime.engine import Row
from keepsight.trackers.routines import Frame, Routine
from keepsight.trackers.tact import appearance, coasting, full
from keepsight.trackers.tact.candidates import Candidate, examine, sigmoid
from keepsight.trackers.tact.coasting import Anchor
from keepsight.trackers.tact.look_alike import LookAlike
from keepsight.trackers.tact.track import Track
from keepsight.tracking.base import TargetResult
from keepsight.tracking.geometry import centre, side

_DOUBT_DISCOUNT = 5.5
_COAST_ABOVE = 0.3


class AutoSearch:
    """A target's state is its appearance, its full-frame template, its track and its look-alike."""

    def __init__(self, calibration: Calibration | None, lost_below: float) -> None:
        self._calibration = calibration
        self._lost_below = lost_below

    def open(self, frame: Frame, box: Box) -> Routine[TargetResult]:
        """Start on a target."""
        track = Track.starting(frame, box)
        template = yield from full.enrol(frame, box)
        known = yield from appearance.enrol(frame, track.corners(frame))
        state = {**known, **{f"frame_{name}": value for name, value in template.items()}}
        # This frame's features are at hand, so a look-alike is cheapest to find now.
        here = yield from examine(frame, state, track.corners(frame), track.reach(1))
        twin = yield from _survey(frame, state, here, LookAlike())
        return TargetResult(_with({**state, **coasting.adrift()}, track, twin), box, 1.0)

    def follow(self, frame: Frame, state: Row, gap: float) -> Routine[TargetResult]:
        """Find it in a later frame, `gap` usual intervals after the last."""
        sighting, _ = yield from self.follow_with_evidence(frame, state, gap)
        return sighting

    def follow_with_evidence(
        self, frame: Frame, state: Row, gap: float
    ) -> Routine[tuple[TargetResult, float]]:
        """`follow`, and what the score was worked out from."""
        last, frames = Track(*state["track"].tolist()), max(gap, 1)
        twin = LookAlike(*state["look_alike"].tolist()).faded()
        held = Anchor(*state["anchor"].tolist())
        moved = yield from coasting.coast(frame, held, state["glimpse"], gap)
        if moved is not None:
            state = {**state, "anchor": np.array(held._replace(frames_left=held.frames_left - 1))}
            state = _with(state, last.coasted(frame, moved), twin)
            return self._report(frame, state, moved, held.evidence, held.target_log_odds)

        found = yield from examine(
            frame,
            state,
            last.corners(frame),
            last.reach(frames),
            anchored=last.until_lesson <= 1,
            avoid=twin.place(frame),
        )
        corners, unit = last.smoothed(frame, found), found.view.unit
        track = last.after(frame, found, corners, frames)
        twin = twin.noting(frame, found.rival_place, found.rival_confidence, unit, found.confidence)

        if not (track.until_search or track.doubted):
            track, twin = track.searched(), (yield from _survey(frame, state, found, twin))
        elif not track.until_search:
            track, other = (
                track.searched(),
                (yield from _search_elsewhere(frame, state, found, twin)),
            )
            if other and other.confidence > max(twin.bar, track.jump_above):
                found, corners, track = other, other.corners, track.jumped(frame, other.corners)

        box = Box.from_corners(*corners).clipped(frame.width, frame.height)
        if track.may_learn(found) and box and box.w * box.h > 0.75 * side(corners) ** 2:
            state = yield from appearance.learn(state, found.view, corners, int(track.lessons))
            track = track.taught()

        # Confidence that comes after a spell of doubt counts for less.
        evidence = found.confidence - _DOUBT_DISCOUNT * (1 - last.belief)
        anchored: Row = {"anchor": np.array(Anchor())}
        if evidence > _COAST_ABOVE:
            anchored = yield from coasting.anchor(frame, corners, evidence, found.target_log_odds)
        state = _with({**state, **anchored}, track, twin)
        return self._report(frame, state, corners, evidence, found.target_log_odds)

    def _report(
        self, frame: Frame, state: Row, corners: Floats, evidence: float, log_odds: float
    ) -> tuple[TargetResult, float]:
        if self._calibration:
            log_odds = self._calibration.slope * evidence + self._calibration.bias
        score = float(sigmoid(log_odds))
        box = Box.from_corners(*corners).clipped(frame.width, frame.height)
        return TargetResult(state, box if score >= self._lost_below else None, score), evidence


def _with(state: Row, track: Track, twin: LookAlike) -> Row:
    return {**state, "track": np.array(track, float), "look_alike": np.array(twin, float)}


def _survey(frame: Frame, state: Row, found: Candidate, twin: LookAlike) -> Routine[LookAlike]:
    """Note the best match elsewhere in the frame, while the target is surely `found`."""
    if other := (yield from _search_elsewhere(frame, state, found, None)):
        place = centre(other.corners)
        return twin.noting(frame, place, other.confidence, found.view.unit, found.confidence)
    return twin


def _search_elsewhere(
    frame: Frame, state: Row, nearby: Candidate, twin: LookAlike | None
) -> Routine[Candidate | None]:
    """Search the whole frame, and take a close look at its best match that is not a known one."""
    template = {name: state[f"frame_{name}"] for name in ("pyramid", "target")}
    avoid = twin.place(frame) if twin else None
    known = np.array([centre(nearby.corners), *([] if avoid is None else [avoid])])
    for _, box in (yield from full.search(frame, template, count=32)):
        corners = np.array(box.corners)
        if np.linalg.norm(known - centre(corners), axis=1).min() > nearby.view.unit:
            found = yield from examine(frame, state, corners, 0.5, avoid=known[-1])
            apart = np.linalg.norm(known - centre(found.corners), axis=1).min()
            return found if apart > 0.7 * nearby.view.unit else None
    return None
