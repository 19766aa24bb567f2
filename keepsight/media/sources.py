"""Where frames come from: video files, folders of pictures, cameras and streams."""

import re
import threading
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from itertools import islice, starmap
from pathlib import Path
from typing import NamedTuple, TypeVar

from keepsight.boxes import Pixels
from keepsight.errors import InvalidInputError
from keepsight.media.folders import list_pictures, read_picture
from keepsight.media.live import Newest, camera_feed, open_address, stream_feed
from keepsight.media.video import Video

T = TypeVar("T")


class SourceFrame(NamedTuple):
    """One picture of a source."""

    pixels: Pixels
    number: int
    """Its place in the source, from 0. A live source skips the numbers that it dropped."""
    time_s: float | None
    """Seconds since frame 0. Pictures in a folder have none."""


@dataclass(frozen=True)
class Source:
    """Frames, to be read once."""

    frames: Iterator[SourceFrame]
    count: int | None = None
    """How many to expect, if that is known."""
    rate: float | None = None
    live: bool = False
    """Whether each frame is the newest at the time it is asked for."""


def open_source(
    source: str | Path, start: int = 0, stop: threading.Event | None = None
) -> AbstractContextManager[Source]:
    """A video, a folder of pictures, a camera (`0`, `/dev/video0`) or an address (`rtsp://…`).

    The frames begin at number `start`. A live source has no end but the setting of `stop`.
    """
    text, path = str(source), Path(source)
    if "://" in text:
        video = open_address(text)
        if text.startswith("http") and not video.endless:
            return _file(video, start)
        return _live(Newest(stream_feed(text, video), video.name), start, stop)
    if re.fullmatch(r"/dev/(video\d+|v4l/.+)", text) or (text.isdecimal() and not path.exists()):
        return _live(Newest(camera_feed(text), f"camera {text}"), start, stop)
    return _folder(path, start) if path.is_dir() else _file(Video(path, text), start)


@contextmanager
def _file(video: Video, start: int) -> Iterator[Source]:
    with closing(video), closing(read_ahead(video_frames(video, start))) as frames:
        yield Source(frames, video.count and max(video.count - start, 0), video.rate)


@contextmanager
def _folder(folder: Path, start: int) -> Iterator[Source]:
    files = list_pictures(folder)
    if not files:
        raise InvalidInputError(f"{folder} holds no JPEG, PNG, WebP, BMP or TIFF pictures")
    pictures = (SourceFrame(read_picture(files[at]), at, None) for at in range(start, len(files)))
    with closing(read_ahead(_not_empty(pictures, str(folder), start))) as frames:
        yield Source(frames, max(len(files) - start, 0))


@contextmanager
def _live(newest: Newest, start: int, stop: threading.Event | None) -> Iterator[Source]:
    with closing(newest):
        if start:
            raise InvalidInputError(f"{newest.name} is live, so it cannot start at frame {start}")
        yield Source(starmap(SourceFrame, newest.frames(stop or threading.Event())), live=True)


def video_frames(video: Video, start: int = 0) -> Iterator[SourceFrame]:
    """A file's frames from `start` on. Earlier ones are decoded, as a seek would not count them."""
    wanted = islice(enumerate(video.timed()), start, None)
    frames = (
        SourceFrame(video.upright(frame), number, time_s) for number, (frame, time_s) in wanted
    )
    return _not_empty(frames, video.name, start)


def read_ahead(items: Iterator[T], depth: int = 4) -> Generator[T]:
    """The same items, made on another thread so that decoding overlaps tracking."""
    pool = ThreadPoolExecutor(1, "read-ahead")
    try:
        coming = deque(pool.submit(next, items, None) for _ in range(depth))
        while (item := coming.popleft().result()) is not None:
            coming.append(pool.submit(next, items, None))
            yield item
    finally:
        pool.shutdown(cancel_futures=True)


def _not_empty(frames: Iterator[SourceFrame], name: str, start: int) -> Iterator[SourceFrame]:
    first = next(frames, None)
    if first is None:
        raise InvalidInputError(f"{name} has no frame {start}; frames count from 0")
    yield first
    yield from frames
