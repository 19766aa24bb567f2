import shlex
import subprocess
import sys
import zipfile

import huggingface_hub
import pytest
from typer.testing import CliRunner

from keepsight.cli import app
from keepsight.errors import InvalidInputError, KeepsightError

# A build backend that hands over a ready wheel, so that pip needs no network.
BACKEND = """
import glob, shutil
def build_wheel(folder, *_, **__):
    [name] = glob.glob("*.whl")
    shutil.copy(name, folder)
    return name
"""


def write_wheel(folder, name, metadata=""):
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / f"{name}-1-py3-none-any.whl", "w") as wheel:
        info = f"{name}-1.dist-info"
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n{metadata}"
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    source = tmp_path / "a checkout"
    write_wheel(source, "keepsight", 'Provides-Extra: gpu\nRequires-Dist: engine; extra == "gpu"\n')
    (source / "backend.py").write_text(BACKEND)
    (source / "pyproject.toml").write_text(
        '[project]\nname = "keepsight"\nversion = "1"\n'
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    )
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_NO_CACHE_DIR", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "index"))
    monkeypatch.chdir(source)
    return lambda *options: CliRunner().invoke(
        app, ["fetch", "--out", str(tmp_path / "to carry"), *options]
    )


def test_the_printed_command_installs_from_the_folder_alone(fetch, tmp_path, monkeypatch):
    write_wheel(tmp_path / "index", "engine")
    asked = []
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *a, **k: asked.append(a[0]))
    _, install, variables = fetch("--training").stdout.splitlines()
    assert "timm/resnet18.tv_in1k" in asked
    assert shlex.split(variables)[-1] == f"HF_HUB_CACHE={tmp_path / 'to carry' / 'hub'}"
    monkeypatch.delenv("PIP_FIND_LINKS")
    target = tmp_path / "offline"
    subprocess.run([sys.executable, "-m", *shlex.split(install), "--target", target], check=True)
    assert {path.name for path in target.iterdir()} == {
        "keepsight-1.dist-info",
        "engine-1.dist-info",
    }


def test_vgg_is_fetched_only_for_the_model_that_needs_it(fetch, tmp_path, monkeypatch):
    write_wheel(tmp_path / "index", "engine")
    asked = []
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *a, **k: asked.append(a[0]))
    assert "HF_HUB_CACHE" in fetch("--model", "tact", "--model", "capsulerrt").stdout
    assert asked == ["timm/vgg16.tv_in1k"]


def test_the_light_client_can_fetch(fetch, monkeypatch):
    monkeypatch.setitem(sys.modules, "keepsight.models.registry", None)
    assert fetch("--extra", "client").exit_code == 0


def test_a_package_that_cannot_be_had_is_an_error(fetch):
    with pytest.raises(KeepsightError, match="could not fetch every package"):
        raise fetch().exception


def test_a_folder_that_is_no_checkout_is_refused(fetch, tmp_path):
    with pytest.raises(InvalidInputError, match="pass --source"):
        raise fetch("--source", str(tmp_path)).exception
