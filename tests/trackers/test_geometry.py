import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from keepsight.runtime.eager import EagerEngine
from keepsight.tracking.geometry import to_canvas, to_frame, whole_frame, window

sides = st.integers(1, 4096)
CANVAS = (400, 666)


def assert_fits(crop, width, height):
    for part, (right, bottom) in ((crop.source, (width, height)), (crop.target, crop.canvas[::-1])):
        assert 0 <= part.x < part.x + part.w <= right
        assert 0 <= part.y < part.y + part.h <= bottom


@given(sides, sides)
def test_the_whole_frame_fills_the_canvas_one_way(width, height):
    crop = whole_frame(width, height, CANVAS)
    assert_fits(crop, width, height)
    assert crop.source == (0, 0, width, height)
    assert crop.target.w >= 665 or crop.target.h >= 399


@given(sides, sides, st.floats(-0.5, 1.5), st.floats(-0.5, 1.5), st.floats(0.01, 15))
def test_a_window_is_in_the_frame_and_boxes_survive_the_round_trip(width, height, x, y, zoom):
    crop = window(width, height, np.array([x * width, y * height]), zoom, (224, 224))
    assert_fits(crop, width, height)
    corners = np.array([3.0, 4.5, 80.0, 91.25])
    np.testing.assert_allclose(to_frame(to_canvas(corners, crop), crop), corners, atol=1e-6)


@given(st.integers(0, 560), st.integers(0, 400), st.floats(0.3, 2.5))
def test_a_box_on_the_canvas_covers_the_pixels_that_were_cut(x, y, zoom):
    frame = np.zeros((480, 640, 3), np.uint8)
    frame[y : y + 40, x : x + 60] = 255
    crop = window(640, 480, np.array([x + 30, y + 20]), zoom, (224, 224))
    rows, columns = np.nonzero(EagerEngine({}).crop(frame, crop)[..., 0] > 127)
    seen = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
    np.testing.assert_allclose(seen, to_canvas(np.array([x, y, x + 60, y + 40]), crop), atol=0.75)
