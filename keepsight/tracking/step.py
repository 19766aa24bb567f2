"""The one batched step of every tracker. Its phases work on arrays over all the batch's targets."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keepsight.boxes import Box
from keepsight.results import Search
from keepsight.runtime.engine import Engine
from keepsight.tracking import association, motion, skipping
from keepsight.tracking.base import Job, TargetResult
from keepsight.tracking.first_view import first_views
from keepsight.tracking.geometry import clamp, extent, join
from keepsight.tracking.method import Method, SkippingMethod, WindowMethod
from keepsight.tracking.targets import State, Targets


def track(method: Method[Any], targets: Targets) -> None:
    """Find targets on their next frames."""
    if not isinstance(method, WindowMethod):
        method.propose(targets)
        return
    motion.predict(targets)
    if not isinstance(method, SkippingMethod):
        _search(method, targets)
        return
    association.associate(targets)
    skipped = skipping.skip(method.engine, targets)
    method.age(targets, skipped)
    if len(rows := (~skipped).nonzero()[0]):
        rest = targets.take(rows)
        found = _search(method, rest)
        skipping.set_keyframes(method.engine, rest, method.is_sure(found))
        targets.put(rows, rest)


def _search(method: WindowMethod[Any], targets: Targets) -> Any:
    found = method.propose(targets)
    method.judge(targets, found)
    method.redetect(targets, found)
    method.update(targets, found)
    return found


def initialize(method: Method[Any], targets: Targets, boxes: Sequence[Box]) -> None:
    """Start targets on their first frames."""
    targets["corners"] = np.array([box.corners for box in boxes])
    if isinstance(method, WindowMethod):
        motion.start(targets)
    method.initialize(targets)


def step(
    engine: Engine, methods: Mapping[Search, Method[Any]], jobs: Sequence[Job]
) -> list[list[TargetResult]]:
    """`Tracker.step`, for states that are on the device. Each is searched as it was started."""
    groups: dict[tuple[Search, bool], list[tuple[int, int, State, Any]]] = defaultdict(list)
    for frame, job in enumerate(jobs):
        for place, state in enumerate(job.track):
            groups[state.search, False].append((frame, place, state, None))
        if job.initialize:
            layout = methods[job.search].layout
            blank = layout.pack(layout.numbers), [None] * len(layout.tensors)
            views = first_views(engine.download(job.picture), job.initialize)
            for place, (box, view) in enumerate(zip(job.initialize, views, strict=True)):
                state = State(job.search, *blank, view)
                groups[job.search, True].append((frame, len(job.track) + place, state, box))

    pictures, gaps = [job.picture for job in jobs], [job.gap for job in jobs]
    finished = []
    with engine.step():
        for (search, is_new), members in groups.items():
            frames, places, states, boxes = zip(*members, strict=True)
            method = methods[search]
            targets = Targets.of(method.layout, pictures, gaps, np.array(frames), states)
            if is_new:
                initialize(method, targets, boxes)
            else:
                track(method, targets)
            finished.append((frames, places, _commit(method, targets, states, boxes)))

    # Only now has the device vouched for the new states.
    results: list[list[Any]] = [[None] * (len(job.track) + len(job.initialize)) for job in jobs]
    for group in finished:
        for frame, place, result in zip(*group, strict=True):
            results[frame][place] = result
    return results


def _commit(
    method: Method[Any], targets: Targets, states: Sequence[State], given: Sequence[Box | None]
) -> list[TargetResult]:
    """New states beside the old ones, which stay as they were, and what the users are told."""
    if given[0] or isinstance(method, WindowMethod):
        states = [
            State(old.search, numbers, tensors, old.first_view)
            for old, (numbers, tensors) in zip(states, targets.stored(), strict=True)
        ]
    if given[0]:
        return [TargetResult(state, box, 1.0) for state, box in zip(states, given, strict=True)]
    inside, scores = clamp(targets["corners"], 0, targets["limit"]), targets["score"].tolist()
    boxes, least = join(inside[:, :2], extent(inside)).tolist(), method.lost_below
    return [
        TargetResult(state, Box(x, y, w, h) if w > 0 and h > 0 and score >= least else None, score)
        for state, (x, y, w, h), score in zip(states, boxes, scores, strict=True)
    ]
