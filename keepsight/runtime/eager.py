"""Plain fp32 PyTorch behind the engine interface: the baseline that speed is measured against."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from keepsight.runtime.engine import Engine, Row, Value, split_rows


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
    def _run_batch(
        self,
        graph: str,
        size: int,
        rows: Sequence[Row],
        read: Collection[str],
        keep: Collection[str],
    ) -> list[Row]:
        inputs = {name: self._stack([row[name] for row in rows]) for name in rows[0]}
        outputs = self._functions[graph](**inputs)
        kept = {name: outputs[name] for name in keep}
        found = split_rows(graph, {name: self.download(outputs[name]) for name in read}, len(rows))
        return [
            {**{name: batch[index] for name, batch in kept.items()}, **row}
            for index, row in enumerate(found)
        ]

    def download(self, value: Value) -> NDArray[Any]:
        """See `Engine.download`."""
        return np.asarray(value.cpu() if isinstance(value, Tensor) else value)

    def _stack(self, values: Sequence[Value]) -> Tensor:
        tensors = [torch.as_tensor(value, device=self._device) for value in values]
        return torch.stack(tensors) if len(tensors) > 1 else tensors[0][None]
