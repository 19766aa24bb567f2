"""The parts that need no server, and so run on a machine with no web framework and no PyAV."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import cycle

from keepsight.benchmark.footage import clip, decode
from keepsight.benchmark.plan import Figures, Part, Plan, Table
from keepsight.benchmark.subject import Follower, Subject
from keepsight.benchmark.timing import race, repeated
from keepsight.results import Search
from keepsight.runtime.engine import Row
from keepsight.trackers.on_engine import EngineTracker

MANY_TARGETS = 8


def by_batch(subject: Subject, plan: Plan) -> Iterator[Table]:
    """The graphs alone, and the tracker's whole step, at each batch size that is served."""
    search, sizes = subject.settings.search, subject.ours.engine.batch_sizes
    rows: list[Figures] = []
    for name, work in (("graphs", _graphs), ("step", _step)):
        for size in sizes:
            turns = {
                "ours": repeated(work(subject.ours, search, size), size),
                "eager": repeated(work(subject.eager, search, size), size),
            }
            timed = race(turns, plan.seconds_for(Part.ENGINE) / 2 / len(sizes))
            rows.append({"work": name, "batch": size, **timed["ours"].beside(timed["eager"])})
    yield Table("engine", "Engine, by batch size (a step takes decoded 720p frames to boxes)", rows)


def by_targets(subject: Subject, plan: Plan) -> Iterator[Table]:
    """What further targets on one frame cost."""
    counts = 1, MANY_TARGETS
    turns = {
        (name, count): repeated(_step(contender, subject.settings.search, 1, count))
        for name, contender in (("ours", subject.ours), ("eager", subject.eager))
        for count in counts
    }
    timed = race(turns, plan.seconds_for(Part.TARGETS))
    rows: list[Figures] = [
        {
            "targets": count,
            "cost": timed["ours", 1].rate / timed["ours", count].rate,
            **timed["ours", count].beside(timed["eager", count]),
        }
        for count in counts
    ]
    yield Table("targets", "Targets on one decoded 720p frame (cost is against one)", rows)


def opening(subject: Subject, plan: Plan) -> Iterator[Table]:
    """What it costs to start on a target."""
    search, (jpegs, boxes) = subject.settings.search, clip("720p", 1)
    turns = {
        "open": repeated(partial(Follower, subject.ours, search, decode(jpegs[0]), boxes)),
        "follow": repeated(_step(subject.ours, search, 1)),
    }
    timed = race(turns, plan.seconds_for(Part.OPEN))
    rate = timed["open"].rate
    row: Figures = {"open_ms": 1000 / rate, "cost": timed["follow"].rate / rate}
    yield Table("open", "Opening a target on a decoded 720p frame (cost is in frames)", [row])


def _step(
    contender: EngineTracker, search: Search, batch: int, targets: int = 1
) -> Callable[[], None]:
    jpegs, boxes = clip("720p", targets)
    frames = [decode(jpeg) for jpeg in jpegs]
    follower, coming = Follower(contender, search, frames[0], boxes), cycle(frames)
    return lambda: follower.follow(*(next(coming) for _ in range(batch)))


def _graphs(contender: EngineTracker, search: Search, batch: int) -> Callable[[], None]:
    """Replay the engine calls of one step, whichever they are, on inputs that are in place."""
    engine, step = contender.engine, _step(contender, search, batch)
    run, calls = engine.run, []

    def record(
        graph: str, rows: Sequence[Row], read: Collection[str], keep: Collection[str] = ()
    ) -> list[Row]:
        calls.append(partial(run, graph, rows, read, keep))
        return run(graph, rows, read, keep)

    vars(engine)["run"] = record
    try:
        step()
    finally:
        del vars(engine)["run"]

    def replay() -> None:
        # A step's last call reads its result, and so waits for the device.
        for call in calls:
            call()

    return replay
