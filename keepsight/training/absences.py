"""Clips in which the target goes away and comes back, made from clips in which it stays."""

from collections.abc import Iterator
from itertools import islice

import cv2
import numpy as np

from keepsight.boxes import Floats, Pixels
from keepsight.datasets.sequences import LabelledSequence

_FRAMES = 100
_ABSENT = (range(25, 35), range(65, 75))


def with_absences(
    sequence: LabelledSequence, elsewhere: Pixels, rng: np.random.Generator
) -> Iterator[tuple[Pixels, Floats]]:
    """Up to 100 frames with their boxes, which are NaN where the target has been taken out.

    Twice it is painted over, hidden, cut away from (to the picture `elsewhere`), or the lens is
    covered. The clip is turned and recoloured too, because the network may have trained on it.
    """
    stride = 1 + min(2, len(sequence.truth) // (2 * _FRAMES))
    upside_down, colours = rng.random() < 0.7, rng.permutation(3)
    ways = rng.choice(
        ["erased", "hidden", "cut", "covered"], len(_ABSENT), p=[0.5, 0.3, 0.15, 0.05]
    )
    labelled = zip(sequence.frames(), sequence.truth, strict=False)
    for number, (frame, box) in enumerate(islice(labelled, 0, _FRAMES * stride, stride)):
        way = next((way for way, span in zip(ways, _ABSENT, strict=True) if number in span), None)
        if way and not np.isnan(box[0]):
            frame, box = _take_out(frame, box, way, elsewhere), np.full(4, np.nan)
        if upside_down:
            frame, box = frame[::-1], np.array([box[0], len(frame) - box[1] - box[3], *box[2:]])
        yield np.take(frame, colours, 2), box


def _take_out(frame: Pixels, box: Floats, way: str, elsewhere: Pixels) -> Pixels:
    size = frame.shape[1::-1]
    if way == "covered":
        return np.asarray(cv2.resize(cv2.resize(frame // 6, (4, 4)), size), np.uint8)
    if way == "erased":
        # What lies beside the target takes its place.
        beside = int(1.5 * box[2]) * (1 if box[0] + box[2] / 2 > size[0] / 2 else -1)
        cover = np.roll(frame, beside, 1)
    else:
        cover = np.asarray(cv2.resize(elsewhere, size), np.uint8)
    if way == "cut":
        return cover
    across, down = (
        ((0.75 - np.abs(np.arange(count) - start - length / 2) / length) * 5).clip(0, 1)
        for count, start, length in zip(size, box[:2], box[2:], strict=True)
    )
    weight = (down[:, None] * across).astype(np.float32)
    return np.asarray(cv2.blendLinear(cover, frame, weight, 1 - weight), np.uint8)
