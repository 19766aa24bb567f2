"""Accuracy, by the definitions of the benchmarks that each figure comes from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from keepsight.boxes import Floats, overlap

OVERLAPS = np.linspace(0, 1, 21)
"""The thresholds of the success curve."""
_PRECISE_PX = 20
_ELSEWHERE_BELOW = 0.1
"""A box with less overlap than this is on something else."""
_NORMALISED_ERRORS = np.linspace(0, 0.5, 51)


@dataclass(frozen=True)
class Comparison:
    """One sequence's results against its labels. The target is present on at least one frame."""

    overlaps: Floats
    """On each frame where the target is present; 0 where it was reported lost."""
    errors_px: Floats
    """Between centres, on those frames; NaN where it was reported lost."""
    normalised_errors: Floats
    later_overlaps: Floats
    """As GOT-10k takes them: without the frame that was given, and within the picture."""
    reported_lost: NDArray[np.bool_]
    """On each frame where the target is absent."""


def compare(found: Floats, truth: Floats, width: int, height: int) -> Comparison:
    """Set results beside labels. Both are [frames, 4], with NaN rows for no box."""
    present = ~np.isnan(truth[:, 0])
    reported_lost = np.isnan(found[~present, 0])
    found, truth = found[present], truth[present]
    offsets = found[:, :2] + found[:, 2:] / 2 - truth[:, :2] - truth[:, 2:] / 2
    size = np.array([width, height])
    return Comparison(
        overlap(found, truth).clip(max=1),
        np.linalg.norm(offsets, axis=1),
        np.linalg.norm(offsets / truth[:, 2:].clip(min=1), axis=1),
        overlap(_bounded(found, size), _bounded(truth, size))[1:],
        reported_lost,
    )


def success_curve(sequences: Sequence[Comparison]) -> Floats:
    """The share of frames with an overlap above each of `OVERLAPS`, averaged over sequences."""
    curves = [(each.overlaps[:, None] > OVERLAPS).mean(0) for each in sequences]
    return np.asarray(np.mean(curves, axis=0))


def summarise(sequences: Sequence[Comparison]) -> dict[str, float | None]:
    """Every figure for these sequences together. One that has no frames to go on is `None`."""
    later = np.concatenate([each.later_overlaps for each in sequences])
    tpr = _mean(np.concatenate([each.overlaps for each in sequences]) >= 0.5)
    tnr = _mean(np.concatenate([each.reported_lost for each in sequences]))
    near = [(each.normalised_errors[:, None] <= _NORMALISED_ERRORS).mean() for each in sequences]
    missed = np.isnan(np.concatenate([each.errors_px for each in sequences]))
    astray = ~missed & (np.concatenate([each.overlaps for each in sequences]) < _ELSEWHERE_BELOW)
    return {
        "auc": _mean(success_curve(sequences)),
        "precision": _mean(np.array([(s.errors_px <= _PRECISE_PX).mean() for s in sequences])),
        "norm_precision": _mean(np.array(near)),
        "ao": _mean(later),
        "sr50": _mean(later > 0.5),
        "sr75": _mean(later > 0.75),
        "tpr": tpr,
        "tnr": tnr,
        "max_gm": None if tpr is None or tnr is None else max_geometric_mean(tpr, tnr),
        "wrong": _mean(np.concatenate([astray, *(~each.reported_lost for each in sequences)])),
        "missed": _mean(missed),
    }


def max_geometric_mean(tpr: float, tnr: float) -> float:
    """OxUvA's MaxGM: the best √(TPR · TNR) to be had by turning boxes into "lost" at random."""
    kept = 1.0 if tnr >= 0.5 else 0.5 / (1 - tnr)  # The peak of the quadratic below.
    return math.sqrt(kept * tpr * (kept * tnr + 1 - kept))


def _bounded(boxes: Floats, size: NDArray[np.integer]) -> Floats:
    # GOT-10k slides a box in at the left and top, and crops it at the right and bottom.
    corner = boxes[:, :2].clip(0, size)
    return np.hstack([corner, boxes[:, 2:].clip(0, size - corner)])


def _mean(values: Floats | NDArray[np.bool_]) -> float | None:
    return float(values.mean()) if values.size else None
