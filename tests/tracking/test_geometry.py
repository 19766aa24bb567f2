import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from keepsight.runtime.crops import Picture
from keepsight.tracking.geometry import denormalize, normalize, whole_frames, windows
from keepsight.tracking.memory import Memory

sides = st.integers(1, 4096)
sizes = st.lists(st.tuples(sides, sides), min_size=1, max_size=5).map(lambda s: np.array(s, float))
CANVAS = (400, 666)


def assert_fits(crops, size):
    for part, limit in ((crops.source, size), (crops.target, crops.canvas[::-1])):
        assert (part == part.round()).all()
        assert (part >= (0, 0, 1, 1)).all()
        assert (part[:, :2] + part[:, 2:] <= limit).all()


@given(sizes)
def test_the_whole_frame_fills_the_canvas_one_way(size):
    crops = whole_frames([], np.arange(len(size)), size, CANVAS)
    assert_fits(crops, size)
    assert (crops.source[:, 2:] == size).all()
    assert (crops.target[:, 2:] >= (665, 399)).any(1).all()


@given(sizes, st.floats(-0.5, 1.5), st.floats(-0.5, 1.5), st.floats(0.01, 15))
def test_a_window_is_in_the_frame_and_boxes_survive_the_round_trips(size, x, y, zoom):
    count, limit = len(size), np.tile(size, 2)
    crops = windows([], np.arange(count), size, size * (x, y), np.full(count, zoom), (224, 224))
    assert_fits(crops, size)
    corners = np.array([[3.0, 4.5, 80.0, 91.25]] * count)
    np.testing.assert_allclose(crops.to_frame(crops.to_canvas(corners)), corners, atol=1e-6)
    np.testing.assert_allclose(denormalize(normalize(corners, limit), limit), corners, atol=1e-6)


@given(st.integers(0, 560), st.integers(0, 400), st.floats(0.3, 2.5))
def test_a_box_on_the_canvas_covers_the_pixels_that_were_cut(x, y, zoom):
    frame = np.zeros((480, 640, 3), np.uint8)
    frame[y : y + 40, x : x + 60] = 255
    place = np.array([[640.0, 480]]), np.array([[x + 30, y + 20]]), np.array([zoom])
    crops = windows([Picture(frame, 640, 480)], np.zeros(1, int), *place, (224, 224))
    [canvas] = crops.draw(np.full((1, 224, 224, 3), 255, np.uint8))
    rows, columns = np.nonzero(canvas[..., 0] > 127)
    seen = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
    np.testing.assert_allclose(
        [seen], crops.to_canvas(np.array([[x, y, x + 60, y + 40]])), atol=0.75
    )


@given(st.integers(1, 4), st.integers(1, 9), st.integers(1, 9), st.integers(2, 6))
def test_the_memory_fills_every_later_place_and_never_a_first_one(first, recent, older, every):
    places = Memory(first, recent, older, every, (1, 1), (1, 1)).place(np.arange(200.0))
    assert set(places) == set(range(first, first + recent + older))
