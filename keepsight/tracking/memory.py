"""Which samples an online filter keeps, and how much each counts."""

from typing import NamedTuple

import numpy as np

from keepsight.boxes import Floats

_FIRST_WEIGHT = 0.25


class Memory(NamedTuple):
    """Slots for views of the first frame, which stay; for recent frames; and for older ones."""

    first: int
    recent: int
    older: int
    older_every: int

    def slot(self, count: int) -> int:
        """Where a later frame goes, when `count` have been kept before it."""
        era, within = divmod(count, self.older_every)
        return self.first + (
            (count - era - 1) % self.recent if within else self.recent + era % self.older
        )

    def weights(self, boxes: Floats) -> Floats:
        """Each slot's share. An empty one, whose box is all zeros, has none."""
        weights = boxes.any(1).astype(np.float32)
        first, later = np.split(weights, [self.first])
        first *= max(1, _FIRST_WEIGHT / (1 - _FIRST_WEIGHT) * later.sum() / self.first)
        return np.asarray(weights / weights.sum())
