"""All that the benchmark knows about particular networks."""

import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from keepsight.export.quantise import measure_ranges
from keepsight.models.common import examples
from keepsight.models.common.spec import TensorFunction
from keepsight.models.common.stored import save_network
from keepsight.models.common.weights import Manifest
from keepsight.models.registry import Model
from keepsight.models.tact.architecture import ARCHITECTURES, CANVAS
from keepsight.models.tact.baseline import use_torchvision_ops
from keepsight.models.tact.graphs import features
from keepsight.models.tact.network import Tact


def eager_functions(model: Model, device: str) -> Mapping[str, TensorFunction]:
    """The model's graphs as research code would run them."""
    # The shapes never change, so a GPU's baseline gets cuDNN's best kernels for them.
    torch.backends.cudnn.benchmark = True
    spec = model.spec()
    network = spec.network.to(device)
    functions = {name: spec.bound(name)[1] for name in spec.graphs}
    if isinstance(network, Tact):
        use_torchvision_ops(network)
        for name, graph in spec.graphs.items():
            if graph.function is features:
                functions[name] = partial(_MapsOnDemand, network)
    return functions


class _MapsOnDemand(dict[str, Tensor]):
    """A static graph makes the query map of every frame; research code, of the first alone."""

    def __init__(self, network: Tact, image: Tensor) -> None:
        self._projections = {"query": network.query_projection, "search": network.search_projection}
        self._levels = network.backbone(image)

    def __missing__(self, name: str) -> Tensor:
        projected: Tensor = self._projections[name](self._levels)
        return projected


@torch.no_grad()
def write_seeded_weights(name: str, path: Path) -> None:
    """Write weights that track nothing but cost what trained ones do, the same every time."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        network = Tact(ARCHITECTURES[name])
    for module in network.modules():
        # timm starts each residual branch at zero, which a compiler could drop.
        if isinstance(module, nn.BatchNorm2d):
            module.weight.clamp_(min=0.25)
    if name == "tact-50":
        # Otherwise its cells tie to four digits, and a GPU's rounding fails the engine's check.
        for key, weight in network.named_parameters():
            if key.endswith("bias") and not key.startswith("backbone."):
                weight.zero_()
        for projection in (network.query_projection, network.search_projection):
            projection.coarse.weight.mul_(10)
    # The cost of torchvision's RoIAlign and NMS depends on the boxes: make them about 100 px.
    network.proposer.regress[-1].get_parameter("bias").fill_(math.log(50))
    measured = measure_ranges(network, network.backbone, examples.pictures(CANVAS)[0][:2, None])
    # Rounded, because the last digits change with the number of threads.
    ranges = {
        layer: (float(f"{low:.2g}"), float(f"{high:.2g}"))
        for layer, (low, high) in measured.items()
    }
    notice = "Seeded random weights, for timing only."
    path.parent.mkdir(parents=True, exist_ok=True)
    save_network(network, path, Manifest(model=name, lost_below=0, ranges=ranges, notice=notice))
