"""The CPU runtime: ONNX graphs under OpenVINO."""

import sys
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from keepsight.runtime.engine import Batch, Engine, Row, split_rows, stack_rows

# OpenVINO reports its own import to a web service unless this module is missing, and a `None`
# entry makes it so.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino  # noqa: E402

VERSION: str = openvino.__version__
_MOST_LANES = 2
"""Each lane holds its own copy of every graph's buffers: about 170 MB for `tact`."""
_core = openvino.Core()


def device_name() -> str:
    """The processor, with the instruction sets that decide which kernels run on it."""
    name, abilities = (
        _core.get_property("CPU", key) for key in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")
    )
    return f"{name.strip()} ({', '.join(sorted(set(abilities) - {'EXPORT_IMPORT', 'BIN'}))})"


def compile_onnx(graph: bytes, threads: int = 0, lanes: int = 1) -> openvino.CompiledModel:
    """Compile serialised ONNX, to run `lanes` requests at once on `threads` or all cores."""
    options = {
        "INFERENCE_NUM_THREADS": threads,
        "NUM_STREAMS": lanes,
        # Decoding and other processes share these cores.
        "ENABLE_CPU_PINNING": False,
        # Precision is the graph's to decide; the default is bfloat16 where the CPU has it.
        "INFERENCE_PRECISION_HINT": "f32",
    }
    return _core.compile_model(_core.read_model(graph), "CPU", options)


class CpuEngine(Engine):
    """Runs serialised ONNX graphs, given by name and batch size.

    A lone call gets all the cores. Two run side by side, each on half of them,
    because no core then waits for another between layers.
    """

    def __init__(self, graphs: Mapping[tuple[str, int], bytes]) -> None:
        super().__init__({size for _, size in graphs})
        with ThreadPoolExecutor(4) as pool:
            alone = list(pool.map(compile_onnx, graphs.values()))
            self._lanes = min(_MOST_LANES, int(alone[0].get_property("INFERENCE_NUM_THREADS")))
            abreast = alone
            if self._lanes > 1:
                abreast = list(pool.map(partial(compile_onnx, lanes=self._lanes), graphs.values()))
        self._requests = {
            key: [model.create_infer_request() for model in (one, *[many] * self._lanes)]
            for key, one, many in zip(graphs, alone, abreast, strict=True)
        }

    @property
    def max_batch(self) -> int:
        """Enough rows to fill every lane."""
        return max(self._lanes, self.batch_sizes[-1])

    def _run_batches(
        self, graph: str, batches: Sequence[Batch], read: Collection[str], keep: Collection[str]
    ) -> list[Row]:
        outputs: list[Row] = []
        for start in range(0, len(batches), self._lanes):
            group = batches[start : start + self._lanes]
            if len(group) == 1:
                outputs += super()._run_batches(graph, group, read, keep)
                continue
            requests = [
                self._requests[graph, size][1 + lane] for lane, (size, _) in enumerate(group)
            ]
            for request, (size, rows) in zip(requests, group, strict=True):
                request.start_async(stack_rows(rows, size))
            for request in requests:
                request.wait()
            for request, (_, rows) in zip(requests, group, strict=True):
                outputs += _collect(request, graph, len(rows), (*read, *keep))
        return outputs

    def _run_batch(
        self,
        graph: str,
        size: int,
        rows: Sequence[Row],
        read: Collection[str],
        keep: Collection[str],
    ) -> list[Row]:
        request = self._requests[graph, size][0]
        request.infer(stack_rows(rows, size), share_outputs=True)
        return _collect(request, graph, len(rows), (*read, *keep))


def _collect(
    request: openvino.InferRequest, graph: str, rows: int, names: Sequence[str]
) -> list[Row]:
    return split_rows(graph, {name: request.get_tensor(name).data for name in names}, rows)
