"""A network's tensors, in and out of a weights file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from keepsight.errors import WeightsError
from keepsight.models.common.weights import Manifest, read_tensors, write_weights


def stored_state(network: nn.Module) -> dict[str, Tensor]:
    """The tensors that a weights file holds."""
    return {
        name: value for name, value in network.state_dict().items() if value.is_floating_point()
    }


def save_network(network: nn.Module, path: Path, manifest: Manifest) -> None:
    """Write the network's weights, the kernels in half precision."""
    tensors = {
        name: (tensor.half() if tensor.ndim > 1 else tensor).cpu().contiguous().numpy()
        for name, tensor in stored_state(network).items()
    }
    write_weights(path, tensors, manifest)


def load_tensors(network: nn.Module, path: Path, model: str) -> None:
    """Fill the network from a file that `save_network` wrote."""
    found = {name: torch.from_numpy(array) for name, array in read_tensors(path).items()}
    fill(stored_state(network), found, path, model)


def fill(wanted: Mapping[str, Tensor], found: Mapping[str, Any], path: Path, model: str) -> None:
    """Copy into each wanted tensor the one of its name that was found in `path`."""
    for name, destination in wanted.items():
        tensor = found.get(name)
        if not isinstance(tensor, Tensor) or tensor.shape != destination.shape:
            holds = (
                f"has shape {list(tensor.shape)}" if isinstance(tensor, Tensor) else "is missing"
            )
            raise WeightsError(
                f"{path} does not fit {model}: tensor {name} {holds}, where shape "
                f"{list(destination.shape)} is needed. Check that --model matches the file"
            )
        if not tensor.isfinite().all():
            raise WeightsError(f"{path} is damaged: tensor {name} holds NaN or infinity")
        destination.copy_(tensor)
