"""The model that is timed: on its engine, and in eager PyTorch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import cycle

from keepsight.benchmark.footage import clip, decode
from keepsight.boxes import Box, Pixels
from keepsight.models.loading import load_tracker, make_tracker
from keepsight.models.registry import BUNDLED, Model, find_model
from keepsight.results import Search
from keepsight.settings import Settings
from keepsight.trackers.on_engine import EngineTracker
from keepsight.tracking.base import Job, ModelInfo, Tracker, usual_search


@dataclass(frozen=True)
class Subject:
    """One model on one runtime."""

    settings: Settings
    """What a server needs to serve the same."""
    ours: EngineTracker
    make_eager: Callable[[], EngineTracker]
    """Can be sent to another process."""

    @cached_property
    def eager(self) -> EngineTracker:
        """The baseline."""
        return self.make_eager()


def open_subject(name: str, settings: Settings) -> Subject:
    """The model, with seeded weights if it has no others."""
    weights = settings.weights
    if weights is None and not (BUNDLED / f"{name}.safetensors").exists():
        from keepsight.benchmark.networks import write_seeded_weights

        weights = settings.cache_dir / "bench" / f"{name}.safetensors"
        write_seeded_weights(name, weights)
    model = find_model(name, weights)
    ours = load_tracker(model, settings)
    info, search = ours.info, usual_search(ours, settings.search)
    # What `auto` chose, or the server would first try again whatever failed here.
    chosen = {"runtime": info.runtime, "precision": info.precision, "search": search}
    settings = settings.model_copy(update={"model": (name,), "weights": weights, **chosen})
    return Subject(settings, ours, partial(_eager, model, info, settings))


def _eager(model: Model, info: ModelInfo, settings: Settings) -> EngineTracker:
    from keepsight.benchmark.networks import eager_functions
    from keepsight.runtime.eager import EagerEngine

    device = "cpu" if info.runtime == "cpu" else f"cuda:{settings.device}"
    engine = EagerEngine(eager_functions(model, device), [info.max_batch], device)
    return make_tracker(model, engine, info, settings.lost_below)


class Follower:
    """One session with no server round it."""

    def __init__(
        self, tracker: Tracker, search: Search, first: Pixels, boxes: Sequence[Box]
    ) -> None:
        self._tracker, self._search = tracker, search
        [opened] = tracker.step([Job(tracker.prepare(first), search, open=boxes)])
        self._states = [sighting.state for sighting in opened]

    def follow(self, *frames: Pixels) -> None:
        """Track frames in one batch, each from the present state."""
        tracker = self._tracker
        jobs = [Job(tracker.prepare(frame), self._search, self._states) for frame in frames]
        self._states = [sighting.state for sighting in tracker.step(jobs)[-1]]


def whole_job(tracker: Tracker, search: Search, size: str, targets: int) -> Callable[[], None]:
    """A call that takes the clip's next frame from JPEG to boxes."""
    jpegs, boxes = clip(size, targets)
    follower, coming = Follower(tracker, search, decode(jpegs[0]), boxes), cycle(jpegs)
    return lambda: follower.follow(decode(next(coming)))
