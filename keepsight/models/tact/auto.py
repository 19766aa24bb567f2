"""`auto` search: follow the target in a zoomed window, and search the whole frame when in doubt."""

import numpy as np

from keepsight.boxes import Bools, Floats
from keepsight.models.common.sizes import HISTOGRAM
from keepsight.models.common.weights import Calibration
from keepsight.models.tact import appearance, distractors, full, priors, rules
from keepsight.models.tact.architecture import Architecture
from keepsight.models.tact.candidates import Candidates, examine, sigmoid
from keepsight.runtime.crops import Crops
from keepsight.runtime.engine import Engine, Handles
from keepsight.tracking import association, motion, skipping
from keepsight.tracking.geometry import NOWHERE, centre, distance
from keepsight.tracking.method import Arrays, SkippingMethod
from keepsight.tracking.targets import Layout, Targets

_DOUBT_DISCOUNT = 5.5
_SKIP_ABOVE = 0.3
_MOST_MATCHES = 32
"""Of the whole frame's candidates, how many may be passed over as places that are known."""


class AutoSearch(SkippingMethod[Candidates]):
    """Its methods are documented in `tracking.method`."""

    def __init__(
        self,
        engine: Engine,
        architecture: Architecture,
        calibration: Calibration | None,
        lost_below: float,
    ) -> None:
        parts = motion, association, skipping, rules, distractors
        numbers = {name: value for part in parts for name, value in part.NUMBERS.items()}
        tensors = {**skipping.TENSORS, **appearance.tensors(architecture)}
        tensors |= {"frame_pyramid": architecture.pyramid, "frame_target": architecture.target}
        super().__init__(
            engine, Layout({**numbers, **appearance.MEMORY.numbers}, tensors), lost_below
        )
        self._calibration = calibration

    def initialize(self, targets: Targets) -> None:
        engine = self.engine
        crops, maps = full.look(engine, targets, ("query", "search"))
        for name, kept in full.templates(engine, crops, maps, targets["corners"]).items():
            targets[f"frame_{name}"] = kept
        motion.predict(targets)
        views = appearance.look(engine, targets, targets["corners"])
        self.clear(targets, "kernel", "samples", "keyframe_patch", "first_colours")
        appearance.initialize(engine, targets, views)
        # This frame's features are at hand, so a distractor is cheapest to find now.
        here = self._examine(targets, views)
        known = np.stack([centre(here.corners)] * 2, 1)
        corners, confidence, _ = self._elsewhere(targets, crops, maps["search"], known, views.unit)
        distractors.note(targets, centre(corners), confidence, views.unit, here.confidence)

    def age(self, targets: Targets, skipped: Bools) -> None:
        distractors.fade(targets)
        targets["until_search"] = np.maximum(targets["until_search"] - skipped, 0)

    def propose(self, targets: Targets) -> Candidates:
        views = appearance.look(self.engine, targets, targets["expected"])
        return self._examine(targets, views)

    def judge(self, targets: Targets, found: Candidates) -> None:
        found.discount = _DOUBT_DISCOUNT * (1 - targets["belief"])
        rules.settle_claims(targets, found)
        targets["corners"] = rules.smoothed(targets, found)
        rules.weigh(targets, found)
        place, unit = found.distractor, found.views.unit
        distractors.note(targets, place, found.distractor_confidence, unit, found.confidence)

    def redetect(self, targets: Targets, found: Candidates) -> None:
        """A target in doubt may jump to the best match elsewhere. A sure one notes that match."""
        if not len(rows := (targets["until_search"] == 0).nonzero()[0]):
            return
        due, here, unit = targets.take(rows), centre(found.corners[rows]), found.views.unit[rows]
        doubts, avoid = due["doubted"] > 0, distractors.places(due)
        avoid = np.where(doubts[:, None] & (avoid != NOWHERE), avoid, here)
        crops, maps = full.look(self.engine, due, ("search",))
        known = np.stack((here, avoid), 1)
        corners, confidence, logit = self._elsewhere(due, crops, maps["search"], known, unit)
        noted = np.where(doubts, -np.inf, confidence)
        distractors.note(due, centre(corners), noted, unit, found.confidence[rows])
        jumps = doubts & (confidence > np.maximum(distractors.bar(due), rules.jump_above(due)))
        due["corners"][jumps] = corners[jumps]
        found.confidence[rows[jumps]] = confidence[jumps]
        found.target_logit[rows[jumps]] = logit[jumps]
        rules.after_search(due, jumps)
        targets.put(rows, due)

    def update(self, targets: Targets, found: Candidates) -> None:
        targets["score"] = self._score(found.confidence - found.discount, found.target_logit)
        if targets.others.size:
            # Its box is only a prediction, so it is half as sure as it was.
            behind = rules.is_behind(targets) & (targets["crowding"] == 1)
            np.copyto(targets["score"], targets["belief"] / 2, where=behind)
        if len(rows := rules.may_update(targets, found).nonzero()[0]):
            due = targets.take(rows)
            appearance.update(self.engine, due, found.views.take(rows))
            due["until_update"] = rules.UPDATE_EVERY
            targets.put(rows, due)

    def is_sure(self, found: Candidates) -> Bools:
        return found.confidence - found.discount > _SKIP_ABOVE

    def upgrade(self, arrays: Arrays) -> Arrays:
        old: dict[str, Floats] = {
            "anchor": np.zeros(7),
            "glimpse": np.zeros([skipping.SIDE] * 2, np.float32),
            **arrays,
        }
        track, keyframe, distractor = old.pop("track"), old.pop("anchor"), old.pop("look_alike")
        names = "first_aspect belief doubted until_search until_update updates usual_logit"
        new = {
            "box": track[:4],
            **dict(zip(names.split(), track[4:], strict=True)),
            "usual_colour": np.zeros(()),
            "first_colours": np.zeros(HISTOGRAM, np.float32),
            "keyframe_box": keyframe[:4],
            "keyframe_score": self._score(keyframe[4], keyframe[5]),
            "skips_left": keyframe[6],
            "keyframe_patch": old.pop("glimpse"),
            "distractor": distractor[:2],
            "distractor_confidence": distractor[2],
            "sample_boxes": old.pop("boxes").ravel().astype(float),
        }
        return {**old, **new}

    def _examine(self, targets: Targets, views: appearance.Views) -> Candidates:
        avoid, refit = distractors.places(targets), (targets["until_update"] <= 1).nonzero()[0]
        prior = priors.near_prediction(targets, views, avoid)
        ambiguous = priors.is_ambiguous(targets, views, avoid)
        return examine(self.engine, targets, views, targets["expected"], prior, ambiguous, refit)

    def _score(self, evidence: Floats, target_logit: Floats) -> Floats:
        fitted = self._calibration
        return sigmoid(fitted.slope * evidence + fitted.bias if fitted else target_logit)

    def _elsewhere(
        self, targets: Targets, crops: Crops, search: Handles, known: Floats, unit: Floats
    ) -> tuple[Floats, Floats, Floats]:
        """Look closely at each whole frame's best match that is not at a `known` place [N, 2, 2].

        Gives the corners, confidence and target logit. With no such match, the confidence is -inf.
        """
        inputs = {name: targets[f"frame_{name}"] for name in ("pyramid", "target")}
        scores, boxes = full.match(self.engine, targets, crops, {"search": search, **inputs})
        every = np.arange(len(targets))
        order = every[:, None], np.argsort(-scores, stable=True)[:, :_MOST_MATCHES]
        scores, boxes = scores[order], boxes[order]
        apart = distance(centre(boxes)[:, :, None], known[:, None]).min(2)
        is_new = (scores >= 0) & (apart > unit[:, None])
        is_new &= association.best_claim(targets, boxes) == NOWHERE
        corners = boxes[every, is_new.argmax(1)]
        confidence, logit = np.full((2, len(targets)), -np.inf)
        if len(rows := is_new.any(1).nonzero()[0]):
            some, expected, known = targets.take(rows), corners[rows], known[rows]
            views = appearance.look(self.engine, some, expected)
            prior = priors.near_match(views, centre(expected), known[:, 1])
            found = examine(self.engine, some, views, expected, prior, np.ones(len(rows), bool))
            apart = distance(centre(found.corners)[:, None], known).min(1)
            is_other = apart > distractors.SAME_WITHIN * unit[rows]
            corners[rows], logit[rows] = found.corners, found.target_logit
            confidence[rows] = np.where(is_other, found.confidence, -np.inf)
        return corners, confidence, logit
