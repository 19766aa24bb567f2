"""Real pictures for engines to be checked on."""

import numpy as np
import torch
from torch import Tensor

from keepsight import sample

# Each row's picture, and an object in it in normalized coordinates.
_ROWS = (
    ("coffee", (0.28, 0.04, 0.68, 0.75)),
    ("rocket", (0.47, 0.29, 0.54, 0.95)),
    ("coffee", (0.53, 0.57, 0.67, 0.82)),
)


def pictures(canvas: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """RGB uint8 pictures [3, H, W, 3], and the corners [3, 4] of an object in each."""
    size = canvas[::-1]
    images = [sample.photograph(name, size) for name, _ in _ROWS]
    boxes = torch.tensor([box for _, box in _ROWS]) * torch.tensor(size * 2)
    return torch.from_numpy(np.stack(images)), boxes
