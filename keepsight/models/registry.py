"""The models by name, and the weights that each will serve. Imports torch only for a spec."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from keepsight.errors import InvalidInputError, WeightsError
from keepsight.models.capsulerrt import architecture as capsulerrt
from keepsight.models.common.weights import Manifest, is_safetensors, read_manifest
from keepsight.models.tact import architecture as tact

if TYPE_CHECKING:
    from keepsight.models.common.spec import ExportSpec

BUNDLED = Path(__file__).with_name("bundled")

Architecture = tact.Architecture | capsulerrt.Architecture
_ARCHITECTURES: dict[str, Architecture] = {
    **tact.ARCHITECTURES,
    capsulerrt.Architecture.name: capsulerrt.Architecture(),
}


@dataclass(frozen=True)
class Model:
    """A named network and its weights file."""

    architecture: Architecture
    weights: Path
    digest: str
    manifest: Manifest

    @property
    def name(self) -> str:
        """What users call it."""
        return self.architecture.name

    def spec(self) -> "ExportSpec":
        """Load the network."""
        if isinstance(self.architecture, capsulerrt.Architecture):
            from keepsight.models.capsulerrt import graphs, network

            return graphs.spec(network.load_network(self.architecture, self.weights))
        from keepsight.models.tact.checkpoints import load_network
        from keepsight.models.tact.graphs import spec

        return spec(load_network(self.architecture, self.weights))


def find_architecture(name: str) -> Architecture:
    """The architecture that users call `name`."""
    if name not in _ARCHITECTURES:
        raise InvalidInputError(f"there is no model {name!r}; choose {', '.join(_ARCHITECTURES)}")
    return _ARCHITECTURES[name]


def find_model(name: str, weights: Path | None = None) -> Model:
    """The model `name`, with `weights` or else with its bundled ones."""
    architecture = find_architecture(name)
    bundled = BUNDLED / f"{name}.safetensors"
    weights = weights or bundled
    if weights == bundled and not bundled.exists():
        raise WeightsError(
            f"{name} has no bundled weights; pass --weights with the authors' checkpoint "
            "or a file from `keepsight train`"
        )
    if is_safetensors(weights):
        manifest = read_manifest(weights)
    elif isinstance(architecture, capsulerrt.Architecture):
        raise WeightsError(f"{weights} is not a file from `keepsight train --model {name}`")
    else:
        # The paper's threshold.
        manifest = Manifest(
            model=name, lost_below=0.95, notice="A checkpoint in the authors' layout."
        )
    if manifest.model != name:
        raise WeightsError(f"{weights} is for {manifest.model}; pass --model {manifest.model}")
    if manifest.parts:
        architecture = capsulerrt.Architecture(manifest.parts)
    with weights.open("rb") as file:
        return Model(
            architecture, weights, hashlib.file_digest(file, "sha256").hexdigest(), manifest
        )
