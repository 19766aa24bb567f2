import numpy as np
import pytest
import torch
from torchvision import ops

from keepsight.benchmark import engine
from keepsight.benchmark.footage import clip, decode
from keepsight.benchmark.networks import eager_functions, write_seeded_weights
from keepsight.benchmark.plan import Plan
from keepsight.benchmark.subject import Subject
from keepsight.errors import EngineError
from keepsight.models.loading import make_tracker
from keepsight.models.registry import find_model
from keepsight.runtime.eager import EagerEngine
from keepsight.settings import Settings
from keepsight.tracking.base import Job, TargetResult

CUDA = pytest.param(
    "cuda",
    marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")],
)


@pytest.fixture(scope="module")
def seeded(tmp_path_factory):
    path = tmp_path_factory.mktemp("seeded") / "weights.safetensors"
    write_seeded_weights("tact-18", path)
    return find_model("tact-18", path)


def test_seeded_weights_are_the_same_file_every_time_and_say_what_they_are(seeded, tmp_path):
    torch.rand(3)
    write_seeded_weights("tact-18", tmp_path / "again")
    assert find_model("tact-18", tmp_path / "again").digest == seeded.digest
    assert "random" in seeded.manifest.notice
    assert all(high > 0 for _, high in seeded.manifest.ranges.values())


def test_the_baseline_does_the_same_job_and_no_more(seeded, monkeypatch):
    jpegs, boxes = clip("480p")
    spec = seeded.spec()
    plain = {name: spec.bound(name)[1] for name in spec.graphs}
    exact, baseline = (
        make_tracker(seeded, EagerEngine(functions), None)
        for functions in (plain, eager_functions(seeded, "cpu"))
    )
    [[opened]] = baseline.step([Job(baseline.prepare(decode(jpegs[0])), "full", open=boxes)])

    def follow(tracker):
        """The sighting, and the layers and torchvision kernels that were called for it."""
        calls, nms = [], ops.nms
        job = Job(tracker.prepare(decode(jpegs[1])), "full", [opened.state])
        with (
            monkeypatch.context() as patch,
            torch.nn.modules.module.register_module_forward_pre_hook(
                lambda module, _: calls.append(type(module).__name__)
            ),
        ):
            patch.setattr(ops, "nms", lambda *arguments: calls.append("nms") or nms(*arguments))
            return tracker.step([job])[0][0], calls

    (found, calls), (expected, all_calls) = follow(baseline), follow(exact)
    assert found.score == pytest.approx(expected.score, abs=1e-4)
    assert found.box == pytest.approx(expected.box, abs=0.05)
    assert (calls.count("nms"), all_calls.count("nms")) == (2, 0)
    assert (calls.count("Projection"), all_calls.count("Projection")) == (1, 2)


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_eager_values_stay_on_the_device_between_graphs(device):
    eager = EagerEngine({"halve": lambda x: {"x": x / 2, "inverse": 1 / x}}, [2], device)
    rows = [{"x": np.full(2, value, np.float32)} for value in (4, 8, 0)]
    kept = eager.run("halve", rows, read=(), keep=("x",))
    assert {row["x"].device.type for row in kept} == {device}
    assert eager.download(kept[1]["x"]).tolist() == [4, 4]
    assert [row["x"].tolist() for row in eager.run("halve", kept, ["x"])] == [
        [1, 1],
        [2, 2],
        [0, 0],
    ]
    with pytest.raises(EngineError, match="infinity"):
        eager.run("halve", kept, ["inverse"])


class OneGraphTracker:
    """Runs a row for each target, and notes the size of every batch."""

    def __init__(self):
        self.batches, self.steps = [], 0
        self.engine = EagerEngine({"graph": self._graph}, [1, 8])

    def _graph(self, x):
        self.batches.append(len(x))
        return {"x": x}

    def prepare(self, pixels):
        return pixels[0, 0]

    def step(self, jobs):
        self.steps += 1
        self.engine.run("graph", [{"x": job.picture} for job in jobs for _ in job.follow], ["x"])
        return [[TargetResult(box, box, 1) for box in (*job.follow, *job.open)] for job in jobs]


def toy_subject():
    return Subject(Settings(), OneGraphTracker(), OneGraphTracker)


def test_both_engines_are_timed_at_each_batch_size_with_and_without_the_tracker():
    subject = toy_subject()
    [table] = engine.by_batch(subject, Plan(seconds=0))
    assert [(row["work"], row["batch"]) for row in table.rows] == [
        (work, size) for work in ("graphs", "step") for size in (1, 8)
    ]
    ours = subject.ours
    assert ours.batches == subject.eager.batches
    assert ours.batches.count(1) == ours.batches.count(8) == len(ours.batches) / 2
    assert ours.steps < len(ours.batches)


def test_eight_targets_are_compared_with_one():
    subject = toy_subject()
    [table] = engine.by_targets(subject, Plan(seconds=0))
    one, eight = table.rows
    assert set(subject.ours.batches) == {1, 8}
    assert (one["cost"], eight["cost"]) == (1, one["fps"] / eight["fps"])


def test_opening_is_counted_in_frames():
    [table] = engine.opening(toy_subject(), Plan(seconds=0))
    [row] = table.rows
    assert row.keys() == {"open_ms", "cost"}
    assert min(row.values()) > 0
