"""The weights that training starts from: a matched filter on whitened features."""

import math

import torch
from torch import Tensor, nn

from keepsight.models.tact.architecture import PYRAMID
from keepsight.models.tact.network import Tact
from keepsight.training.whitening import whiten

_FINE_EMPHASIS = 0.7


@torch.no_grad()
def start_as_matched_filter(network: Tact, levels: list[Tensor]) -> None:
    """Initialise the heads, given the backbone's output on some training views."""
    width = network.architecture.width
    whiten(network.query_projection, levels, _FINE_EMPHASIS)
    network.search_projection.load_state_dict(network.query_projection.state_dict())

    proposer, classifier = network.proposer, network.classifier
    proposer.kernel_gain.copy_(torch.tensor([2 / side**1.5 for side in PYRAMID]))
    nn.init.zeros_(proposer.non_local.out.get_parameter("1.weight"))
    identity = torch.eye(width)[..., None, None]
    _set(classifier.target, identity, torch.full((width,), 0.3))
    _set(classifier.candidate, identity, torch.zeros(width))
    for tower, bias in (
        (proposer.classify, [-2.0, 2.0]),
        (proposer.regress, [math.log(28)] * 4),
        (classifier.classify, [0.0, 0.0]),
        (classifier.regress, [0.0] * 4),
    ):
        read_out = tower[-1]
        assert isinstance(read_out, nn.Conv2d)
        _set(read_out, read_out.weight * 0.1, torch.tensor(bias))


def _set(layer: nn.Conv2d, weight: Tensor, bias: Tensor) -> None:
    layer.weight.copy_(weight)
    layer.get_parameter("bias").copy_(bias)
