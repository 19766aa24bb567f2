"""The rules by which `auto` search moves, doubts and learns."""

import numpy as np

from keepsight.boxes import Bools, Floats
from keepsight.models.tact.candidates import Candidates, sigmoid
from keepsight.tracking import association, motion
from keepsight.tracking.geometry import area, centre, clamp, extent, join
from keepsight.tracking.targets import Numbers, Targets

# Thresholds on a candidate's `confidence`, which is in logits.
_UPDATE_ABOVE = 0.6
_DOUBT_BELOW = 0.0
_STEP_ABOVE, _STRIDE_ABOVE = -3.5, 0.0
"""What it takes to move to a candidate close by, and to one a whole target's size away."""
_JUMP_ABOVE, _EARLY_JUMP_EXTRA, _EARLY_FRAMES = 2.4, 2.2, 8
"""What it takes to move across the frame. Just after a loss, a far match is likely a distractor."""

_FIRST_SEARCH, _SEARCH_EVERY = 2, 5
"""Doubtful frames until the whole frame is searched, and from one such search to the next."""
_SEARCH_WHEN_SURE_EVERY = 100
"""Confident frames between searches of the whole frame for a distractor."""
UPDATE_EVERY, _HURRY_BELOW = 6, 0.5
"""Frames between updates. A weak filter response means changing looks, and triples the pace."""

_UNSTEADY_DROP, _UNSURE_DROP = 0.8, 1.3
"""A fall in the first frame's logit that halves the trust in a box, and one that stops updates.

A sudden fall is the sign of an occlusion, or of a box that is taking in a neighbour.
"""
_BACK_ABOVE, _PEEKING_RATE = 0.3, 0.01
"""The belief at which a lost target counts as back, and how fast a mere part of it earns that."""
_RESIZE_RATE, _SHAPE_PULL, _USUAL_RATE = 0.5, 0.06, 0.04

_CROWDED_TRUST = 0.1
"""What is left of the trust in a box's size, its place and its looks, where it overlaps another."""
_CROWDED_DROP, _UPDATE_CROWDED_BELOW, _CROWDED_JUMP_EXTRA = 0.5, 0.3, 3.0
_CROWDED_REACH = 0.12
"""In target sizes."""
_BEHIND_FRAMES = 8
"""How long a target that another has hidden is taken to be behind it, moving as it was."""
_HIDDEN_CONFIDENCE = _STEP_ABOVE - 0.5
_COLOUR_LOGITS, _FAIR_COLOUR = 8.0, 0.85

NUMBERS: Numbers = {
    "belief": 1.0,
    "usual_logit": 1.0,
    "usual_colour": 0.9,
    "until_search": float(_SEARCH_WHEN_SURE_EVERY),
    "until_update": 2.0,
}
"""Running means of the chance, the `target_logit` and the `colour`; and two countdowns."""


def settle_claims(targets: Targets, found: Candidates) -> None:
    """Give up each candidate that is the object of another of the session's targets."""
    # States of formats 1 and 2 have no colours.
    colour = (targets["usual_colour"] > 0) * _COLOUR_LOGITS * (found.colour - _FAIR_COLOUR)
    match = found.target_logit + colour
    hidden = association.gives_way(targets, found.corners, match, targets["belief"])
    found.confidence[hidden] = _HIDDEN_CONFIDENCE


def is_behind(targets: Targets) -> Bools:
    """Whether another target has only just hidden each."""
    return (targets["hidden"] > 0) & (targets["hidden"] < _BEHIND_FRAMES)


def smoothed(targets: Targets, found: Candidates) -> Floats:
    """The candidates' boxes, changed from the last ones only as far as the evidence is good."""
    limit, corners = targets.size, found.corners
    old, new = targets["box"][:, 2:] * limit, extent(corners)
    steady = sigmoid(3 * (found.target_logit - targets["usual_logit"] + _UNSTEADY_DROP))
    rate = _RESIZE_RATE * sigmoid(found.confidence) * (0.2 + 0.8 * steady) * _uncrowded(targets)
    size = motion.resized(targets, old, new, rate, _SHAPE_PULL)
    # A target that is leaving the frame is not shrinking.
    at_start, at_end = _at_edges(targets, corners, 0.06 * old)
    leaving = (at_start != at_end) & (size < old)
    size = clamp(np.where(leaving, old * (size / old) ** 0.1, size), 2, limit)
    # A fitted box whose size has leapt has a doubtful middle too.
    trust = 0.3 + 0.7 * steady[:, None] * np.exp(-((np.log(new / old) / 0.15) ** 2))
    middle = clamp(found.peak + trust * (centre(corners) - found.peak), 0, limit)
    by_inner_side = np.where(at_end, corners[:, :2], corners[:, 2:] - size)
    start = np.where(leaving & (new < size), by_inner_side, middle - size / 2)
    if targets.others.size:
        # Among others, a box outweighs the prediction only if it is near that and looks as usual.
        back = centre(targets["expected"]) - size / 2 - start
        usual = sigmoid(3 * (found.target_logit - targets["usual_logit"] + _CROWDED_DROP))
        near = np.exp(-0.5 * np.square(back / (_CROWDED_REACH * found.views.unit[:, None])).sum(1))
        start += ((1 - _uncrowded(targets)) * (1 - usual * near))[:, None] * back
    return join(start, start + size)


def weigh(targets: Targets, found: Candidates) -> None:
    """Bring doubt, belief and the countdowns up to date, and move where the evidence allows."""
    frames, doubts = np.maximum(targets["gap"], 1), found.confidence < _DOUBT_BELOW
    restarted = np.where(doubts, _FIRST_SEARCH, _SEARCH_WHEN_SURE_EVERY)
    until = np.where(doubts != (targets["doubted"] > 0), restarted, targets["until_search"])
    targets["until_search"] = np.maximum(until - frames, 0)
    targets["doubted"] = doubts * np.minimum(targets["doubted"] + frames, 1e4)
    pace = np.where(found.response < _HURRY_BELOW, 3, 1)
    targets["until_update"] = np.maximum(targets["until_update"] - pace, 0)
    rate, chance = ~doubts * _USUAL_RATE * _uncrowded(targets), sigmoid(found.confidence)
    targets["usual_logit"] += rate * (found.target_logit - targets["usual_logit"])
    targets["usual_colour"] += rate * (found.colour - targets["usual_colour"])
    change = (chance - targets["belief"]) * ~is_behind(targets)
    # Something cut off by the frame's edge is weak proof that a lost target has come back.
    if (is_slow := (change > 0) & (targets["belief"] < _BACK_ABOVE)).any():
        at_start, at_end = _at_edges(targets, found.corners, 0.2 * extent(found.corners))
        is_slow &= (at_start | at_end).any(1)
    targets["belief"] += change * np.where(is_slow, _PEEKING_RATE, 0.2)
    stride = clamp(2 * found.distance - 1, 0, 1)
    moves = found.confidence > _STEP_ABOVE + stride * (_STRIDE_ABOVE - _STEP_ABOVE)
    np.copyto(targets["corners"], targets["expected"], where=~moves[:, None])
    motion.observe(targets, moves * chance)
    motion.move(targets)
    motion.slow(
        targets, doubts & ((targets["crowding"] < 0.5) | (targets["doubted"] > _BEHIND_FRAMES))
    )


def jump_above(targets: Targets) -> Floats:
    """The confidence that it takes to move across the frame."""
    early = _EARLY_JUMP_EXTRA * np.exp(-targets["doubted"] / _EARLY_FRAMES)
    behind = _CROWDED_JUMP_EXTRA * targets["crowding"] * (targets["doubted"] < _BEHIND_FRAMES)
    return np.asarray(_JUMP_ABOVE + early + behind)


def after_search(targets: Targets, jumped: Bools) -> None:
    """After searching whole frames. One found elsewhere must hold a while before an update."""
    motion.move(targets, jumped)
    motion.stop(targets, jumped)
    targets["hidden"][jumped] = 0
    targets["doubted"][jumped], targets["until_update"][jumped] = 0, UPDATE_EVERY
    targets["until_search"] = np.where(targets["doubted"], _SEARCH_EVERY, _SEARCH_WHEN_SURE_EVERY)


def may_update(targets: Targets, found: Candidates) -> Bools:
    """Whether an update is due, and the target is sure enough and mostly in the frame."""
    if (due := (targets["until_update"] == 0) & (found.confidence > _UPDATE_ABOVE)).any():
        corners = targets["corners"]
        due &= found.target_logit > targets["usual_logit"] - _UNSURE_DROP
        due &= (targets["belief"] > _BACK_ABOVE) & (targets["crowding"] < _UPDATE_CROWDED_BELOW)
        due &= area(clamp(corners, 0, targets["limit"])) > 0.75 * area(corners)
    return np.asarray(due)


def _uncrowded(targets: Targets) -> Floats:
    return np.asarray(1 - (1 - _CROWDED_TRUST) * targets["crowding"])


def _at_edges(targets: Targets, corners: Floats, within: Floats) -> tuple[Bools, Bools]:
    """Whether boxes touch the frame's left and top, and its right and bottom."""
    return corners[:, :2] < within, corners[:, 2:] > targets.size - within
