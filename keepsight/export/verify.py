"""Compares an engine with fp32 PyTorch."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from keepsight.errors import EngineError
from keepsight.models.common.spec import ExportSpec
from keepsight.runtime.engine import Engine

Row = Mapping[str, NDArray[Any]]

TOLERANCE = {"fp32": 0.01, "fp16": 0.03, "int8": 0.25}
"""The largest error allowed in any output of any row, as a share of that output's own norm.

fp32's leaves room for the TF32 arithmetic that GPUs use by default.
"""


def verify(engine: Engine, spec: ExportSpec, precision: str) -> dict[str, float]:
    """Run every graph at every batch size, and return each graph's worst error.

    Raises `EngineError` if one is over its tolerance.
    """
    worst = {}
    for name, graph in spec.graphs.items():
        examples = graph.examples()
        rows = [
            dict(zip(examples, (tensor.cpu().numpy() for tensor in row), strict=True))
            for row in zip(*examples.values(), strict=True)
        ]
        unaided = [_expect(spec, name, row) for row in rows]
        limit = TOLERANCE[precision if graph.low_precision else "fp32"]
        worst[name] = 0.0
        for size in engine.batch_sizes:
            # Whole batches only, so that it is this size that runs.
            order = [index % len(rows) for index in range(size * -(-len(rows) // size))]
            found = _run(engine, name, [rows[index] for index in order], tuple(unaided[0]))
            expected = list(unaided)
            for index, outputs in zip(order, found, strict=True):
                chosen = {choice: outputs[choice] for choice in graph.choices}
                if any(not np.array_equal(chosen[key], expected[index][key]) for key in chosen):
                    expected[index] = _expect(spec, name, {**rows[index], **chosen})
                for output, error in _errors(
                    outputs, expected[index], unaided[index], chosen
                ).items():
                    if not error <= limit:
                        raise EngineError(
                            f"graph {name} at batch {size} differs from PyTorch by {error:.2%} "
                            f"in {output}, where {precision} allows {limit:.0%}"
                        )
                    worst[name] = max(worst[name], error)
    return worst


def _run(engine: Engine, graph: str, rows: list[Row], outputs: tuple[str, ...]) -> list[Row]:
    """By way of the state pool, so that its gathers and scatters are checked as well."""
    with engine.step():
        inputs = {name: engine.store(np.stack([row[name] for row in rows])) for name in rows[0]}
        kept = engine.run(graph, inputs, keep=outputs)
    found: list[Row] = [
        {name: engine.fetch(kept[name][index]) for name in outputs} for index in range(len(rows))
    ]
    engine.forget()
    return found


@torch.inference_mode()
def _expect(spec: ExportSpec, graph: str, row: Row) -> dict[str, NDArray[Any]]:
    network, function = spec.bound(graph)
    device = next(network.parameters()).device
    outputs = function(**{name: torch.tensor(a[None], device=device) for name, a in row.items()})
    return {name: tensor[0].cpu().numpy() for name, tensor in outputs.items()}


def _errors(found: Row, expected: Row, unaided: Row, chosen: Mapping[str, Any]) -> dict[str, float]:
    errors = {name: _distance(found[name], expected[name]) for name in found if name not in chosen}
    for name, choices in chosen.items():
        # A near tie may reorder or swap some choices, but most must be ones that PyTorch made too.
        nearest = [min(_distance(choice, own) for own in unaided[name]) for choice in choices]
        errors[name] = float(np.quantile(nearest, 0.4))
    return errors


def _distance(found: NDArray[Any], expected: NDArray[Any]) -> float:
    reference = expected.astype(np.float64)
    return float(np.linalg.norm(found - reference) / max(float(np.linalg.norm(reference)), 1e-2))
