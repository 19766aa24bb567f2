"""Plain fp32 PyTorch behind the engine interface: the baseline that speed is measured against."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from keepsight.runtime.crops import Crops
from keepsight.runtime.engine import Engine, Inputs, Outputs, check_finite, handles


class EagerEngine(Engine):
    """Calls each graph's function as it is. Their weights must already be on `device`.

    As in research code, frames are resized on the host, and what one graph hands to the next stays
    a tensor that nothing copies or inspects.
    """

    def __init__(
        self,
        functions: Mapping[str, Callable[..., Mapping[str, Tensor]]],
        batch_sizes: Collection[int] = (1,),
        device: str = "cpu",
    ) -> None:
        super().__init__(batch_sizes)
        self._functions = functions
        self._device = device

    @torch.inference_mode()
    def run(
        self, graph: str, inputs: Inputs, read: tuple[str, ...] = (), keep: tuple[str, ...] = ()
    ) -> Outputs:
        """See `Engine.run`."""
        parts = [
            self._functions[graph](**{name: self._tensor(rows) for name, rows in part.items()})
            for _, _, part in self._batches(inputs)
        ]
        outputs = {name: handles(row for part in parts for row in part[name]) for name in keep}
        for name in read:
            found = np.concatenate([self.fetch(part[name]) for part in parts])
            outputs[name] = check_finite(graph, name, found)
        return outputs

    def fetch(self, handle: Any) -> NDArray[Any]:
        """See `Engine.fetch`."""
        return np.asarray(torch.as_tensor(handle).cpu())

    def _tensor(self, rows: NDArray[Any] | Crops) -> Tensor:
        if isinstance(rows, Crops):
            rows = rows.draw(np.empty((len(rows), *rows.canvas, 3), np.uint8))
        if not rows.dtype.hasobject:
            kind = torch.float32 if rows.dtype.kind == "f" else None
            return torch.tensor(rows, dtype=kind, device=self._device)
        tensors = [torch.as_tensor(row, device=self._device) for row in rows]
        return torch.stack(tensors) if len(tensors) > 1 else tensors[0][None]
