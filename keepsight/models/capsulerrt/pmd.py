"""The Parallel Multi-Dimensional unit (Stollenga et al., 2015): six LSTMs sweep through a cube."""

import torch
from torch import Tensor, nn

HIDDEN = 2
_AXES = (1, 2, 3)
_SWEEPS = 2 * len(_AXES)


class Pmd(nn.Module):
    """[B, S, S, S] to [B, HIDDEN, S, S, S]. Each sweep is a 3x3 convolutional LSTM over planes."""

    def __init__(self) -> None:
        super().__init__()
        self.gates = nn.Conv2d(
            _SWEEPS * (1 + HIDDEN), _SWEEPS * 4 * HIDDEN, 3, padding=1, groups=_SWEEPS
        )

    def forward(self, cube: Tensor) -> Tensor:
        batch, side = cube.shape[:2]
        # Each sweep's own axis goes first, so that all six take their steps together.
        turned = [cube.transpose(1, axis) for axis in _AXES]
        sweeps = torch.stack([way for each in turned for way in (each, each.flip(1))], 2)
        hidden = memory = cube.new_zeros(batch, _SWEEPS, HIDDEN, side * side)
        steps = []
        for plane in sweeps.flatten(3).unbind(1):
            seen = torch.cat([plane[:, :, None], hidden], 2).reshape(batch, -1, side, side)
            gates = self.gates(seen).reshape(batch, _SWEEPS, 4 * HIDDEN, -1)
            admit, keep, show, news = gates.chunk(4, 2)
            memory = keep.sigmoid() * memory + admit.sigmoid() * news.tanh()
            hidden = show.sigmoid() * memory.tanh()
            steps.append(hidden)
        ways = [way.unflatten(3, (side, side)) for way in torch.stack(steps, 3).unbind(1)]
        first, second, third = (
            (forwards + backwards.flip(2)).transpose(2, axis + 1)
            for axis, forwards, backwards in zip(_AXES, ways[::2], ways[1::2], strict=True)
        )
        summed: Tensor = first + second + third
        return summed
