"""Calibrates `auto` search's score, so that it is the chance that the box is on the target."""

from collections.abc import Iterator, Sequence

import numpy as np

from keepsight.boxes import Box, Floats, overlap
from keepsight.datasets.sequences import LabelledSequence
from keepsight.errors import InvalidInputError
from keepsight.models.common.weights import Calibration
from keepsight.runtime.engine import Engine
from keepsight.trackers.routines import Frame, run_together
from keepsight.trackers.tact.auto import AutoSearch
from keepsight.trackers.tact.candidates import sigmoid
from keepsight.training.absences import with_absences

_ON_TARGET, _OFF_TARGET = 0.3, 0.1


def observe(engine: Engine, sequences: Sequence[LabelledSequence]) -> Iterator[Floats]:
    """Track each sequence through made-up absences. A row is the evidence and the overlap."""
    rng = np.random.default_rng(0)
    search = AutoSearch(None, lost_below=0)
    for index, sequence in enumerate(sequences):
        other = next(sequences[index - max(1, len(sequences) // 2)].frames())
        state, rows = None, []
        for pixels, truth in with_absences(sequence, other, rng):
            frame = Frame(engine.upload(pixels))
            if state is not None:
                following = search.follow_with_evidence(frame, state, gap=1)
                [((state, box, _), evidence)] = run_together(engine, [(frame, following)])
                rows.append([evidence, float(overlap(np.array(box), truth))])
            elif not np.isnan(truth[0]):
                opening = search.open(frame, Box(*truth).within(frame.width, frame.height))
                [(state, _, _)] = run_together(engine, [(frame, opening)])
        yield np.reshape(rows, (-1, 2))


def fit(rows: Floats, lost_below: float) -> Calibration:
    """Platt scaling, by Newton's method, on what `observe` gave."""
    evidence, overlaps = rows[(rows[:, 1] > _ON_TARGET) | (rows[:, 1] < _OFF_TARGET)].T
    right = overlaps > _ON_TARGET
    if min(right.sum(), (~right).sum()) < 10:
        raise InvalidInputError("too few frames to calibrate on; give clips of 100 frames or more")
    design, weights = np.column_stack([evidence, np.ones(len(evidence))]), np.zeros(2)
    for _ in range(30):
        chance = sigmoid(design @ weights)
        # The ridge keeps the answer finite when the evidence makes no mistake.
        curvature = design.T * (chance * (1 - chance)) @ design + np.eye(2)
        weights += np.linalg.solve(curvature, design.T @ (right - chance) - weights)
    slope, bias = weights.round(4)
    return Calibration(slope=slope, bias=bias, lost_below=lost_below)
