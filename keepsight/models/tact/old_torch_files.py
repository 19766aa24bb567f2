"""Reads the tensors in a file from before PyTorch 1.6, which PyTorch now reads only unsafely.

The file is three small pickles, the object's, a list of storages' keys, and then those storages.
"""

import pickle
from collections import OrderedDict
from typing import Any, BinaryIO

import numpy as np
import torch

_MAGIC = 0x1950A86A20F9469CFC6C
_TYPES = {"Float": "<f4", "Double": "<f8", "Half": "<f2", "Long": "<i8", "Int": "<i4", "Byte": "u1"}


class _Inert:
    """Stands for a tensor or a NumPy value, and only keeps the arguments that would make it."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, _: object) -> None:
        pass


class _Tensor(_Inert):
    pass


class _Unpickler(pickle.Unpickler):
    """Makes containers and `_Inert`s, and calls nothing that the file names."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, encoding="latin1")  # Python 2's strings are bytes.
        self.types: dict[str, str] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return _Tensor
        if module == "torch" and name.removesuffix("Storage") in _TYPES:
            return _TYPES[name.removesuffix("Storage")]
        if module.partition(".")[0] in ("numpy", "_codecs") or name == "_rebuild_parameter":
            return _Inert
        raise pickle.UnpicklingError(f"GLOBAL {module}.{name} is not allowed")

    def persistent_load(self, saved: Any) -> Any:
        _, kind, key, *_ = saved
        self.types[key] = kind
        return key


def read_state(file: BinaryIO, key: str) -> dict[str, Any]:
    """The tensors of the saved mapping, or of the one that it holds under `key`."""
    if _Unpickler(file).load() != _MAGIC:
        raise pickle.UnpicklingError("this is not a PyTorch file")
    for _ in ("protocol", "system"):
        _Unpickler(file).load()
    saved = (reader := _Unpickler(file)).load()
    storages = {}
    for name in _Unpickler(file).load():
        kind, count = np.dtype(reader.types[name]), int.from_bytes(file.read(8), "little")
        storages[name] = torch.tensor(np.frombuffer(file.read(count * kind.itemsize), kind, count))
    tensors = {}
    for name, value in saved.get(key, saved).items():
        if isinstance(value, _Tensor):
            storage, offset, shape, strides, *_ = value.arguments
            tensors[name] = storages[storage].as_strided(shape, strides, offset)
    return tensors
