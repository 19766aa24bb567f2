"""Remembers what most resembles a target while both are in view, so as not to take it later."""

import numpy as np

from keepsight.boxes import Floats
from keepsight.tracking.geometry import NOWHERE, distance
from keepsight.tracking.targets import Numbers, Targets

NUMBERS: Numbers = {"distractor": np.zeros(2), "distractor_confidence": 0.0}
"""Its normalized middle when it was last seen, and the confidence that it earned."""

SAME_WITHIN = 0.7
"""Places closer than this many target sizes are one thing."""

_WORTH_NOTING = 1.5
_FADE_PER_FRAME = 0.01
_MARGIN, _HIGHEST_BAR = 0.3, 5.0
"""A far match must beat the distractor; but an identical one must not shut out the target."""


def places(targets: Targets) -> Floats:
    """Their middles in pixels, or `NOWHERE` for those that are no longer worth avoiding."""
    is_faint = targets["distractor_confidence"] < _WORTH_NOTING
    return np.where(is_faint[:, None], NOWHERE, targets["distractor"] * targets.size)


def bar(targets: Targets) -> Floats:
    """The confidence that shows a match elsewhere not to be the distractor, having moved."""
    return np.asarray(np.minimum(targets["distractor_confidence"] + _MARGIN, _HIGHEST_BAR))


def fade(targets: Targets) -> None:
    """One frame later."""
    left = targets["distractor_confidence"] - _FADE_PER_FRAME
    targets["distractor_confidence"] = np.maximum(left, 0)


def note(targets: Targets, place: Floats, confidence: Floats, unit: Floats, own: Floats) -> None:
    """Take note of matches, where the targets are `unit` pixels large and have `own` confidence."""
    if not (is_noted := confidence > _WORTH_NOTING).any():
        return
    old = targets["distractor_confidence"]
    is_same = distance(place, places(targets)) < SAME_WITHIN * unit
    # Only while the target is plainly somewhere else is a new match known to be another thing.
    is_noted &= is_same | ((old - 2 < confidence) & (confidence < own + 1))
    np.copyto(targets["distractor"], place / targets.size, where=is_noted[:, None])
    np.maximum(confidence, old, out=old, where=is_noted)
