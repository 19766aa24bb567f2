"""The `Tracker` protocol, for any tracker whose logic is written as routines."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from itertools import islice
from typing import Protocol

from keepsight.boxes import Box, Pixels
from keepsight.results import Search
from keepsight.runtime.engine import Engine, Row
from keepsight.trackers.routines import Frame, Routine, run_together
from keepsight.trackers.states import Arrays, Layout, dump_state, load_state
from keepsight.tracking.base import Job, ModelInfo, TargetResult


class Method(Protocol):
    """One way to search."""

    def open(self, frame: Frame, box: Box) -> Routine[TargetResult]:
        """Start on a target."""

    def follow(self, frame: Frame, state: Row, gap: float) -> Routine[TargetResult]:
        """Find it in a later frame, `gap` usual intervals after the last."""


class EngineTracker(ABC):
    """Follows targets with one engine. A state is a mapping of named arrays."""

    on_host: Collection[str]
    """The arrays that Python reads. The others only ever go into graphs, and stay on the device."""

    def __init__(
        self,
        engine: Engine,
        info: ModelInfo,
        searches: Mapping[Search, Method],
        layouts: Sequence[Layout],
    ) -> None:
        self.engine, self.info, self.searches = engine, info, searches
        self._layouts = layouts

    def prepare(self, pixels: Pixels) -> Frame:
        """Upload the frame."""
        return Frame(self.engine.upload(pixels))

    def prepare_jpeg(self, data: bytes) -> Frame | None:
        """See `Tracker.prepare_jpeg`."""
        pixels = self.engine.decode_jpeg(data)
        return None if pixels is None else Frame(pixels)

    def step(self, jobs: Sequence[Job]) -> list[list[TargetResult]]:
        """See `Tracker.step`."""
        routines: list[tuple[Frame, Routine[TargetResult]]] = []
        for job in jobs:
            frame, method = job.picture, self.searches[job.search]
            routines += [(frame, method.follow(frame, state, job.gap)) for state in job.follow]
            routines += [(frame, method.open(frame, box)) for box in job.open]
        sightings = iter(run_together(self.engine, routines))
        return [list(islice(sightings, len(job.follow) + len(job.open))) for job in jobs]

    def is_stateless(self, search: Search) -> bool:
        """Only full-frame search takes each frame on its own."""
        return search == "full"

    def dump(self, state: Row) -> bytes:
        """See `Tracker.dump`."""
        arrays = {name: self.engine.download(value) for name, value in state.items()}
        return dump_state(arrays, self.info.weights)

    def load(self, data: bytes) -> Row:
        """See `Tracker.load`."""
        arrays = load_state(data, self.info.weights, self._layouts, self._from_format_1)
        self._check(arrays)
        upload = self.engine.upload
        return {name: a if name in self.on_host else upload(a) for name, a in arrays.items()}

    def _from_format_1(self, arrays: Arrays) -> Arrays:
        return arrays

    @abstractmethod
    def _check(self, arrays: Arrays) -> None:
        """Raises `InvalidInputError` for values that tracking cannot have produced."""
