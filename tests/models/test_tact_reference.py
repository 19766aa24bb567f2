"""TACT against what the authors' own code computes."""

from functools import cache

import numpy as np
import pytest
import torch
from following import eager_engine, run
from seeded import CASES, MODELS, picture, write_checkpoint

from keepsight.boxes import Box
from keepsight.export.exporter import Exporter
from keepsight.models.registry import find_model
from keepsight.models.tact.architecture import CANVAS
from keepsight.runtime.cpu import CpuEngine

GRAPHS = ("frame_features", "frame_enrol", "frame_match")
every_case = pytest.mark.parametrize(
    "case", CASES, ids=lambda c: f"{c['backbone']}-{c['box_xywh'][2]}"
)


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    @cache
    def exporter(backbone):
        path = write_checkpoint(backbone, tmp_path_factory.mktemp(backbone) / "checkpoint.tar")
        return Exporter(find_model(MODELS[backbone], path))

    @cache
    def engine(backbone, kind):
        source = exporter(backbone)
        if kind == "pytorch":
            return eager_engine(source.spec, [3])
        return CpuEngine({(name, 1): source.onnx(name, 1, "fp32", for_cpu=True) for name in GRAPHS})

    return engine


def stages(engine, cases):
    def maps(key):
        padded = [
            np.pad(picture(case[key]), ((0, 0), (0, CANVAS[1] - 600), (0, 0))) for case in cases
        ]
        return run(engine, "frame_features", {"image": np.stack(padded)}, keep=["query", "search"])

    boxes = np.array([Box(*case["box_xywh"]).corners for case in cases])
    states = run(engine, "frame_enrol", {**maps("query"), "box": boxes}, ["pyramid", "target"])
    read = "scores", "boxes", "cell_log_odds", "context_boxes", "candidates"
    found = states | run(
        engine, "frame_match", {"search": maps("search")["search"], **states}, read
    )
    return [{name: rows[row] for name, rows in found.items()} for row in range(len(cases))]


def check(found, case):
    def close(actual, name, tolerance):
        np.testing.assert_allclose(actual, case[name], atol=tolerance, rtol=0, err_msg=name)

    levels = [np.ravel(case["pyramid_channel0"][side]) for side in "593"]
    np.testing.assert_allclose(found["pyramid"][0], np.concatenate(levels), atol=1e-3)
    close(found["target"][0], "context_target_channel0", 1e-3)
    row = torch.tensor(found["cell_log_odds"]).sigmoid().reshape(25, 42)[12]
    close(row, "proposal_probability_row12", 1e-3)
    close(found["context_boxes"], "context_boxes_xyxy", 0.05)
    close(found["candidates"], "proposals_xyxy", 0.05)
    close(found["boxes"], "refined_xyxy", 0.05)
    close(found["scores"], "scores", 1e-3)
    close(Box.from_corners(*found["boxes"][found["scores"].argmax()]), "result_xywh", 0.05)
    close(found["scores"].max(), "result_score", 1e-3)


@every_case
@pytest.mark.parametrize("kind", ["pytorch", "exported"])
def test_every_stage_matches(engines, case, kind):
    check(stages(engines(case["backbone"], kind), [case])[0], case)


def test_a_batch_of_different_targets_gives_what_each_gives_alone(engines):
    cases = [case for case in CASES if case["backbone"] == "resnet18"]
    for found, case in zip(stages(engines("resnet18", "pytorch"), cases), cases, strict=True):
        check(found, case)
