"""The two GPU backends."""

import logging
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING

import torch

from keepsight import sample
from keepsight.errors import EngineError
from keepsight.runtime.backends import Backend, Captured, Compiled
from keepsight.runtime.device import DeviceEngine
from keepsight.runtime.gpu import Device, Gpu, check_device
from keepsight.runtime.jpeg import choose_decoder
from keepsight.runtime.routes import Program
from keepsight.settings import Settings

if TYPE_CHECKING:
    from keepsight.models.common.spec import ExportSpec, TensorFunction, Tensors

log = logging.getLogger(__name__)

CUDA_BATCH_SIZES = (1, 2, 4, 8, 16, 32)
_PRECISIONS = ("fp16", "fp32")


def gpu_backends(settings: Settings) -> list[Backend]:
    """TensorRT and then CUDA graphs, as far as the settings allow. A bad GPU is an error."""
    device = check_device(settings.device)
    backends: list[Backend] = []
    if settings.runtime != "cuda":
        try:
            backends.append(tensorrt_backend(settings, device))
        except EngineError as error:
            if settings.runtime == "tensorrt":
                raise
            log.warning("%s; using the cuda runtime", error)
    if settings.runtime != "tensorrt":
        backends.append(_cuda_backend(settings, device))
    return backends


def allows_tf32(precision: str) -> bool:
    """Whether fp32 graphs may use tensor cores. An fp32 engine is the exact fall-back."""
    return precision != "fp32"


def import_tensorrt() -> ModuleType:
    """`runtime.tensorrt`, or an `EngineError` that says how to install what it needs."""
    try:
        from keepsight.runtime import tensorrt
    except (ImportError, OSError) as error:
        raise EngineError(
            f"TensorRT cannot be imported ({error}); it comes with keepsight's [gpu] extra"
        ) from None
    return tensorrt


def tensorrt_backend(settings: Settings, device: Device) -> Compiled:
    """Few batch sizes, because every graph is traced and tuned once for each."""
    tensorrt = import_tensorrt()
    return Compiled(
        "tensorrt",
        tensorrt.VERSION,
        device.name,
        _PRECISIONS,
        batch_sizes=(1, 8, 32),
        build=lambda exporter, graph, size, precision: tensorrt.build_plan(
            exporter.onnx(graph, size, precision, for_cpu=False),
            device.capability,
            tf32=allows_tf32(precision),
        ),
        load=lambda plans: _with_jpeg(tensorrt.load_plans(Gpu(settings.device), plans), settings),
    )


def _cuda_backend(settings: Settings, device: Device) -> Captured:
    return Captured(
        "cuda",
        torch.__version__,
        device.name,
        _PRECISIONS,
        batch_sizes=CUDA_BATCH_SIZES,
        capture=lambda *what: _with_jpeg(capture(Gpu(settings.device), *what), settings),
    )


def capture(gpu: Gpu, spec: "ExportSpec", sizes: Sequence[int], precision: str) -> DeviceEngine:
    """Every graph at every size, as a CUDA graph."""
    if precision not in _PRECISIONS:
        raise EngineError(f"the cuda runtime has no {precision}; that needs TensorRT")
    # A graph keeps the kernels that were chosen as it was captured.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=allows_tf32(precision)):
        with gpu.stream("compute"):
            programs = dict(_programs(gpu, spec, sizes, half=precision == "fp16"))
        return DeviceEngine(gpu, programs)


def _programs(
    gpu: Gpu, spec: "ExportSpec", sizes: Sequence[int], *, half: bool
) -> Iterator[tuple[tuple[str, int], Program]]:
    # The original stays on the CPU, as the reference that the engine is checked against.
    placed = replace(spec, network=deepcopy(spec.network).to(gpu.device))
    for name, graph in placed.graphs.items():
        network, function = placed.bound(name, half=half)
        if network is not placed.network:
            # The layout that tensor cores read; cuDNN would convert the weights on every call.
            torch.nn.utils.convert_conv2d_weight_memory_format(network, torch.channels_last)
        for size in sizes:
            inputs = {key: rows.to(gpu.device) for key, rows in graph.batch(size).items()}
            yield (name, size), _bind(function, inputs)


@torch.inference_mode()
def _bind(function: "TensorFunction", inputs: "Tensors") -> Program:
    outputs = {name: tensor.new_empty(tensor.shape) for name, tensor in function(**inputs).items()}

    def launch() -> None:
        for name, tensor in function(**inputs).items():
            outputs[name].copy_(tensor)

    return Program(inputs, outputs, launch)


def _with_jpeg(engine: DeviceEngine, settings: Settings) -> DeviceEngine:
    if settings.gpu_jpeg is not False:
        picture = sample.photograph("coffee", (1280, 720))
        choose_decoder(engine, picture, even_if_slower=bool(settings.gpu_jpeg))
    return engine
