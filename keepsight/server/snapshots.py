"""A session as versioned bytes, from which any worker that serves its model can resume it."""

from collections import deque
from collections.abc import Mapping
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from keepsight.errors import InvalidInputError, UnknownSessionError
from keepsight.results import Delivery, Result, Search
from keepsight.server.session import Session
from keepsight.settings import Settings
from keepsight.tracking.base import LastSeen, Tracker


class _Snapshot(BaseModel):
    model_config = ConfigDict(extra="forbid", ser_json_bytes="base64", val_json_bytes="base64")

    version: Literal[1]
    model: str
    weights: str
    search: Search
    delivery: Delivery
    targets: dict[int, bytes]
    next_target: int
    aspect: float | None
    time_s: float | None
    intervals_s: list[float]
    results: list[Result]


def dump(session: Session) -> bytes:
    """The snapshot of a session that nothing is changing: see `Session.copy`."""
    tracker = session.tracker
    snapshot = _Snapshot(
        version=1,
        model=tracker.info.name,
        weights=tracker.info.weights,
        search=session.search,
        delivery=session.delivery,
        targets={target: tracker.dump(state) for target, state in session.targets.items()},
        next_target=session.next_target,
        aspect=session.aspect,
        time_s=session.time_s,
        intervals_s=list(session.intervals_s),
        results=list(session.results),
    )
    return snapshot.model_dump_json().encode()


def load(id: str, data: bytes, trackers: Mapping[str, Tracker], settings: Settings) -> Session:
    """The session in a snapshot."""
    try:
        snapshot = _Snapshot.model_validate_json(data)
        tracker = trackers.get(snapshot.model)
        if tracker is None:
            raise UnknownSessionError(
                f"the session was opened on {snapshot.model}, which this server does not serve; "
                "open a new one"
            )
        seen = {
            target.id: LastSeen(target.box, (last.width, last.height))
            for last in snapshot.results[-1:]
            for target in last.targets
            if target.box
        }
        targets = {each: tracker.load(s, seen.get(each)) for each, s in snapshot.targets.items()}
    except (ValidationError, InvalidInputError):
        raise UnknownSessionError(
            "the session's snapshot is damaged or from another version; open a new one"
        ) from None
    session = Session(id, tracker, snapshot.search, snapshot.delivery, settings, targets)
    session.next_target, session.aspect = snapshot.next_target, snapshot.aspect
    session.time_s, session.results = snapshot.time_s, deque(snapshot.results)
    session.intervals_s.extend(snapshot.intervals_s)
    return session
