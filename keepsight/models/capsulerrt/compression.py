"""KDPMC (section 3.5): poses of 8 numbers instead of 16.

A vote multiplies a pose from the right, so mixing a pose's four rows into two, from the left,
commutes with voting: the trained transforms hold for the short poses as they are.
"""

import torch
from torch import Tensor

from keepsight.models.capsulerrt.head import Head
from keepsight.models.capsulerrt.routing import Capsules, PrimaryCaps


def row_mixes(layers: list[Capsules]) -> Tensor:
    """The [2, 4] matrix that shortens these layers' poses.

    Its first row is their principal component, which gives the paper's PM-short. The second
    starts AM as what is left of the mean row.
    """
    rows = torch.cat(
        [each.poses.unflatten(2, (4, 4)).movedim(3, 0).flatten(1) for each in layers], 1
    )
    principal = torch.linalg.eigh(rows @ rows.T).eigenvectors[:, -1]
    rest = 0.25 - principal * principal.mean()
    return torch.stack([principal, rest / rest.norm().clamp(min=1e-6)])


@torch.no_grad()
def compress(wide: Head, mixes: Tensor, short: Head) -> None:
    """Make `short` the head whose poses are those of `wide`, shortened by `mixes`."""
    state = wide.state_dict()

    def shorten(name: str) -> None:
        by_row = state[name].unflatten(0, (-1, 4))
        state[name] = torch.einsum("sr,cr...->cs...", mixes, by_row).flatten(0, 1)

    for name, module in wide.named_modules():
        if isinstance(module, PrimaryCaps):
            shorten(f"{name}.pose.weight")
            shorten(f"{name}.pose.bias")
    # The mixes are orthonormal, so their transpose is the way back.
    shorten("decoder.poses.weight")
    short.load_state_dict(state)


def misalignment(short: Capsules, wide: Capsules) -> Tensor:
    """Equation 5: the share of the wide poses that the best map from the short ones misses.

    Each type has its own linear map.
    """
    have, want = (each.poses.movedim(0, 2).flatten(2) for each in (short, wide))
    with torch.no_grad():
        ridge = 1e-3 * have.shape[2] * torch.eye(have.shape[1], device=have.device)
        mapping = torch.linalg.solve(have @ have.mT + ridge, have @ want.mT).mT
    missed: Tensor = (mapping @ have - want).square().sum() / want.square().sum()
    return missed
