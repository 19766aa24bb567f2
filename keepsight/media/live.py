"""Cameras and streams: read all the time, so that the frame on offer is always the newest."""

import logging
import re
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from typing import cast

import cv2

from keepsight.boxes import Pixels
from keepsight.errors import InvalidInputError
from keepsight.media.video import Video

logger = logging.getLogger(__name__)

Pending = Callable[[], Pixels]
"""A frame whose conversion to RGB is put off, as it may be dropped."""

Loader = Callable[[], Generator[Pending]]
"""Connects, and gives frames until the connection ends."""

_SILENCE_S = 10.0
_FIRST_RETRY_S, _LAST_RETRY_S = 0.25, 4.0


def open_address(address: str) -> Video:
    """Connect to a stream. Messages name it without its password or query."""
    name = re.sub(r"(?<=://).*@|\?[^@]*$", "", address)
    # TCP, as UDP loses packets under load. A short probe, as what it reads arrives late.
    options = {"rtsp_transport": "tcp", "analyzeduration": "500000"}
    return Video(address, name, options, _SILENCE_S)


def stream_feed(address: str, connected: Video) -> Loader:
    """The frames of a stream, first through the connection that is already open."""
    unused = [connected]

    def feed() -> Generator[Pending]:
        with closing(unused.pop() if unused else open_address(address)) as video:
            for frame in video.decode(live=True):
                yield partial(video.upright, frame)

    return feed


def camera_feed(camera: str) -> Loader:
    """The frames of a camera, given by its number or its device's path."""

    def feed() -> Generator[Pending]:
        capture = cv2.VideoCapture(int(camera) if camera.isdecimal() else camera)
        try:
            if not capture.isOpened():
                raise InvalidInputError(f"cannot open camera {camera}; is it there, and free?")
            while (read := capture.read())[0]:
                yield cast(Pending, partial(cv2.cvtColor, read[1], cv2.COLOR_BGR2RGB))
        finally:
            capture.release()

    return feed


class Newest:
    """Keeps a feed's last frame. A feed that has once given a frame is reconnected for ever."""

    def __init__(self, feed: Loader, name: str) -> None:
        self.name = name
        self._latest: tuple[Pending, int, float] | None = None
        self._failure: Exception | None = None
        self._arrived = threading.Event()
        self._closed = threading.Event()
        self._reader = threading.Thread(target=self._read, args=(feed,), name="live", daemon=True)
        self._reader.start()

    def frames(self, stop: threading.Event) -> Iterator[tuple[Pixels, int, float]]:
        """The newest frame each time, with its number and arrival time, both from the first."""
        first, last = None, None
        while not stop.is_set():
            if not self._arrived.wait(0.1):
                continue
            self._arrived.clear()
            if self._failure:
                raise self._failure
            if (latest := self._latest) and latest is not last:
                first, last = first or latest, latest
                yield latest[0](), latest[1] - first[1], latest[2] - first[2]

    def close(self) -> None:
        """Stop reading. A silent connection is not waited for: it ends when it times out."""
        self._closed.set()
        self._reader.join(1)

    def _read(self, feed: Loader) -> None:
        try:
            self._reconnect_until_closed(feed)
        except Exception as error:
            self._failure = error
            self._arrived.set()

    def _reconnect_until_closed(self, feed: Loader) -> None:
        number, wait_s = 0, 0.0
        while not self._closed.wait(wait_s):
            cause = f"{self.name} ended"
            try:
                with closing(feed()) as frames:
                    for frame in frames:
                        if self._closed.is_set():
                            return
                        if wait_s:
                            logger.warning("%s is back", self.name)
                        self._latest = frame, number, time.perf_counter()
                        self._arrived.set()
                        number, wait_s = number + 1, 0.0
            except InvalidInputError as error:
                cause = str(error)
            if not number:
                raise InvalidInputError(cause)
            if not wait_s:
                logger.warning("%s; reconnecting", cause)
            wait_s = min(2 * wait_s or _FIRST_RETRY_S, _LAST_RETRY_S)
