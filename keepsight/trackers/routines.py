"""Lets each target's logic be written as if it ran alone, while its graph calls share batches.

A routine is a generator that yields the calls it needs and is sent their outputs.
"""

from collections import defaultdict
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from keepsight.runtime.engine import Crop, Engine, Row, Value

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Frame:
    """An uploaded frame."""

    pixels: Value
    seen: dict["Look", Row] = field(default_factory=dict)
    """What has been computed from it, for all its targets to share."""

    @property
    def width(self) -> int:
        """In pixels."""
        return int(self.pixels.shape[1])

    @property
    def height(self) -> int:
        """In pixels."""
        return int(self.pixels.shape[0])


class Call(NamedTuple):
    """Run a graph on one row, as `Engine.run` does."""

    graph: str
    inputs: Row
    read: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()


class Look(NamedTuple):
    """Run a graph on a crop of the frame. Targets that ask for the same one share it."""

    graph: str
    crop: Crop
    keep: tuple[str, ...]


Routine = Generator[Call | Look, Row, T]


def run_together(engine: Engine, routines: Sequence[tuple[Frame, Routine[T]]]) -> list[T]:
    """Run routines to their ends, in rounds, with one batch per graph in each round."""
    results: dict[int, T] = {}
    waiting: dict[int, Call | Look] = {}

    def advance(index: int, outputs: Row | None) -> None:
        frame, routine = routines[index]
        try:
            request = next(routine) if outputs is None else routine.send(outputs)
            while isinstance(request, Look) and request in frame.seen:
                request = routine.send(frame.seen[request])
            waiting[index] = request
        except StopIteration as end:
            results[index] = end.value

    for index in range(len(routines)):
        advance(index, None)
    while waiting:
        groups: dict[tuple[str, tuple[str, ...], tuple[str, ...]], dict[object, Row]]
        groups = defaultdict(dict)
        asked = dict(waiting)
        waiting.clear()
        for index, request in asked.items():
            frame = routines[index][0]
            if isinstance(request, Call):
                groups[request.graph, request.read, request.keep][index] = request.inputs
            elif (frame, request) not in (rows := groups[request.graph, (), request.keep]):
                rows[frame, request] = {"image": engine.crop(frame.pixels, request.crop)}
        answers: dict[object, Row] = {}
        for (graph, read, keep), rows in groups.items():
            answers.update(zip(rows, engine.run(graph, [*rows.values()], read, keep), strict=True))
        for index, request in asked.items():
            frame = routines[index][0]
            if isinstance(request, Look):
                frame.seen[request] = answers[index] = answers[frame, request]
            advance(index, answers[index])
    return [results[index] for index in range(len(routines))]
