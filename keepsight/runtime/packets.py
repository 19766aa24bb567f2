"""Several small arrays in one buffer, so that they cross to or from the device in one copy."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from keepsight.runtime.gpu import Gpu

Port = tuple[torch.dtype, Sequence[int]]
"""A tensor's type and shape."""


class Mirror(NamedTuple):
    """A packet's counterpart in pinned memory."""

    whole: Tensor
    arrays: Mapping[str, NDArray[Any]]


class Packet:
    """Its place on the device never moves, so a CUDA graph can use `tensors`."""

    def __init__(self, gpu: Gpu, ports: Mapping[str, Port]) -> None:
        self._gpu, self._ports = gpu, ports
        self._sizes = [dtype.itemsize * math.prod(shape) for dtype, shape in ports.values()]
        *self._starts, total = accumulate((size + -size % 16 for size in self._sizes), initial=0)
        self.whole = torch.zeros(total, dtype=torch.uint8, device=gpu.device)
        self.tensors = self._views(self.whole)
        self.idle: list[Mirror] = []

    def mirror(self) -> Mirror:
        """One that no queued copy uses. Put it in `idle` once its own copy has been waited for."""
        if self.idle:
            return self.idle.pop()
        whole = self._gpu.pinned(self.whole.shape, torch.uint8)
        return Mirror(whole, {name: view.numpy() for name, view in self._views(whole).items()})

    def _views(self, whole: Tensor) -> dict[str, Tensor]:
        places = zip(self._ports.items(), self._starts, self._sizes, strict=True)
        return {
            name: whole[start : start + size].view(dtype).view(*shape)
            for (name, (dtype, shape)), start, size in places
        }
