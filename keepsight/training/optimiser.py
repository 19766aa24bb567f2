"""Muon for the hidden layers and AdamW for the rest.

`torch.optim.Muon` takes no convolution kernels and works in bfloat16, which most CPUs only emulate.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

_WEIGHT_DECAY = 0.03


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalised, at the scale of an AdamW step (Jordan et al., 2024)."""

    def __init__(self, parameters: Iterable[Tensor], lr: float) -> None:
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                momentum.lerp_(weight.grad, 0.05)
                update = _orthogonalise(weight.grad.lerp(momentum, 0.95).flatten(1))
                weight.mul_(1 - group["lr"] * _WEIGHT_DECAY)
                weight.sub_(
                    update.view_as(weight), alpha=0.2 * group["lr"] * max(update.shape) ** 0.5
                )


def make_optimisers(network: nn.Module, rate: float) -> list[torch.optim.Optimizer]:
    """Optimisers for the weights that need gradients. Each group's `peak` is its highest rate."""
    hidden, read_outs, backbone, rest = (list[Tensor]() for _ in range(4))
    for name, weight in network.named_parameters():
        if not weight.requires_grad:
            continue
        if name.startswith("backbone."):
            backbone.append(weight)
        elif name.endswith("weight") and weight.ndim > 1:
            (hidden if len(weight) > 4 else read_outs).append(weight)
        else:
            rest.append(weight)
    groups = [(rest, 1.0), (read_outs, 0.1), (backbone, 0.06)]
    optimisers = [
        Muon(hidden, rate),
        torch.optim.AdamW(
            [{"params": weights, "lr": rate * share} for weights, share in groups],
            betas=(0.9, 0.98),
            weight_decay=0,
            fused=True,
        ),
    ]
    for group in (group for optimiser in optimisers for group in optimiser.param_groups):
        group["peak"] = group["lr"]
    return optimisers


def restore(optimiser: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """Load a checkpoint's state. Format 1 lacks TACT's `layer3`, which heads the last group."""
    old, new = (state["param_groups"][-1]["params"] for state in (saved, optimiser.state_dict()))
    moved = dict(zip(reversed(old), reversed(new), strict=False))
    saved["state"] = {moved.get(index, index): value for index, value in saved["state"].items()}
    old[:] = new
    optimiser.load_state_dict(saved)


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Newton-Schulz steps that bring every singular value near 1."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalise(matrix.T).T
    matrix = matrix / matrix.norm().clamp(min=1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(
            gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445
        )
    return matrix
