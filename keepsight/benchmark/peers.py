"""`auto` search against OpenCV's CSRT, on the same decoded frames."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice

import cv2

from keepsight import sample
from keepsight.benchmark.plan import Figures, Plan, SkippedError, Table
from keepsight.benchmark.subject import Follower, Subject
from keepsight.boxes import Box, Pixels
from keepsight.datasets.sequences import LabelledSequence, find_sequences

# Short enough for both to meet the same noise, and long enough for each to keep its caches warm.
_TURN_FRAMES = 25

Follow = Callable[[Pixels], object]
Start = Callable[[Pixels, Box], Follow]
"""Opens a target, and gives the call that follows it."""


def against_csrt(subject: Subject, plan: Plan) -> Iterator[Table]:
    """Frames per second on each sequence, and over them all."""
    if not hasattr(cv2, "TrackerCSRT"):
        raise SkippedError("this OpenCV has no CSRT; opencv-contrib-python-headless does")

    def start_ours(frame: Pixels, box: Box) -> Follow:
        return Follower(subject.ours, "auto", frame, [box]).follow

    rows, total = [], defaultdict[str, float](float)
    for sequence in find_sequences(plan.sequences or sample.VIDEO.parent):
        spent = _time_both(sequence, plan.frames, start_ours)
        rows.append(_row(sequence.name, spent))
        for name, amount in spent.items():
            total[name] += amount
    title = "auto search against OpenCV's CSRT, on decoded frames"
    yield Table("csrt", title, [*rows, _row("all", total)])


def _start_csrt(frame: Pixels, box: Box) -> Follow:
    tracker = vars(cv2)["TrackerCSRT"].create()
    tracker.init(frame, (int(box.x), int(box.y), max(2, round(box.w)), max(2, round(box.h))))
    follow: Follow = tracker.update
    return follow


def _time_both(sequence: LabelledSequence, most: int, start_ours: Start) -> dict[str, float]:
    """The frames tracked, the first included, and each tracker's seconds."""
    frames, spent = islice(sequence.frames(), most), defaultdict[str, float](float)
    starts = {"ours": start_ours, "csrt": _start_csrt}
    following: dict[str, Follow] = {}
    while rgb := list(islice(frames, _TURN_FRAMES)):
        box = Box(*sequence.truth[0].tolist()).within(*rgb[0].shape[1::-1])
        inputs = {"ours": rgb, "csrt": [frame[..., ::-1].copy() for frame in rgb]}
        for name, start in starts.items():
            began = time.perf_counter()
            for frame in inputs[name]:
                if name in following:
                    following[name](frame)
                else:
                    following[name] = start(frame, box)
            spent[name] += time.perf_counter() - began
        spent["frames"] += len(rgb)
    return spent


def _row(name: str, spent: dict[str, float]) -> Figures:
    return {
        "sequence": name,
        "frames": int(spent["frames"]),
        "fps": spent["frames"] / spent["ours"],
        "csrt_fps": spent["frames"] / spent["csrt"],
        "speedup": spent["csrt"] / spent["ours"],
    }
