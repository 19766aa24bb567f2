"""The best place for a target in one window, and the evidence for it."""

from typing import NamedTuple

import numpy as np

from keepsight.boxes import Floats
from keepsight.runtime.engine import Row
from keepsight.trackers.routines import Frame, Routine
from keepsight.trackers.tact import appearance
from keepsight.trackers.tact.appearance import View
from keepsight.tracking.geometry import centre

_FILTER_SHARE = 0.6
"""The online filter's say in which cell wins. TACT's first stage has the rest."""
_FAR_SHARE = 0.4
"""What a cell's likeness still counts for, however far it is from where the target was."""


class Candidate(NamedTuple):
    """A box in the frame, and the window that it was found in."""

    view: View
    corners: Floats
    response: float
    """The online filter's: about 0.7 on the target, and under 0.2 on anything else."""
    target_log_odds: float
    """TACT's second stage, which knows only the first frame and so cannot drift."""
    cell_log_odds: float
    """TACT's first stage, with a template that follows the target's looks."""
    distance: float
    """From where the target was expected, in target sizes."""
    peak: Floats
    """Where the evidence is centred, before any box is fitted."""
    rival_place: Floats
    """The best other place in the window."""
    rival_confidence: float

    @property
    def confidence(self) -> float:
        """Rough log-odds that this is the target. They steer the search."""
        return _confidence(self.response, self.target_log_odds, self.cell_log_odds)


def _confidence(response: float, target_log_odds: float, cell_log_odds: float) -> float:
    return 11 * (response - 0.28) + 0.7 * target_log_odds + 0.6 * cell_log_odds


def sigmoid(log_odds: Floats | float) -> Floats:
    """Log-odds as a probability."""
    return np.asarray(0.5 + 0.5 * np.tanh(log_odds / 2))


def examine(
    frame: Frame,
    known: Row,
    expected: Floats,
    reach: float,
    *,
    anchored: bool = False,
    avoid: Floats | None = None,
) -> Routine[Candidate]:
    """Look round the box `expected`, favouring places within `reach` target sizes of it.

    If `anchored`, the box is also fitted afresh from the first frame alone, to undo any drift.
    The place `avoid` is passed over, unless the target is expected there.
    """
    view = yield from appearance.look(frame, expected)
    cells = yield from appearance.locate(known, view)
    unit = view.unit
    distances = np.linalg.norm(cells.centres - centre(expected), axis=1) / unit
    likeness = _FILTER_SHARE * cells.response.clip(0) + (1 - _FILTER_SHARE) * sigmoid(
        cells.log_odds
    )
    nearness = _FAR_SHARE + (1 - _FAR_SHARE) * np.exp(-0.5 * (distances / reach) ** 2)
    if avoid is not None and np.linalg.norm(avoid - centre(expected)) > unit:
        nearness *= np.linalg.norm(cells.centres - avoid, axis=1) > 0.7 * unit
    peak = (likeness * nearness).argmax()
    from_peak = np.linalg.norm(cells.centres - cells.centres[peak], axis=1) / unit
    around = from_peak < 0.45
    votes = around * (likeness**3 + 1e-12)
    votes /= votes.sum()
    proposed = votes @ cells.boxes
    middle = np.tile((votes @ cells.centres + centre(proposed)) / 2, 2)

    def moved(corners: Floats) -> Floats:
        return np.asarray(corners - np.tile(centre(corners), 2) + middle)

    corners, log_odds = yield from appearance.fit(known, view, cells, moved(expected))
    if anchored:
        first = {**known, "patch": known["first_patch"]}
        afresh, its_log_odds = yield from appearance.fit(first, view, cells, moved(proposed))
        share = float(sigmoid(3 * (its_log_odds - log_odds)))
        corners = corners + share * (afresh - corners)
        log_odds += share * (its_log_odds - log_odds)
    rival = (likeness * (from_peak > 0.8)).argmax()
    limit = np.array((frame.width, frame.height))
    start = corners[:2].clip(0, limit - 1)
    return Candidate(
        view,
        np.concatenate([start, corners[2:].clip(start + 1, limit)]),
        float(cells.response[around].max()),
        log_odds,
        float(cells.log_odds[around].max()),
        float(distances[peak]),
        votes @ cells.centres,
        cells.centres[rival],
        _confidence(float(cells.response[rival]), 0, float(cells.log_odds[rival])),
    )
