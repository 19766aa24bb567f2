import json
import os

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from seeded import seeded_state, write_checkpoint

from keepsight.errors import InvalidInputError, WeightsError
from keepsight.models.common.stored import save_network
from keepsight.models.registry import BUNDLED, find_model

OURS = BUNDLED / "tact.safetensors"


@pytest.fixture(scope="module")
def authors(tmp_path_factory):
    path = tmp_path_factory.mktemp("authors") / "ckpt_res18.tar"
    return write_checkpoint("resnet18", path, epoch=3, loss=np.float64(0.5), history=np.ones(3))


def load(name, path):
    return find_model(name, path).spec().network


def test_the_authors_file_loads_whatever_numbers_it_also_holds(authors):
    stored = load("tact-18", authors).proposer.distance_gain
    assert 0.75 <= stored.item() <= 0.85
    assert find_model("tact-18", authors).manifest.lost_below == 0.95


def test_the_authors_tensors_saved_by_todays_pytorch_load_alike(authors, tmp_path):
    torch.save({"model_state_dict": seeded_state("resnet18"), "loss": np.ones(2)}, tmp_path / "new")
    old, new = (load("tact-18", path).state_dict() for path in (authors, tmp_path / "new"))
    torch.testing.assert_close(old, new, atol=0, rtol=0)


def test_saved_weights_load_unchanged(tmp_path):
    model = find_model("tact")
    network = model.spec().network
    save_network(network, tmp_path / "copy.safetensors", model.manifest)
    assert find_model("tact", tmp_path / "copy.safetensors").manifest == model.manifest
    torch.testing.assert_close(
        load("tact", tmp_path / "copy.safetensors").state_dict(),
        network.state_dict(),
        atol=0,
        rtol=0,
    )


def test_the_bundled_weights_carry_int8_ranges_and_their_terms():
    manifest = find_model("tact").manifest
    assert manifest.ranges
    assert "research" in manifest.notice


@pytest.mark.parametrize("zipped", [False, True])
def test_code_in_a_checkpoint_is_not_run(tmp_path, zipped):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(
        {"model_state_dict": MakesAFolder()},
        tmp_path / "bad.tar",
        _use_new_zipfile_serialization=zipped,
    )
    with pytest.raises(WeightsError, match="would run code"):
        load("tact-18", tmp_path / "bad.tar")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("length", [0, 20, 3_000_000])
@pytest.mark.parametrize("name", ["tact", "tact-18"])
def test_a_file_cut_short_says_so(authors, tmp_path, name, length):
    (tmp_path / "cut").write_bytes((OURS if name == "tact" else authors).read_bytes()[:length])
    with pytest.raises(WeightsError, match="cut short"):
        load(name, tmp_path / "cut")


def test_the_wrong_model_is_named(authors):
    with pytest.raises(WeightsError, match=r"does not fit tact-50: tensor backbone.layer1.0.conv1"):
        load("tact-50", authors)
    with pytest.raises(WeightsError, match="pass --model tact-18"):
        load("tact", authors)
    with pytest.raises(WeightsError, match=r"is for tact; pass --model tact$"):
        load("tact-18", OURS)


def test_a_model_never_serves_untrained_weights():
    with pytest.raises(WeightsError, match="no bundled weights"):
        find_model("tact-18")


def test_other_mistakes_are_named(tmp_path):
    with pytest.raises(InvalidInputError, match="no model 'tacct'"):
        find_model("tacct")
    with pytest.raises(WeightsError, match="No such file"):
        find_model("tact", tmp_path / "missing")
    save_file({"a": np.ones(1)}, tmp_path / "foreign")
    with pytest.raises(WeightsError, match="not one from `keepsight train`"):
        find_model("tact", tmp_path / "foreign")
    save_file({"a": np.ones(1)}, tmp_path / "newer", {"keepsight": json.dumps({"format": 99})})
    with pytest.raises(WeightsError, match="format 99"):
        find_model("tact", tmp_path / "newer")


def test_weights_that_are_not_finite_are_refused(tmp_path):
    model = find_model("tact")
    network = model.spec().network
    network.proposer.distance_gain.fill_(float("nan"))
    save_network(network, tmp_path / "nan", model.manifest)
    with pytest.raises(WeightsError, match="distance_gain holds NaN"):
        load("tact", tmp_path / "nan")
