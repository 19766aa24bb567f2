"""Where a target is, and the rules by which `auto` search moves, learns and doubts."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from keepsight.boxes import Box, Floats
from keepsight.errors import InvalidInputError
from keepsight.trackers.routines import Frame
from keepsight.trackers.tact.candidates import Candidate, sigmoid
from keepsight.tracking.geometry import centre, from_shares, is_possible, to_shares

# Thresholds on a candidate's `confidence`, which is in log-odds.
_LEARN_ABOVE = 0.6
_DOUBT_BELOW = 0.0
_STEP_ABOVE, _STRIDE_ABOVE = -3.5, 0.0
"""What it takes to move to a candidate close by, and to one a whole target's size away."""
_JUMP_ABOVE, _EARLY_JUMP_EXTRA, _EARLY_FRAMES = 2.4, 2.2, 8
"""What it takes to move across the frame. Just after a loss, a far match is likely a look-alike."""

_FIRST_SEARCH, _SEARCH_EVERY = 2, 5
"""Doubtful frames until the whole frame is searched, and from one such search to the next."""
_SURVEY_EVERY = 100
"""Confident frames between searches of the whole frame for a look-alike."""
_LEARN_EVERY, _HURRY_BELOW = 6, 0.5
"""Frames between lessons. A weak filter response means changing looks, and triples the pace."""

_UNSTEADY_DROP, _UNSURE_DROP = 0.8, 1.3
"""A fall in the first frame's log-odds that halves the trust in a box, and one that stops lessons.

A sudden fall is the sign of an occlusion, or of a box that is taking in a neighbour.
"""
_BACK_ABOVE, _PEEKING_RATE = 0.3, 0.01
"""The belief at which a lost target counts as back, and how fast a mere part of it earns that."""
_REACH, _RESIZE_RATE, _SHAPE_PULL = 0.9, 0.5, 0.06


class Track(NamedTuple):
    """The middle and size of the last box, in shares of the frame, and how it has been going."""

    x: float
    y: float
    width: float
    height: float
    first_aspect: float
    belief: float = 1.0
    """A running mean of the confidence, as a probability."""
    doubted: float = 0.0
    """Frames in a row without a confident sighting."""
    until_search: float = _SURVEY_EVERY
    until_lesson: float = 2.0
    lessons: float = 0.0
    usual_log_odds: float = 1.0
    """A slow running mean of `Candidate.target_log_odds`."""

    @classmethod
    def starting(cls, frame: Frame, box: Box) -> "Track":
        """The track of a target that has just been boxed. Less than a pixel counts as one."""
        box = box._replace(w=max(box.w, 1), h=max(box.h, 1))
        return cls(0, 0, 0, 0, box.w / box.h)._at(frame, np.array(box.corners))

    def check(self) -> None:
        """Refuse values that tracking cannot have produced."""
        if not is_possible(self[:4]) or self.first_aspect < 1e-6 or min(self[5:10]) < 0:
            raise InvalidInputError("the target state holds an impossible position")

    def corners(self, frame: Frame) -> Floats:
        """The last box, in pixels. It may reach past the frame's edge."""
        return from_shares(self[:4], frame.width, frame.height)

    def reach(self, frames: float) -> float:
        """How far the target may have moved in `frames` usual intervals, in its own sizes."""
        return _REACH * math.sqrt(frames + self.doubted / 5)

    @property
    def jump_above(self) -> float:
        """The confidence that it takes to move across the frame."""
        return _JUMP_ABOVE + _EARLY_JUMP_EXTRA * math.exp(-self.doubted / _EARLY_FRAMES)

    def smoothed(self, frame: Frame, found: Candidate) -> Floats:
        """The candidate's box, changed from the last one only as far as the evidence is good."""
        limit = np.array((frame.width, frame.height))
        old, new = np.array(self[2:4]) * limit, found.corners[2:] - found.corners[:2]
        steady = sigmoid(3 * (found.target_log_odds - self.usual_log_odds + _UNSTEADY_DROP))
        size = old * (new / old) ** (
            _RESIZE_RATE * sigmoid(found.confidence) * (0.2 + 0.8 * steady)
        )
        # A box that has taken in a neighbour is as stable as the right one, unless something pulls.
        size *= (self.first_aspect * size[1] / size[0]) ** (_SHAPE_PULL * np.array([0.5, -0.5]))
        # A target that is leaving the frame is not shrinking.
        at_start, at_end = _at_edges(frame, found.corners, 0.06 * old)
        leaving = (at_start != at_end) & (size < old)
        size = np.where(leaving, old * (size / old) ** 0.1, size).clip(2, limit)
        # A fitted box whose size has leapt has a doubtful middle too.
        trust = 0.3 + 0.7 * steady * np.exp(-((np.log(new / old) / 0.15) ** 2))
        middle = (found.peak + trust * (centre(found.corners) - found.peak)).clip(0, limit)
        by_inner_side = np.where(at_end, found.corners[:2], found.corners[2:] - size)
        start = np.where(leaving & (new < size), by_inner_side, middle - size / 2)
        return np.concatenate([start, start + size])

    def after(self, frame: Frame, found: Candidate, corners: Floats, frames: float) -> "Track":
        """After a look near the last box, `frames` usual intervals on."""
        doubted = min(self.doubted + frames, 1e4) if found.confidence < _DOUBT_BELOW else 0
        until_search = self.until_search
        if bool(doubted) != bool(self.doubted):
            until_search = _FIRST_SEARCH if doubted else _SURVEY_EVERY
        drift = 0 if doubted else 0.04 * (found.target_log_odds - self.usual_log_odds)
        change = float(sigmoid(found.confidence)) - self.belief
        is_slow = change > 0 and self._is_peeking(frame, found)
        track = self._replace(
            belief=self.belief + change * (_PEEKING_RATE if is_slow else 0.2),
            doubted=doubted,
            until_search=max(0, until_search - frames),
            until_lesson=max(0, self.until_lesson - (3 if found.response < _HURRY_BELOW else 1)),
            usual_log_odds=self.usual_log_odds + drift,
        )
        stride = min(1, max(0, 2 * found.distance - 1))
        moves = found.confidence > _STEP_ABOVE + stride * (_STRIDE_ABOVE - _STEP_ABOVE)
        return track._at(frame, corners) if moves else track

    def coasted(self, frame: Frame, corners: Floats) -> "Track":
        """After a frame that the network was spared."""
        return self._at(frame, corners)._replace(until_search=max(0, self.until_search - 1))

    def searched(self) -> "Track":
        """After a search of the whole frame."""
        return self._replace(until_search=_SEARCH_EVERY if self.doubted else _SURVEY_EVERY)

    def jumped(self, frame: Frame, corners: Floats) -> "Track":
        """After finding the target elsewhere. It must hold for a while before the next lesson."""
        return self._at(frame, corners)._replace(doubted=0, until_lesson=_LEARN_EVERY).searched()

    def may_learn(self, found: Candidate) -> bool:
        """Whether a lesson is due, and this sighting is sure enough to be one."""
        is_usual = found.target_log_odds > self.usual_log_odds - _UNSURE_DROP
        return (
            not self.until_lesson
            and found.confidence > _LEARN_ABOVE
            and is_usual
            and self.belief > _BACK_ABOVE
        )

    def taught(self) -> "Track":
        """After a lesson."""
        return self._replace(until_lesson=_LEARN_EVERY, lessons=(self.lessons + 1) % 100_000)

    def _is_peeking(self, frame: Frame, found: Candidate) -> bool:
        """Something cut off by the frame's edge is weak proof that a lost target has come back."""
        edges = _at_edges(frame, found.corners, 0.2 * (found.corners[2:] - found.corners[:2]))
        return self.belief < _BACK_ABOVE and bool(np.any(edges))

    def _at(self, frame: Frame, corners: Floats) -> "Track":
        return Track(*to_shares(corners, frame.width, frame.height), *self[4:])


def _at_edges(frame: Frame, corners: Floats, within: Floats) -> tuple[NDArray[np.bool_], ...]:
    """Whether a box touches the frame's left and top, and its right and bottom."""
    return corners[:2] < within, corners[2:] > np.array((frame.width, frame.height)) - within
