"""The engine that both GPU runtimes share. They differ only in how a graph is launched."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from keepsight.errors import EngineError
from keepsight.runtime.cuts import Cut, draw
from keepsight.runtime.engine import Crop, Engine, Row, Value, split_rows
from keepsight.runtime.gpu import Gpu


class Program(NamedTuple):
    """One graph at one batch size, bound to buffers on the device that never move."""

    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    launch: Callable[[], None]
    """Queues the work that turns the inputs into the outputs, in the compute lane."""
    capturable: bool = True


class _Recording:
    """A program and the guard on its outputs, as one CUDA graph."""

    def __init__(self, gpu: Gpu, program: Program) -> None:
        self.program = program
        # A sum is finite only if all its terms are, so one number read back vouches for a tensor.
        self.sums = sums = {
            name: torch.zeros(1, device=gpu.device)
            for name, tensor in program.outputs.items()
            if tensor.is_floating_point()
        }

        def work() -> None:
            program.launch()
            for name, total in sums.items():
                total.copy_(program.outputs[name].sum(dtype=torch.float32))

        # Libraries allocate and choose kernels on a first run, which they may not do in a capture.
        work()
        self.replay = gpu.capture(work) if program.capturable else work


class DeviceEngine(Engine):
    """Runs programs, given by graph and batch size. Its values are tensors on the device.

    A call costs a few kernels per batch rather than per row. Every call waits for its own work.
    """

    def __init__(self, gpu: Gpu, programs: Mapping[tuple[str, int], Program]) -> None:
        super().__init__({size for _, size in programs})
        self.gpu = gpu
        self.jpeg_decoder: Callable[[bytes], Tensor | None] | None = None
        with gpu.lane("compute"), torch.inference_mode():
            # Largest first, so that the others fit in its scratch memory.
            self._recordings = {
                key: _Recording(gpu, programs[key])
                for key in sorted(programs, key=lambda key: -key[1])
            }

    @torch.inference_mode()
    def _run_batch(
        self,
        graph: str,
        size: int,
        rows: Sequence[Row],
        read: Collection[str],
        keep: Collection[str],
    ) -> list[Row]:
        recording, count = self._recordings[graph, size], len(rows)
        outputs = recording.program.outputs
        with self.gpu.lane("compute"):
            for name, buffer in recording.program.inputs.items():
                self._fill(buffer, [row[name] for row in rows])
            recording.replay()
            sums = {name: _to_host(recording.sums[name]) for name in keep if name in recording.sums}
            arrays = {name: _to_host(outputs[name][:count]) for name in read}
            # A copy for each row: a view would keep its whole batch alive in a target's state.
            kept = {name: [row.clone() for row in outputs[name][:count]] for name in keep}
        split_rows(graph, sums, 0)
        return [
            {**{name: tensors[index] for name, tensors in kept.items()}, **row}
            for index, row in enumerate(split_rows(graph, arrays, count))
        ]

    def _fill(self, buffer: Tensor, values: Sequence[Value]) -> None:
        """Put one input's rows in its buffer, taking neighbours of the same kind together."""
        start = 0
        for kind, group in groupby(values, _kind):
            alike = list(group)
            part = buffer[start : start + len(alike)]
            if isinstance(kind, Crop):
                draw([cut.frame for cut in alike], kind, part)
            elif kind is Tensor:
                torch.stack(alike, out=part)
            else:
                staged = self.gpu.pinned(part.shape, part.dtype)
                np.stack(alike, out=staged.numpy())
                part.copy_(staged, non_blocking=True)
            start += len(alike)
        if start < len(buffer):
            # Or what an earlier batch left there could trip the guard on this one.
            buffer[start:] = buffer[start - 1]

    def upload(self, array: NDArray[Any]) -> Tensor:
        """Copy through pinned memory, on a stream of its own, while the graphs go on running."""
        try:
            with self.gpu.lane("copy"):
                staged = self.gpu.pinned(array.shape, torch_dtype(array.dtype))
                np.copyto(staged.numpy(), array)
                return staged.to(self.gpu.device, non_blocking=True)
        except RuntimeError as error:
            raise EngineError(f"copying to the GPU failed: {error}") from error

    def download(self, value: Value) -> NDArray[Any]:
        """See `Engine.download`."""
        try:
            if isinstance(value, Cut):
                with self.gpu.lane("compute"):
                    canvas = value.frame.new_empty((1, *value.crop.canvas, 3))
                    draw([value.frame], value.crop, canvas)
                value = canvas[0]
            if isinstance(value, Tensor):
                with self.gpu.lane("copy"):
                    value = value.cpu().numpy()
        except RuntimeError as error:
            raise EngineError(f"copying from the GPU failed: {error}") from error
        return np.asarray(value)

    def crop(self, frame: Value, crop: Crop) -> Cut:
        """See `Engine.crop`. The result holds on to the frame."""
        return Cut(frame, crop)

    def decode_jpeg(self, data: bytes) -> Tensor | None:
        """See `Engine.decode_jpeg`."""
        return self.jpeg_decoder(data) if self.jpeg_decoder else None


def torch_dtype(dtype: np.dtype[Any] | type[np.generic]) -> torch.dtype:
    """PyTorch's name for a NumPy type."""
    return torch.from_numpy(np.empty(0, dtype)).dtype


def _kind(value: Value) -> object:
    return value.crop if isinstance(value, Cut) else type(value)


def _to_host(tensor: Tensor) -> NDArray[Any]:
    """Start a copy to pinned memory. The array may be read once the lane has been left."""
    return tensor.to("cpu", non_blocking=True).numpy()
