"""Timing contenders in turns, so that a busy moment slows them all and decides nothing."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median, median_low
from typing import NamedTuple, TypeVar

import numpy as np

ROUNDS = 5

K = TypeVar("K", bound=Hashable)
Clock = Callable[[], float]


class Lap(NamedTuple):
    """One contender's turn."""

    frames: int
    seconds: float
    latencies_s: Sequence[float]
    """Infinite for a frame that was never answered."""


Turn = Callable[[float], Lap]
"""Works for about that many seconds, and on at least one frame."""


@dataclass(frozen=True)
class Timing:
    """One contender's turns."""

    laps: Sequence[Lap]

    @property
    def rates(self) -> list[float]:
        """Frames per second in each round."""
        return [lap.frames / lap.seconds for lap in self.laps]

    @property
    def rate(self) -> float:
        """Frames per second in the median round."""
        return median(self.rates)

    def latency_ms(self, percentile: float) -> float:
        """The latency that this share of all the calls stayed within."""
        latencies = np.concatenate([lap.latencies_s for lap in self.laps])
        return 1000 * float(np.percentile(latencies, percentile, method="inverted_cdf"))

    def figures(self) -> dict[str, float]:
        """The columns for this alone."""
        return {"fps": self.rate, "p50_ms": self.latency_ms(50), "p99_ms": self.latency_ms(99)}

    def beside(self, eager: "Timing") -> dict[str, float]:
        """The columns for this and its baseline from the same race."""
        rounds = [ours / theirs for ours, theirs in zip(self.rates, eager.rates, strict=True)]
        return {
            **self.figures(),
            "eager_fps": eager.rate,
            "eager_p50_ms": eager.latency_ms(50),
            "speedup": self.rate / eager.rate,
            "worst_round": min(rounds),
        }


def repeated(
    work: Callable[[], object], frames: int = 1, clock: Clock = time.perf_counter, period: int = 1
) -> Turn:
    """A turn of calls to `work`, which does `frames` frames. Its first call is not timed.

    Calls may differ in cost, in a pattern that repeats after `period` of them.
    """
    work()

    def turn(seconds: float) -> Lap:
        times = [clock()]
        while len(times) == 1 or (len(times) - 1) % period or times[-1] - times[0] < seconds:
            work()
            times.append(clock())
        calls = np.diff(times).tolist()
        # Eager PyTorch's threads wait for one another, so a stall that is no fault of its own
        # costs it the most. Counting each period as the median keeps that out of the ratio.
        periods = np.diff(times[::period]).tolist()
        return Lap(frames * len(calls), median_low(periods) * len(periods), calls)

    return turn


def race(turns: Mapping[K, Turn], seconds: float) -> dict[K, Timing]:
    """Share `seconds` equally over several rounds, in an order that reverses each time."""
    laps: dict[K, list[Lap]] = {name: [] for name in turns}
    order = list(turns)
    for _ in range(ROUNDS):
        for name in order:
            laps[name].append(turns[name](seconds / ROUNDS / len(turns)))
        order.reverse()
    return {name: Timing(each) for name, each in laps.items()}
