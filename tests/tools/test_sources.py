import functools
import http.server
import queue
import threading

import av
import cv2
import numpy as np
import pytest
from footage import box_in, picture, true_box, write_pictures, write_video

from keepsight.boxes import Box
from keepsight.errors import BadFrameError, InvalidInputError
from keepsight.media.annotated import VideoWriter
from keepsight.media.sources import SourceFrame, open_source
from keepsight.results import Result, Target


def frames_of(source, start=0):
    with open_source(source, start) as opened:
        return list(opened.frames)


def boxes_of(frames):
    return [box_in(frame.pixels) for frame in frames]


@pytest.mark.parametrize("turns", range(4))
def test_a_phone_video_is_read_upright(tmp_path, turns):
    clip = write_video(tmp_path / "phone.mov", 3, turns=turns)
    assert boxes_of(frames_of(clip)) == [true_box(n) for n in range(3)]
    capture = cv2.VideoCapture(clip)  # Another reader agrees on which way is up.
    assert box_in(capture.read()[1]) == true_box(0)


def test_a_variable_frame_rate_keeps_every_frame_and_its_time(tmp_path):
    times_ms = [0, 33, 50, 400, 433, 900]
    frames = frames_of(write_video(tmp_path / "uneven.mp4", times_ms=times_ms))
    assert [frame.time_s * 1000 for frame in frames] == pytest.approx(times_ms)
    assert boxes_of(frames) == [true_box(n) for n in range(6)]


def test_a_stream_with_no_clock_gets_rising_times(tmp_path):
    times = [frame.time_s for frame in frames_of(write_video(tmp_path / "raw.h264", 5))]
    assert len(times) == 5
    assert times[0] == 0
    assert min(np.diff(times)) > 0


def test_a_folder_is_read_in_natural_order(tmp_path):
    write_pictures(tmp_path, 12, "SourceFrame{}.PNG")
    (tmp_path / "._Frame1.PNG").write_bytes(b"macOS leaves these")
    (tmp_path / "notes.txt").write_text("and people these")
    assert boxes_of(frames_of(tmp_path)) == [true_box(n) for n in range(12)]


@pytest.mark.parametrize("name", ["12:30 é.mp4", "pictures"])
def test_a_start_keeps_the_sources_own_numbers(tmp_path, monkeypatch, name):
    (write_pictures if name == "pictures" else write_video)(tmp_path / name, 12)
    monkeypatch.chdir(tmp_path)
    frames = frames_of(name, 9)
    assert [frame.number for frame in frames] == [9, 10, 11]
    assert boxes_of(frames) == [true_box(n) for n in (9, 10, 11)]
    with pytest.raises(InvalidInputError, match="has no frame 12"):
        frames_of(name, 12)


def test_a_video_cut_short_is_an_error(tmp_path):
    clip = write_video(tmp_path / "cut.mp4", 30, options={"movflags": "+faststart"})
    clip.write_bytes(clip.read_bytes()[:-300])
    with pytest.raises(BadFrameError, match=r"cut\.mp4.* \d+ frames"):
        frames_of(clip)


def test_a_damaged_picture_is_named(tmp_path):
    damaged = write_pictures(tmp_path, 3) / "0002.jpg"
    damaged.write_bytes(damaged.read_bytes()[:-80])
    with pytest.raises(BadFrameError, match=r"0002\.jpg"):
        frames_of(tmp_path)


def test_what_is_no_source_is_named(tmp_path):
    with pytest.raises(InvalidInputError, match="holds no JPEG"):
        frames_of(tmp_path)
    with pytest.raises(InvalidInputError, match=r"gone\.mp4.*No such file"):
        frames_of(tmp_path / "gone.mp4")
    (tmp_path / "words.mp4").write_text("not a video")
    with pytest.raises(InvalidInputError, match=r"cannot read .*words\.mp4"):
        frames_of(tmp_path / "words.mp4")


def test_a_file_over_http_is_not_live(tmp_path):
    write_video(tmp_path / "clip.mp4", options={"movflags": "+faststart"})
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        frames = frames_of(f"http://127.0.0.1:{server.server_port}/clip.mp4")
        server.shutdown()
    assert [frame.number for frame in frames] == list(range(12))


class Camera:
    """Stands in for OpenCV's capture, and gives the frames that a test shows it."""

    def __init__(self, plugged_in=True):
        self.shown, self.asked, self.opened = queue.Queue(), queue.Queue(), []
        self.isOpened, self.release = lambda: plugged_in, lambda: None

    def __call__(self, device):
        self.opened.append(device)
        return self

    def read(self):
        self.asked.put(None)
        bgr = self.shown.get(timeout=30)
        return bgr is not None, bgr

    def show(self, *pictures):
        for each in pictures:
            self.shown.put(each)
            self.asked.get(timeout=30)


def test_a_camera_gives_its_newest_frame_and_reconnects(monkeypatch):
    monkeypatch.setattr(cv2, "VideoCapture", camera := Camera())
    stop = threading.Event()
    with open_source("2", stop=stop) as source:
        camera.asked.get(timeout=30)
        camera.show(np.full((4, 4, 3), (255, 0, 0), np.uint8))
        first = next(source.frames)
        camera.show(picture(1), picture(2), picture(3))
        newest = next(source.frames)
        camera.show(None, picture(4))
        after_unplugging = next(source.frames)
        stop.set()
        assert list(source.frames) == []
        camera.shown.put(picture(5))
    assert first.pixels[0, 0].tolist() == [0, 0, 255]
    assert [frame.number for frame in (first, newest, after_unplugging)] == [0, 3, 4]
    assert boxes_of([newest, after_unplugging]) == [true_box(3), true_box(4)]
    assert camera.opened == [2, 2]


def test_a_missing_camera_is_an_error_not_a_wait(monkeypatch):
    monkeypatch.setattr(cv2, "VideoCapture", Camera(plugged_in=False))
    with pytest.raises(InvalidInputError, match="cannot open camera 0"):
        frames_of("0")


def test_the_annotated_video_suits_browsers_and_keeps_times_and_colours(tmp_path):
    pixels = np.full((97, 161, 3), (200, 40, 40), np.uint8)
    times = [2.0, 2.04, 2.5, 2.54]
    writer = VideoWriter(tmp_path / "out.mp4", 25)
    for number, time_s in enumerate(times):
        target = Target(0, 0.9, Box(80, 40, 40, 30) if number < 3 else None)
        writer.write(SourceFrame(pixels, number, time_s), Result("", number, 161, 97, (target,)))
    writer.close()

    data = (tmp_path / "out.mp4").read_bytes()
    assert data.index(b"moov") < data.index(b"mdat")
    with av.open(tmp_path / "out.mp4") as video:
        codec = video.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt, codec.width, codec.height) == (
            "h264",
            "yuv420p",
            162,
            98,
        )
    frames = frames_of(tmp_path / "out.mp4")
    assert [frame.time_s + 2 for frame in frames] == pytest.approx(times)
    assert frames[0].pixels[8, 20] == pytest.approx([200, 40, 40], abs=5)
    assert [frame.pixels[70, 100, 1] > 150 for frame in frames] == [True, True, True, False]
    assert (pixels == (200, 40, 40)).all()
