import pytest
from gpu_stand_ins import HAS_TENSORRT
from toy_model import share_traces

from keepsight.runtime import backends


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    monkeypatch.setattr(backends, "gpu_present", lambda: False)
    share_traces(monkeypatch)


@pytest.fixture(scope="session")
def tensorrt(require):
    """`runtime.tensorrt`, over the one builder that needs no GPU."""
    require(HAS_TENSORRT, "TensorRT-RTX")
    from keepsight.runtime import tensorrt

    require(tensorrt.IS_RTX, "TensorRT-RTX rather than TensorRT")
    return tensorrt
