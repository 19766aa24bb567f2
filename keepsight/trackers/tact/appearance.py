"""What `auto` search knows of a target's looks: its templates, and the online filter."""

from typing import NamedTuple

import numpy as np

from keepsight.boxes import Floats
from keepsight.models.tact.architecture import (
    CELL,
    FILTER_CHANNELS,
    FILTER_SAMPLES,
    FILTER_TAPS,
    WINDOW,
)
from keepsight.runtime.engine import Crop, Row
from keepsight.trackers.routines import Call, Frame, Look, Routine
from keepsight.tracking.geometry import centre, side, to_canvas, to_frame, viewed_size, window
from keepsight.tracking.memory import Memory

CELLS = (WINDOW[0] // CELL, WINDOW[1] // CELL)
TARGET_SIDE = 52
"""The window is zoomed so that the target is as large as a square of this side."""

_FIRST_VIEWS = ((1.0, 0.0), (1.0, 0.14), (0.82, -0.1), (1.2, 0.3))
"""Each view of the first frame's zoom, and its shift in target sizes."""
_LATER = (FILTER_SAMPLES - len(_FIRST_VIEWS)) // 2
_MEMORY = Memory(len(_FIRST_VIEWS), recent=_LATER, older=_LATER, older_every=6)
SHARES = np.array([[0.15, 0.7, 0.15], [0.18, 0.7, 0.12]], np.float32)
"""How much of the first, the current and the new pyramid and patch make the next ones."""
_UNCHANGED = np.array([[0, 1, 0]] * 2, np.float32)
_LEARNED = ("pyramid", "patch", "kernel", "samples")


class View(NamedTuple):
    """One window of one frame."""

    crop: Crop
    maps: Row
    unit: float
    """The size of target, in the frame's pixels, that the window is zoomed for."""


class Evidence(NamedTuple):
    """What the network makes of each cell of a window. Positions are in the frame."""

    centres: Floats
    log_odds: Floats
    boxes: Floats
    response: Floats
    context: Row


def look(frame: Frame, corners: Floats, zoom: float = 1.0) -> Routine[View]:
    """The window round a box."""
    size = viewed_size(corners)
    crop = window(frame.width, frame.height, centre(corners), zoom * TARGET_SIDE / size, WINDOW)
    return View(crop, (yield Look("window_features", crop, ("query", "search"))), size)


def enrol(frame: Frame, corners: Floats) -> Routine[Row]:
    """Learn a target from its first frame."""
    view = yield from look(frame, corners)
    inputs = {**view.maps, "box": _on_canvas(corners, view)}
    first = yield Call("window_enrol", inputs, keep=("pyramid", "target", "patch"))
    known: Row = {
        **first,
        "first_pyramid": first["pyramid"],
        "first_patch": first["patch"],
        "kernel": np.zeros((FILTER_TAPS, FILTER_CHANNELS), np.float32),
        "samples": np.zeros((FILTER_SAMPLES, FILTER_CHANNELS, *CELLS), np.uint8),
        "boxes": np.zeros((FILTER_SAMPLES, 4), np.float32),
    }
    for slot, (zoom, shift) in enumerate(_FIRST_VIEWS):
        view = yield from look(frame, corners + shift * side(corners), zoom)
        known = yield from _learn(known, view, corners, slot, _UNCHANGED)
    return known


def locate(known: Row, view: View) -> Routine[Evidence]:
    """Weigh every cell of the window."""
    inputs = {"search": view.maps["search"], "pyramid": known["pyramid"], "kernel": known["kernel"]}
    found = yield Call(
        "window_locate", inputs, ("cell_log_odds", "cell_boxes", "response"), ("context",)
    )
    centres = to_frame(_CELL_CENTRES, view.crop)[:, :2]
    boxes = to_frame(found["cell_boxes"], view.crop)
    return Evidence(centres, found["cell_log_odds"], boxes, found["response"], found["context"])


def fit(known: Row, view: View, evidence: Evidence, rough: Floats) -> Routine[tuple[Floats, float]]:
    """The target's box near `rough`, and the log-odds that it is the first frame's target."""
    inputs = {
        "search": view.maps["search"],
        "context": evidence.context,
        "target": known["target"],
        "patch": known["patch"],
        "box": _on_canvas(rough, view),
    }
    found = yield Call("window_fit", inputs, ("fitted", "log_odds"))
    return to_frame(found["fitted"], view.crop), float(found["log_odds"][0])


def learn(known: Row, view: View, corners: Floats, lesson: int) -> Routine[Row]:
    """Take in a window in which the target is surely at `corners`. Lessons count from 0."""
    return (yield from _learn(known, view, corners, _MEMORY.slot(lesson), SHARES))


def _learn(known: Row, view: View, corners: Floats, slot: int, shares: Floats) -> Routine[Row]:
    boxes = known["boxes"].copy()
    boxes[slot] = _on_canvas(corners, view)
    inputs = {
        **view.maps,
        **{name: known[name] for name in (*_LEARNED, "first_pyramid", "first_patch")},
        "box": boxes[slot],
        "shares": shares,
        "slot": np.eye(FILTER_SAMPLES, dtype=np.float32)[slot],
        "boxes": boxes,
        "weights": _MEMORY.weights(boxes),
    }
    learned = yield Call("window_learn", inputs, keep=tuple(f"next_{name}" for name in _LEARNED))
    return {**known, "boxes": boxes, **{name: learned[f"next_{name}"] for name in _LEARNED}}


def _on_canvas(corners: Floats, view: View) -> Floats:
    return to_canvas(corners, view.crop).astype(np.float32)


_CELL_CENTRES = np.tile(np.indices(CELLS)[::-1].reshape(2, -1).T + 0.5, 2) * CELL
