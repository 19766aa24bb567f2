import asyncio
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keepsight.benchmark.load import Link, Load, drive
from keepsight.benchmark.plan import Part, Plan
from keepsight.benchmark.serving import most_streams
from keepsight.benchmark.timing import ROUNDS, Lap, Timing, race, repeated
from keepsight.errors import FullError


class Machine:
    """Work takes its cost in seconds, and three times that during a busy spell."""

    def __init__(self, busy=(0, 0)):
        self.now, self.busy = 0.0, busy

    def turn(self, cost_s, frames=1):
        def work():
            self.now += cost_s * (3 if self.busy[0] <= self.now < self.busy[1] else 1)

        return repeated(work, frames, lambda: self.now)


@given(st.floats(0, 10))
def test_a_busy_spell_does_not_decide_the_ratio(start):
    machine = Machine((start, start + 2))
    timed = race({"ours": machine.turn(0.01), "eager": machine.turn(0.04)}, 10)
    figures = timed["ours"].beside(timed["eager"])
    assert figures["speedup"] == pytest.approx(4)
    assert figures["worst_round"] <= 4.001
    assert machine.now == pytest.approx(10, abs=1)


def test_a_batch_counts_all_its_frames_and_no_time_still_times_a_call():
    [timing] = race({"ours": Machine().turn(0.5, frames=8)}, 0).values()
    assert [lap.frames for lap in timing.laps] == [8] * ROUNDS
    assert timing.figures() == {"fps": 16, "p50_ms": 500, "p99_ms": 500}


def test_the_served_part_gets_twice_the_engines_time_and_a_fixed_part_takes_none():
    plan = Plan(frozenset({Part.ENGINE, Part.SERVED, Part.STARTUP}), 60)
    assert (plan.seconds_for(Part.ENGINE), plan.seconds_for(Part.SERVED)) == (20, 40)


@given(st.integers(0, 300), st.integers(1, 256))
def test_the_search_finds_the_most_streams_from_below(capacity, most):
    tried = []

    def p99_ms(count):
        tried.append(count)
        return 50 if count <= capacity else math.inf

    found = most_streams(p99_ms, 50, most)
    assert 0.95 * min(capacity, most) <= found["streams"] <= min(capacity, most)
    assert found["p99_ms"] == (50 if capacity else None)
    assert (found["missed_at"] is None) == (capacity >= most)
    assert len(set(tried)) == len(tried) <= 14


class InstantLoop(asyncio.SelectorEventLoop):
    """Moves its clock on instead of waiting."""

    def __init__(self):
        super().__init__()
        self.now, select = 0.0, self._selector.select

        def jump(timeout):
            self.now += timeout
            return select(0)

        self._selector.select = jump

    def time(self):
        return self.now


def stream(load, seconds, cost_s):
    """The lap and the deepest queue, from a server that takes `cost_s(number)` over a frame."""
    queue, depths = asyncio.Queue(), []

    async def send(number):
        queue.put_nowait(number)

    async def receive():
        await asyncio.sleep(cost_s(await queue.get()))
        depths.append(queue.qsize() + 1)

    with asyncio.Runner(loop_factory=InstantLoop) as runner:
        lap = runner.run(drive(Link(send, receive), load, seconds, clock=runner.get_loop().time))
    return lap, max(depths)


@pytest.mark.parametrize("in_flight", [1, 32])
def test_a_stall_is_charged_to_every_frame_that_fell_due_in_it(in_flight):
    load = Load(fps=10, in_flight=in_flight)
    lap, _ = stream(load, 10, lambda number: 1.05 if number == 20 else 0)
    assert lap.frames == len(lap.latencies_s) == 100
    late = [latency for latency in lap.latencies_s if latency > 0.01]
    assert late == pytest.approx([1.05 - index / 10 for index in range(11)])


def test_frames_that_an_overloaded_server_never_answers_count_against_it():
    lap, _ = stream(Load(fps=10, in_flight=4, patience_s=1.1), 5, lambda _: 0.25)
    assert (lap.frames, len(lap.latencies_s)) == (24, 50)
    assert Timing([lap]).latency_ms(99) == math.inf


def test_a_full_server_fails_a_paced_trial_and_stops_any_other():
    def refuse_the_third(number):
        if number == 3:
            raise FullError("full")
        return 0

    lap, _ = stream(Load(fps=10), 1, refuse_the_third)
    assert (lap.frames, lap.latencies_s[2:]) == (2, [math.inf] * 8)
    with pytest.raises(FullError):
        stream(Load(), 1, refuse_the_third)


@pytest.mark.parametrize("in_flight", [1, 4])
def test_an_unpaced_stream_keeps_its_frames_in_flight(in_flight):
    lap, deepest = stream(Load(in_flight=in_flight), 10, lambda _: 0.125)
    assert deepest == in_flight
    assert Timing([lap]).rate == pytest.approx(8)
    assert Timing([lap]).latency_ms(50) == pytest.approx(125 * in_flight)


def test_percentiles_are_latencies_that_happened():
    timing = Timing([Lap(100, 1, [0.001] * 98 + [0.5, math.inf])])
    assert (timing.latency_ms(50), timing.latency_ms(99)) == (1, 500)
