"""The `tensorrt` runtime. TensorRT 11 and TensorRT-RTX differ only where `IS_RTX` says so."""

import logging
from collections import deque
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from keepsight.errors import EngineError
from keepsight.runtime.device import DeviceEngine, torch_dtype
from keepsight.runtime.gpu import Gpu
from keepsight.runtime.routes import Program

log = logging.getLogger(__name__)

IS_RTX = find_spec("tensorrt") is None
trt: Any = import_module("tensorrt_rtx" if IS_RTX else "tensorrt")
VERSION = f"{'TensorRT-RTX' if IS_RTX else 'TensorRT'} {trt.__version__}"

_TURING = (7, 5)


class _Logger(trt.ILogger):  # type: ignore[misc]
    """TensorRT returns only `None` or `False`, and tells its logger why."""

    def __init__(self) -> None:
        trt.ILogger.__init__(self)
        self.complaints: deque[str] = deque(maxlen=100)

    def log(self, severity: Any, message: str) -> None:
        if int(severity) <= int(trt.ILogger.Severity.WARNING):
            log.debug("%s: %s", VERSION, message)
            self.complaints.append(message)

    def failure(self, action: str) -> EngineError:
        reasons = "; ".join(list(self.complaints)[-3:]) or "it gave no reason"
        self.complaints.clear()
        return EngineError(f"{VERSION} could not {action}: {reasons}")


# One for the process: TensorRT goes on using the first logger that it is given.
_logger = _Logger()


def build_plan(
    graph: bytes, capability: tuple[int, int] | None = None, *, tf32: bool = True
) -> bytes:
    """An engine for a serialised ONNX graph, whose own types decide the precision.

    TensorRT builds for the current GPU, which has this `capability`. TensorRT-RTX needs no GPU.
    """
    _logger.complaints.clear()
    try:
        builder = trt.Builder(_logger)
    except TypeError:  # How the bindings report a constructor that returned null.
        raise _logger.failure("start its builder") from None
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, _logger)
    if not parser.parse(graph):
        _logger.complaints.extend(str(parser.get_error(i)) for i in range(parser.num_errors))
        raise _logger.failure("read the graph")
    for tensor in [
        *map(network.get_input, range(network.num_inputs)),
        *map(network.get_output, range(network.num_outputs)),
    ]:
        if -1 in tuple(tensor.shape):
            raise EngineError(f"{tensor.name} has the shape {tensor.shape}, which is not static")
    config = builder.create_builder_config()
    if not tf32:
        config.clear_flag(trt.BuilderFlag.TF32)
    if IS_RTX:
        # Otherwise it may allocate as it runs, which a CUDA graph cannot record.
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
        if capability == _TURING:  # The default is Ampere and later.
            config.num_compute_capabilities = 1
            config.set_compute_capability(trt.ComputeCapability.SM75, 0)
    plan = builder.build_serialized_network(network, config)
    # Shapes that contradict each other draw only a warning.
    if plan is None or any("not self-consistent" in each for each in _logger.complaints):
        raise _logger.failure("build the graph")
    return bytes(plan)


def load_plans(gpu: Gpu, plans: Mapping[tuple[str, int], bytes]) -> DeviceEngine:
    """An engine that runs `plans`, given by graph and batch size."""
    with gpu.stream("compute"):
        runtime = trt.Runtime(_logger)
        engines = {key: runtime.deserialize_cuda_engine(plan) for key, plan in plans.items()}
        if any(engine is None for engine in engines.values()):
            raise _logger.failure("load an engine")
        # They run one after another on one stream, so they can share their scratch memory.
        size = max(1, *(engine.device_memory_size_v2 for engine in engines.values()))
        scratch = torch.empty(size, dtype=torch.uint8, device=gpu.device)
        programs = {key: _bind(gpu, engine, scratch) for key, engine in engines.items()}
    return DeviceEngine(gpu, programs)


def _bind(gpu: Gpu, engine: Any, scratch: Tensor) -> Program:
    context = engine.create_execution_context(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
    if context is None:
        raise _logger.failure("prepare an engine for this GPU")
    context.set_device_memory(scratch.data_ptr(), len(scratch))
    inputs: dict[str, Tensor] = {}
    outputs: dict[str, Tensor] = {}
    for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        # PyTorch aligns each allocation to 512 bytes, and TensorRT needs 256.
        buffer = torch.zeros(
            tuple(engine.get_tensor_shape(name)),
            dtype=torch_dtype(trt.nptype(engine.get_tensor_dtype(name))),
            device=gpu.device,
        )
        if not context.set_tensor_address(name, buffer.data_ptr()):
            raise _logger.failure(f"bind {name}")
        is_input = engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
        (inputs if is_input else outputs)[name] = buffer

    # The context has only the scratch memory's address, so the argument keeps that alive.
    def launch(_: Tensor = scratch) -> None:
        if not context.execute_async_v3(gpu.compute_stream):
            raise _logger.failure("run an engine")

    capturable = not IS_RTX or context.is_stream_capturable(gpu.compute_stream)
    return Program(inputs, outputs, launch, capturable)
