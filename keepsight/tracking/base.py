"""What the server asks of a tracker. Imports no torch."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from keepsight.boxes import Box, Pixels
from keepsight.results import Search

TargetState = Any
"""All that a tracker knows of one target: a bounded value that is never changed in place.

It holds positions as shares of the frame, so it serves any resolution of the same shape.
"""

Picture = Any
"""A frame in the form that `Tracker.prepare` gave it."""


@dataclass(frozen=True)
class ModelInfo:
    """What is really being served."""

    name: str
    weights: str
    """The SHA-256 of the weights file. A target's state means nothing under other weights."""
    runtime: str
    precision: str
    device: str
    max_batch: int
    """The most jobs worth giving to one `step`."""
    notice: str
    """Where the weights came from, and on what terms."""


@dataclass(frozen=True, slots=True)
class Job:
    """One frame of one session."""

    picture: Picture
    search: Search
    follow: Sequence[TargetState] = ()
    """Targets to look for, all opened under this `search`."""
    open: Sequence[Box] = ()
    """Targets to start on this frame. The boxes lie within it."""
    gap: float = 1.0
    """The time since the session's last applied frame, in its usual frame intervals."""


class TargetResult(NamedTuple):
    """One target after one frame."""

    state: TargetState
    box: Box | None
    """Clipped to the frame, or `None` when the target is lost."""
    score: float


class Tracker(Protocol):
    """Shared, read-only weights behind a step function. It keeps nothing about any target."""

    @property
    def info(self) -> ModelInfo:
        """What this is."""

    @property
    def searches(self) -> Collection[Search]:
        """The ways in which it can search. `auto` is always one."""

    def prepare(self, pixels: Pixels) -> Picture:
        """Do a frame's share of the work that needs no batch. Any thread may call this."""

    def prepare_jpeg(self, data: bytes) -> Picture | None:
        """The same from an image file, if a GPU decodes it; the frame then has the header's size.

        `None` leaves the file, good or bad, to the caller. Calls from several threads form a batch.
        """

    def step(self, jobs: Sequence[Job]) -> list[list[TargetResult]]:
        """For each job, a sighting per followed target and then one per opened box.

        One thread calls this at a time. It raises `EngineError` if the batch failed.
        """

    def is_stateless(self, search: Search) -> bool:
        """Whether following leaves a state as it was, so one stream's frames may share a batch."""

    def dump(self, state: TargetState) -> bytes:
        """A state as versioned bytes, under 1 MB. Any thread may call this."""

    def load(self, data: bytes) -> TargetState:
        """The state that `dump` wrote. Bytes that are not one raise `InvalidInputError`."""


def usual_search(tracker: Tracker, configured: Search) -> Search:
    """What a session gets if it names no search. One setting covers all of a server's models."""
    return configured if configured in tracker.searches else "auto"
