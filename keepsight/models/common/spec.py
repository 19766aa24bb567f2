"""What a model tells the exporter and the runtimes about itself."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property, partial
from inspect import signature

import torch
from torch import Tensor, nn

Tensors = Mapping[str, Tensor]
"""Tensors by name, each with the batch as its first dimension."""

TensorFunction = Callable[..., Tensors]


@dataclass(frozen=True)
class Graph:
    """One function of a network, with static shapes."""

    function: TensorFunction
    """Takes the network, and then the inputs by name."""
    examples: Callable[[], Tensors]
    """A few different, realistic rows of input."""
    low_precision: bool = False
    """Runs in the engine's precision. The others are cheap or could overflow, and stay in fp32."""
    choices: tuple[str, ...] = ()
    """Outputs that can flip on a near tie. The function also takes each by name, ready made."""

    @classmethod
    def of(
        cls,
        function: TensorFunction,
        known: Callable[[], Tensors],
        *,
        low_precision: bool = False,
        choices: tuple[str, ...] = (),
    ) -> "Graph":
        """The graph whose inputs are the function's required parameters.

        Their examples are taken from `known`.
        """
        _, *parameters = signature(function).parameters.values()
        inputs = [each.name for each in parameters if each.default is each.empty]
        chosen = tuple(each.name for each in parameters if each.name in choices)
        return cls(
            function, lambda: {name: known()[name] for name in inputs}, low_precision, chosen
        )

    def batch(self, size: int) -> Tensors:
        """The examples, repeated or cut to that many rows."""
        return {
            name: rows[torch.arange(size) % len(rows)].contiguous()
            for name, rows in self.examples().items()
        }


@dataclass(frozen=True)
class ExportSpec:
    """A network with its weights, and the graphs that serve it."""

    network: nn.Module
    graphs: Mapping[str, Graph]
    calibration_pass: Callable[[Tensor], object]
    """Passes RGB uint8 pictures [B, H, W, 3] through the layers that int8 applies to."""

    def bound(self, name: str, *, half: bool = False) -> tuple[nn.Module, TensorFunction]:
        """The network that a graph uses, and the graph as a function of its inputs alone."""
        graph = self.graphs[name]
        if not (half and graph.low_precision):
            return self.network, partial(graph.function, self.network)

        def in_half(**inputs: Tensor) -> Tensors:
            outputs = graph.function(self._half, **inputs)
            return {name: tensor.float() for name, tensor in outputs.items()}

        return self._half, in_half

    @cached_property
    def _half(self) -> nn.Module:
        return deepcopy(self.network).half()
