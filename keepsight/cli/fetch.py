"""`keepsight fetch`."""

import shlex
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import Annotated, Literal

import typer

from keepsight.errors import InvalidInputError, KeepsightError
from keepsight.models.capsulerrt.architecture import VGG
from keepsight.models.capsulerrt.architecture import Architecture as CapsuleArchitecture
from keepsight.models.tact.architecture import ARCHITECTURES


def fetch(
    out: Annotated[Path, typer.Option(help="The folder to carry over.", file_okay=False)],
    extra: Annotated[
        Literal["gpu", "server", "client"],
        typer.Option(help="A GPU server, a CPU server, or the client alone."),
    ] = "gpu",
    source: Annotated[Path, typer.Option(help="A checkout of keepsight.")] = Path(),
    training: Annotated[
        bool,
        typer.Option("--training", help="Also the backbones that TACT's training starts from."),
    ] = False,
    model: Annotated[
        list[str] | None, typer.Option(help="Also what this model downloads; may be repeated.")
    ] = None,
) -> None:
    """Fetch what an offline host needs. Run it on that host's kind of system and Python."""
    project = source / "pyproject.toml"
    described = tomllib.loads(project.read_text("utf-8")) if project.is_file() else {}
    if described.get("project", {}).get("name") != "keepsight":
        raise InvalidInputError(f"{source.resolve()} is not a checkout of keepsight; pass --source")
    backbones: set[str] = set()
    if model:
        # The light client, which may also fetch, cannot import this.
        from keepsight.models.registry import find_architecture

        served = map(find_architecture, model)
        backbones = {VGG for each in served if isinstance(each, CapsuleArchitecture)}
    if training:
        backbones |= {f"timm/{each.resnet}" for each in ARCHITECTURES.values()}
    extras = "" if extra == "client" else f"[{extra}]"
    wheels = out / "wheels"
    # `pip download` would leave TensorRT as a stub that goes online when it is installed.
    command = ["-m", "pip", "wheel", "--wheel-dir", str(wheels), f"{source.resolve()}{extras}"]
    if subprocess.run([sys.executable, *command], check=False).returncode:
        raise KeepsightError("pip could not fetch every package; its messages above say why")
    install = ["pip", "install", "--no-index", "--find-links", str(wheels), f"keepsight{extras}"]
    steps = [shlex.join(install)]
    if backbones:
        from huggingface_hub import hf_hub_download

        for name in sorted(backbones):
            hf_hub_download(name, "model.safetensors", cache_dir=out / "hub")
        steps.append(f"export HF_HUB_OFFLINE=1 HF_HUB_CACHE={shlex.quote(str(out / 'hub'))}")
    print(f"Copy {out} to the offline host, and there run:", *steps, sep="\n  ")
