"""The one interface for running a model's graphs. Imports no torch."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from keepsight.boxes import Pixels
from keepsight.errors import EngineError

Value = Any
"""One row of a tensor: a NumPy array, or whatever the engine keeps on its device. Read-only."""

Row = Mapping[str, Value]

Batch = tuple[int, Sequence[Row]]
"""A size that graphs are built for, and at most that many rows."""


class Rectangle(NamedTuple):
    """Whole pixels."""

    x: int
    y: int
    w: int
    h: int

    @property
    def slices(self) -> tuple[slice, slice]:
        """The rows and columns that it covers."""
        return slice(self.y, self.y + self.h), slice(self.x, self.x + self.w)


class Crop(NamedTuple):
    """Resize `source` of a frame, bilinearly, into `target` of a black canvas."""

    source: Rectangle
    target: Rectangle
    canvas: tuple[int, int]
    """Height and width."""
    smooth: bool = False
    """Average the source's pixels instead, because it shrinks a lot."""

    def of(self, frame: Pixels) -> Pixels:
        """The canvas, drawn on the host."""
        canvas: Pixels = np.zeros((*self.canvas, 3), np.uint8)
        canvas[self.target.slices] = cv2.resize(
            frame[self.source.slices],
            self.target[2:],
            interpolation=cv2.INTER_AREA if self.smooth else cv2.INTER_LINEAR,
        )
        return canvas


class Engine(ABC):
    """Named graphs with static shapes, each built for the same few batch sizes.

    The defaults here suit an engine whose values are NumPy arrays.
    """

    def __init__(self, batch_sizes: Collection[int]) -> None:
        self.batch_sizes = sorted(batch_sizes)

    @property
    def max_batch(self) -> int:
        """The most rows that gain from being run together."""
        return self.batch_sizes[-1]

    def run(
        self, graph: str, rows: Sequence[Row], read: Collection[str], keep: Collection[str] = ()
    ) -> list[Row]:
        """Each row's outputs: those in `read` as NumPy arrays, those in `keep` left on the device.

        Raises `EngineError` rather than return anything that is not finite.
        """
        most = self.batch_sizes[-1]
        parts = (rows[start : start + most] for start in range(0, len(rows), most))
        batches = [
            (next(size for size in self.batch_sizes if size >= len(part)), part) for part in parts
        ]
        try:
            return self._run_batches(graph, batches, read, keep)
        except RuntimeError as error:
            raise EngineError(f"graph {graph} failed: {error}") from error

    def _run_batches(
        self, graph: str, batches: Sequence[Batch], read: Collection[str], keep: Collection[str]
    ) -> list[Row]:
        return [row for batch in batches for row in self._run_batch(graph, *batch, read, keep)]

    @abstractmethod
    def _run_batch(
        self,
        graph: str,
        size: int,
        rows: Sequence[Row],
        read: Collection[str],
        keep: Collection[str],
    ) -> list[Row]:
        """Run the graph that was built for `size` rows on that many or fewer."""

    def upload(self, array: NDArray[Any]) -> Value:
        """Put an array on the device. Any thread may call this."""
        return array

    def decode_jpeg(self, data: bytes) -> Value | None:
        """An uploaded frame, if the device decodes this file. Any thread may call this."""
        return None

    def download(self, value: Value) -> NDArray[Any]:
        """Bring a value back from the device. Any thread may call this."""
        return np.asarray(value)

    def crop(self, frame: Value, crop: Crop) -> Value:
        """Cut a graph's input image from an uploaded frame."""
        return crop.of(frame)


def stack_rows(rows: Sequence[Row], size: int) -> dict[str, NDArray[Any]]:
    """Host rows as a batch of `size`, filled up with the last row."""
    if size == 1:
        return {name: value[None] for name, value in rows[0].items()}
    filled = [*rows, *[rows[-1]] * (size - len(rows))]
    return {name: np.stack([row[name] for row in filled]) for name in rows[0]}


def split_rows(graph: str, batch: Mapping[str, NDArray[Any]], count: int) -> list[Row]:
    """Copies of the first `count` rows of a host batch, which must be finite."""
    for name, array in batch.items():
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise EngineError(f"graph {graph} gave NaN or infinity in {name}")
    return [{name: np.array(array[row]) for name, array in batch.items()} for row in range(count)]
