from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from gpu_stand_ins import HostGpu
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from toy_model import CANVAS, ToyModel, probe_rows, spec

from keepsight.errors import EngineError
from keepsight.models.common import examples
from keepsight.runtime import cuts, gpu_backends
from keepsight.runtime.device import DeviceEngine, Program
from keepsight.runtime.eager import EagerEngine
from keepsight.runtime.engine import Engine
from keepsight.runtime.loading import open_engine
from keepsight.settings import Settings
from keepsight.tracking.geometry import whole_frame, window

OUTPUTS = ("level", "next_memory")


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def engine(where, runtime, cache):
    chosen = Settings(runtime=runtime, batch_sizes=(1, 4), cache_dir=cache, gpu_jpeg=False)
    ready = open_engine(ToyModel(), chosen)
    assert (ready.backend.runtime, ready.precision) == (runtime, "fp16")
    return ready.engine


@pytest.fixture
def reference():
    return EagerEngine({name: spec().bound(name)[1] for name in spec().graphs})


def picture(height, width, index=0):
    return examples.pictures((height, width))[0][index].numpy()


def assert_same(found, expected, tolerance=1e-5):
    assert [row.keys() for row in found] == [row.keys() for row in expected]
    for row, wanted in zip(found, expected, strict=True):
        for name in wanted:
            assert row[name].dtype == wanted[name].dtype
            np.testing.assert_allclose(row[name], wanted[name], atol=tolerance)


@pytest.mark.parametrize("count", [1, 3, 9])
def test_rows_from_the_host_and_the_device_share_a_batch(engine, reference, count):
    rows = [{**probe_rows("update")[i % 3], "gain": np.float32([i + 1])} for i in range(count)]
    mixed = [
        {name: engine.upload(a) if i % 4 in (1, 2) else a for name, a in row.items()}
        for i, row in enumerate(rows)
    ]
    assert_same(engine.run("update", mixed, OUTPUTS), reference.run("update", rows, OUTPUTS))


def test_kept_state_stays_on_the_device_and_owns_its_memory(engine, reference):
    rows = probe_rows("update")
    kept = engine.run("update", rows, read=(), keep=OUTPUTS)
    engine.run("update", rows[::-1], OUTPUTS)
    for value in kept[0].values():
        assert value.device == engine.gpu.device
        assert value.untyped_storage().nbytes() == value.nbytes
    found = [{name: engine.download(value) for name, value in row.items()} for row in kept]
    assert_same(found, reference.run("update", rows, OUTPUTS))
    [again] = engine.run("update", [{**rows[1], "memory": kept[1]["next_memory"]}], OUTPUTS)
    assert (again["next_memory"] == (rows[1]["memory"] // 2 + 7) // 2 + 7).all()


@pytest.mark.parametrize("taken", [{"read": ["level"]}, {"read": [], "keep": ["level"]}])
@pytest.mark.parametrize("gain", [0, np.nan])
def test_a_non_finite_output_fails_its_own_batch_only(engine, reference, taken, gain):
    rows = probe_rows("update")
    with pytest.raises(EngineError, match="NaN or infinity in level"):
        engine.run("update", [*rows, {**rows[0], "gain": np.float32([gain])}], **taken)
    # The bad row's place is now padding.
    found = engine.run("update", rows[:2], OUTPUTS, keep=["level"])
    assert_same(found, reference.run("update", rows[:2], OUTPUTS))


def test_crops_of_different_frames_share_a_batch(engine, reference, monkeypatch):
    monkeypatch.setattr(cuts, "_MOST_PIXELS", 2 * 90 * 160)
    frames = [*(picture(90, 160, i % 2) for i in range(3)), picture(160, 90), picture(24, 32)]
    crops = [whole_frame(*frame.shape[1::-1], CANVAS) for frame in frames]
    # Twice over, so that the narrow frame's padding has been drawn on by a wide one.
    for order in ([0, 1, 2, 3, 4], [3, 4, 0]):
        found, expected = (
            each.run(
                "features",
                [{"image": each.crop(each.upload(frames[i]), crops[i])} for i in order],
                ["map"],
            )
            for each in (engine, reference)
        )
        assert_same(found, expected, tolerance=0.01)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    size=st.tuples(st.integers(1, 300), st.integers(1, 300)),
    centre=st.tuples(st.floats(-20, 320), st.floats(-20, 320)),
    zoom=st.floats(0.05, 6),
)
def test_a_crop_is_within_one_level_of_the_cpus(bare_engine, size, centre, zoom):
    frame = np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8)
    for crop in (window(*size, np.array(centre), zoom, (48, 64)), whole_frame(*size, (48, 64))):
        found = bare_engine.download(bare_engine.crop(bare_engine.upload(frame), crop))
        assert np.abs(found.astype(int) - Engine.crop(bare_engine, frame, crop)).max() <= 1


def test_uploads_from_many_threads_do_not_disturb_a_running_engine(engine):
    frames = [picture(720, 1280, i) for i in range(2)]
    frames[0].flags.writeable = False
    frames[1] = frames[1][..., ::-1]
    crop = whole_frame(1280, 720, CANVAS)

    def look(uploaded):
        return engine.run("features", [{"image": engine.crop(uploaded, crop)}], ["map"])

    expected = [look(engine.upload(frame)) for frame in frames]
    with ThreadPoolExecutor(4) as threads:
        for index, uploaded in enumerate(threads.map(engine.upload, frames * 12)):
            assert_same(look(uploaded), expected[index % 2], tolerance=0)


def test_a_program_that_cannot_be_captured_is_launched_directly(where):
    gpu = gpu_backends.Gpu(0)
    with gpu.lane("compute"):
        given, doubled = torch.zeros(2, 1, 3, device=gpu.device)

    def launch():
        doubled.fill_(2 * given.sum().item())

    program = Program({"x": given}, {"y": doubled}, launch, capturable=False)
    [row] = DeviceEngine(gpu, {("g", 1): program}).run("g", [{"x": np.float32([1, 2, 3])}], ["y"])
    assert row["y"].tolist() == [12, 12, 12]


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x.sum().item(),
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: torch.tensor([1]),
    ],
)
def test_the_stand_in_refuses_what_a_capture_would(work):
    gpu, tensor = HostGpu(), torch.ones(3)
    with gpu.lane("compute"), pytest.raises(RuntimeError, match="during a capture"):
        gpu.capture(lambda: work(tensor))
