import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keepsight.errors import EngineError
from keepsight.runtime.eager import EagerEngine
from keepsight.trackers.routines import Call, Frame, Look, run_together
from keepsight.tracking.geometry import whole_frame


def counting_engine(batches):
    def brightness(image):
        batches.append(("brightness", len(image)))
        return {"level": image.float().mean((1, 2))}

    def double(level):
        batches.append(("double", len(level)))
        return {"level": level * 2}

    return EagerEngine({"brightness": brightness, "double": double}, [64])


def doubling(times):
    look = Look("brightness", whole_frame(4, 4, (4, 4)), ("level",))
    yield look
    row = yield look
    for _ in range(times):
        row = yield Call("double", row, read=("level",))
    return row["level"][0]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 4)), min_size=1, max_size=12))
def test_routines_share_batches_and_frames_but_not_results(targets):
    frames = [Frame(np.full((4, 4, 3), level + 1, np.uint8)) for level in range(4)]
    batches = []
    routines = [(frames[level], doubling(times)) for level, times in targets]
    results = run_together(counting_engine(batches), routines)
    assert results == [(level + 1) * 2**times for level, times in targets]
    rounds = (sum(times > done for _, times in targets) for done in range(4))
    assert batches == [
        ("brightness", len({level for level, _ in targets})),
        *(("double", rows) for rows in rounds if rows),
    ]


def test_an_output_that_is_not_finite_is_an_error():
    with pytest.raises(EngineError, match="NaN or infinity in level"):
        counting_engine([]).run("double", [{"level": np.float32([3e38])}], ["level"])
