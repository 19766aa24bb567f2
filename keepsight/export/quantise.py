"""int8: measure activation ranges in PyTorch, and write them into an ONNX graph as Q/DQ pairs."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from torch import Tensor, nn

from keepsight.export.onnx_graph import parameter_name

Ranges = Mapping[str, tuple[float, float]]
"""The lowest and highest input of each convolution, by module name."""

_CLIPPED_SHARE = 2e-5


def measure_ranges(
    network: nn.Module, run: Callable[[Tensor], object], images: Iterable[Tensor]
) -> Ranges:
    """The range that each convolution of `network` receives while `run` is given `images`."""
    seen: dict[str, list[tuple[float, float]]] = defaultdict(list)

    def observe(name: str, _: nn.Module, inputs: tuple[Tensor]) -> None:
        values = inputs[0].flatten()
        top = values.topk(1 + int(_CLIPPED_SHARE * len(values))).values[-1]
        seen[name].append((min(values.min().item(), 0), top.item()))

    hooks = [
        module.register_forward_pre_hook(partial(observe, name))
        for name, module in network.named_modules()
        if isinstance(module, nn.Conv2d)
    ]
    with torch.inference_mode():
        for image in images:
            run(image)
    for hook in hooks:
        hook.remove()
    return {
        name: (min(low for low, _ in pairs), float(np.quantile([high for _, high in pairs], 0.9)))
        for name, pairs in seen.items()
    }


def quantise(model: onnx.ModelProto, ranges: Ranges, *, for_cpu: bool) -> onnx.ModelProto:
    """A copy of `model` in which the convolutions named in `ranges` run in int8.

    TensorRT takes only symmetric signed values. A CPU is fastest on unsigned activations, and
    without VNNI it sums pairs of products in 16 bits, so there the weights keep to 7 bits.
    """
    result = onnx.ModelProto()
    result.CopyFrom(model)
    graph = result.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    producers = {output: node for node in graph.node for output in node.output}
    nodes: list[onnx.NodeProto] = []

    def constant(name: str, value: NDArray[np.generic]) -> str:
        graph.initializer.append(numpy_helper.from_array(value, name))
        return name

    activations: dict[str, tuple[float, float]] = {}
    for node in graph.node:
        layer = parameter_name(node.input[1]) if node.op_type == "Conv" else ""
        if (span := ranges.get(layer.removesuffix(".weight"))) is None:
            continue
        activations[node.input[0]] = span
        # Quantising before a max-pool too changes no value, and lets the pool run in int8.
        if (source := producers[node.input[0]]).op_type == "MaxPool":
            activations[source.input[0]] = span
        name = node.input[1]
        weight = numpy_helper.to_array(stored[name])
        scale = np.abs(weight).max((1, 2, 3)).clip(1e-8) / np.float32(63 if for_cpu else 127)
        rounded = np.round(weight / scale[:, None, None, None]).astype(np.int8)
        graph.initializer.remove(stored[name])
        inputs = [
            constant(f"{name}.int8", rounded),
            constant(f"{name}.scale", scale),
            constant(f"{name}.zero", np.zeros(len(scale), np.int8)),
        ]
        nodes.append(helper.make_node("DequantizeLinear", inputs, [name], axis=0))

    for node in graph.node:
        # Every reader takes the rounded tensor, so residual sums fuse into their convolutions.
        node.input[:] = [f"{name}.rounded" if name in activations else name for name in node.input]
        nodes.append(node)
        for name in activations.keys() & node.output:
            low, high = activations[name]
            unsigned = for_cpu and low >= 0
            step = max(high, -low, 1e-6) / (255 if unsigned else 127)
            grid = [
                constant(f"{name}.scale", np.array(step, np.float32)),
                constant(f"{name}.zero", np.zeros((), np.uint8 if unsigned else np.int8)),
            ]
            nodes += [
                helper.make_node("QuantizeLinear", [name, *grid], [f"{name}.int8"]),
                helper.make_node("DequantizeLinear", [f"{name}.int8", *grid], [f"{name}.rounded"]),
            ]
    graph.ClearField("node")
    graph.node.extend(nodes)
    return result
