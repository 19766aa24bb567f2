"""More trials from the same footage: each sequence from several frames, forwards and backwards."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from tempfile import TemporaryFile

import numpy as np

from keepsight.boxes import Pixels
from keepsight.datasets.sequences import LabelledSequence


@dataclass(frozen=True)
class Trial(LabelledSequence):
    """Some of a sequence's frames, in either order."""

    whole: LabelledSequence
    numbers: range

    def frames(self) -> Iterator[Pixels]:
        """See `LabelledSequence.frames`."""
        low, high = sorted((self.numbers[0], self.numbers[-1]))
        if isinstance(self.source, list):
            files = [self.source[number] for number in self.numbers]
            yield from LabelledSequence(self.name, files, self.truth).frames()
        elif self.numbers.step > 0:
            yield from islice(self.whole.frames(), low, high + 1)
        else:
            # A video decodes only forwards, and may not fit in memory.
            with TemporaryFile() as file:
                places = []
                for frame in islice(self.whole.frames(), low, high + 1):
                    places.append(file.tell())
                    np.save(file, frame)
                for place in reversed(places):
                    file.seek(place)
                    yield np.load(file)

    def size(self) -> tuple[int, int]:
        """See `LabelledSequence.size`."""
        return self.whole.size()


def trials(sequence: LabelledSequence, starts: int, limit: int | None) -> Iterator[Trial]:
    """From `starts` labelled frames, spread from first to last, for up to `limit` frames."""
    labelled = np.flatnonzero(~np.isnan(sequence.truth[:, 0]))
    chosen = labelled[np.linspace(0, len(labelled) - 1, starts).round().astype(int)]
    for start in dict.fromkeys(chosen.tolist()):
        for way, numbers in (("f", range(start, len(sequence.truth))), ("b", range(start, -1, -1))):
            if len(numbers := numbers[:limit]) > 1:
                name = f"{sequence.name}.{start}{way}"
                yield Trial(name, sequence.source, sequence.truth[numbers], sequence, numbers)
