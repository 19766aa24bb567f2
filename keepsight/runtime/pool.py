"""Targets' large state on the device, addressed by slot.

A slot is written once and freed when nothing refers to it. So a failed step harms no state, and
another thread can read one for a snapshot while the next step runs.
"""

from collections.abc import Callable, Sequence

import torch

from keepsight.runtime.gpu import Gpu

SPARE = 0
"""The slot that a batch's padding is written to."""


class Table:
    """Rows of one type and shape. Only the engine's thread may take slots."""

    def __init__(
        self,
        gpu: Gpu,
        dtype: torch.dtype,
        shape: Sequence[int],
        on_move: Callable[["Table"], None],
    ) -> None:
        self._gpu, self._on_move = gpu, on_move
        self.rows = torch.zeros((1, *shape), dtype=dtype, device=gpu.device)
        self.free: list[int] = []

    def take(self, count: int) -> list["Slot"]:
        """Free slots. If there are too few, the table moves to a larger tensor."""
        if len(self.free) < count:
            before = len(self.rows)
            grown = self.rows.new_zeros((2 * (before + count), *self.rows.shape[1:]))
            grown[:before] = self.rows
            self._gpu.wait()  # Other threads read `rows` on a stream of their own.
            self.rows = grown
            self.free += range(before, len(grown))
            self._on_move(self)
        return [Slot(self) for _ in range(count)]


class Slot:
    """The handle of one row."""

    __slots__ = ("index", "table")

    def __init__(self, table: Table) -> None:
        self.table, self.index = table, table.free.pop()

    def __del__(self) -> None:
        self.table.free.append(self.index)
