"""The parts that need no server, and so run on a machine with no web framework and no PyAV."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle

from keepsight.benchmark.footage import clip, decode
from keepsight.benchmark.plan import Figures, Part, Plan, Table
from keepsight.benchmark.subject import Follower, Subject, recording
from keepsight.benchmark.timing import Turn, race, repeated
from keepsight.tracking.tracker import EngineTracker

MANY_TARGETS = 8


def by_batch(subject: Subject, plan: Plan) -> Iterator[Table]:
    """The graphs alone, and the tracker's whole step, at each batch size that is served."""
    sizes = subject.ours.engine.batch_sizes
    rows: list[Figures] = []
    for name, work in (("graphs", _graphs), ("step", _step)):
        for size in sizes:
            turns = {
                "ours": work(subject, subject.ours, size),
                "eager": work(subject, subject.eager, size),
            }
            timed = race(turns, plan.seconds_for(Part.ENGINE) / 2 / len(sizes))
            rows.append({"work": name, "batch": size, **timed["ours"].beside(timed["eager"])})
    yield Table("engine", "Engine, by batch size (a step takes decoded 720p frames to boxes)", rows)


def by_targets(subject: Subject, plan: Plan) -> Iterator[Table]:
    """What further targets on one frame cost."""
    counts = 1, MANY_TARGETS
    turns = {
        (name, count): _step(subject, contender, 1, count)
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
        "follow": _step(subject, subject.ours, 1),
    }
    timed = race(turns, plan.seconds_for(Part.OPEN))
    rate = timed["open"].rate
    row: Figures = {"open_ms": 1000 / rate, "cost": timed["follow"].rate / rate}
    yield Table("open", "Opening a target on a decoded 720p frame (cost is in frames)", [row])


def _step(subject: Subject, contender: EngineTracker, batch: int, targets: int = 1) -> Turn:
    return repeated(_stepper(subject, contender, batch, targets), batch, period=subject.period)


def _stepper(
    subject: Subject, contender: EngineTracker, batch: int, targets: int
) -> Callable[[], object]:
    jpegs, boxes = clip("720p", targets)
    frames = [decode(jpeg) for jpeg in jpegs]
    follower, coming = Follower(contender, subject.settings.search, frames[0], boxes), cycle(frames)
    return lambda: follower.follow(*[next(coming)] * batch)


def _graphs(subject: Subject, contender: EngineTracker, batch: int) -> Turn:
    """Replay the engine calls of a few steps, whichever they are, on inputs that are in place."""
    engine, step, steps = contender.engine, _stepper(subject, contender, batch, 1), []
    for _ in range(subject.period):
        with recording(engine) as calls:
            step()
        steps.append(calls)
    coming = cycle(steps)

    def replay() -> None:
        with engine.step():
            for call in next(coming):
                engine.run(call.graph, call.inputs, call.read, call.keep)

    return repeated(replay, batch, period=subject.period)
