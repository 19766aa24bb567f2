"""The best place for each target in a window, and the evidence for it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from keepsight.boxes import Bools, Floats, Ints
from keepsight.models.tact.appearance import Views
from keepsight.runtime.engine import Engine
from keepsight.tracking.geometry import centre, clamp, distance, join
from keepsight.tracking.targets import Targets

_COLOUR_SLACK, _COLOUR_COST, _MOST_COLOUR_COST = 0.05, 15.0, 3.0
"""What colours that match worse than usual cost. Light changes, so only ambiguity calls for it."""
_NO_ROWS = np.zeros(0, int)
_CELLS = "cell_log_odds", "cell_boxes", "response"


@dataclass(slots=True)
class Candidates:
    """A box in each frame, and the window that it was found in."""

    views: Views
    corners: Floats
    response: Floats
    """The online filter's: about 0.7 on the target, and under 0.2 on anything else."""
    target_logit: Floats
    """TACT's second stage, which knows only the first frame and so cannot drift."""
    colour: Floats
    """How well its colours match the first frame's, from 0 to 1."""
    confidence: Floats
    """Rough logits that this is the target. They steer the search."""
    distance: Floats
    """From where the target was expected, in target sizes."""
    peak: Floats
    """Where the evidence is centred, before any box is fitted."""
    distractor: Floats
    """The best other place in the window."""
    distractor_confidence: Floats
    discount: Floats | float = 0.0
    """Confidence that comes after a spell of doubt counts for less."""


def sigmoid(logits: Floats) -> Floats:
    """Logits as probabilities."""
    return 0.5 + 0.5 * np.tanh(logits / 2)


def examine(
    engine: Engine,
    targets: Targets,
    views: Views,
    expected: Floats,
    prior: Floats,
    is_ambiguous: Bools,
    refit: Ints = _NO_ROWS,
) -> Candidates:
    """Look round the boxes `expected`, with a `prior` for each cell.

    The boxes in the rows `refit` are also fitted from the first frame alone, to undo any drift.
    """
    count, crops = len(targets), views.crops
    inputs: dict[str, Any] = {"search": views.search, **targets.inputs("pyramid", "kernel")}
    cells = dict(engine.run("window_locate", inputs, keep=(*_CELLS, "context")))
    context, box, usual = cells.pop("context"), crops.to_canvas(expected), targets["usual_colour"]
    inputs = {"image": crops, "box": box, **targets.inputs("first_colours")}
    inputs = {**cells, **engine.run("window_colours", inputs, keep=("colour",)), "box": box}
    inputs |= {"unit": views.unit[:, None] / crops.scale, "prior": prior}
    inputs["usual_colour"] = usual[:, None]
    peaks = engine.run("window_peak", inputs, ("places", "evidence"), ("moved", "proposed"))
    inputs = {"search": views.search, "context": context, **targets.inputs("target", "patch")}
    inputs["box"] = peaks["moved"]
    if len(refit):
        afresh = {**inputs, "patch": targets["first_patch"], "box": peaks["proposed"]}
        inputs = {name: np.concatenate((a, afresh[name][refit])) for name, a in inputs.items()}
    fitted = engine.run("window_fit", inputs, ("fitted", "log_odds"))

    boxes, logits = fitted["fitted"].astype(float), fitted["log_odds"].astype(float)
    if len(refit):
        weight = sigmoid(3 * (logits[count:] - logits[refit]))
        boxes[refit] += weight * (boxes[count:] - boxes[refit])
        logits[refit] += weight * (logits[count:] - logits[refit])
    points = crops.to_frame(join(boxes[:count], peaks["places"]))
    start = clamp(points[:, :2], 0, targets.size - 1)
    evidence, target_logit = peaks["evidence"].astype(float), logits[:count, 0]
    # The filter's response, the first stage's logit and the colour, of the peak and the distractor.
    response, logit, colour = evidence[:, :2], evidence[:, 2:4], evidence[:, 4:]
    cost = clamp(_COLOUR_COST * (usual[:, None] - colour - _COLOUR_SLACK), 0, _MOST_COLOUR_COST)
    own, other = (11 * (response - 0.28) + 0.6 * logit - cost * is_ambiguous[:, None]).T
    return Candidates(
        views,
        join(start, clamp(points[:, 2:4], start + 1, targets.size)),
        response=response[:, 0],
        colour=colour[:, 0],
        target_logit=target_logit,
        confidence=own + 0.7 * target_logit,
        distance=distance(points[:, 4:6], centre(expected)) / views.unit,
        peak=points[:, 4:6],
        distractor=points[:, 6:],
        distractor_confidence=other,
    )
