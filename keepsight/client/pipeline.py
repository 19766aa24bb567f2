"""A source through a session."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

from keepsight.boxes import Box, Pixels
from keepsight.client.sync import Session
from keepsight.media.sources import Source, SourceFrame
from keepsight.results import Result


def follow(
    session: Session, source: Source, boxes: Sequence[Box], stop: threading.Event
) -> Iterator[tuple[SourceFrame, Result]]:
    """Each tracked frame with its result, which is numbered as the source numbers it.

    When `stop` is set or the source fails, the frames already sent still come back first.
    """
    return _newest(session, source, boxes) if source.live else _every(session, source, boxes, stop)


def _newest(
    session: Session, source: Source, boxes: Sequence[Box]
) -> Iterator[tuple[SourceFrame, Result]]:
    # One at a time: a frame that waited behind another would no longer be the newest.
    expected = 0
    for frame in source.frames:
        result = session.track(frame.pixels, boxes=boxes, time_s=frame.time_s)
        yield frame, replace(result, frame=frame.number, dropped=frame.number - expected)
        boxes, expected = (), frame.number + 1


def _every(
    session: Session, source: Source, boxes: Sequence[Box], stop: threading.Event
) -> Iterator[tuple[SourceFrame, Result]]:
    sent: deque[SourceFrame] = deque()

    def feed() -> Iterator[tuple[Pixels, float | None]]:
        for frame in source.frames:
            sent.append(frame)
            yield frame.pixels, frame.time_s
            if stop.is_set():
                return

    for result in session.stream(feed(), boxes):
        frame = sent.popleft()
        yield frame, replace(result, frame=frame.number)
