"""A target's state as bytes: its named arrays in a safetensors container."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load, save

from keepsight.errors import InvalidInputError

FORMAT = 2
_LARGEST = 1e6

Arrays = Mapping[str, NDArray[Any]]
Layout = Mapping[str, tuple[type[np.generic], tuple[int, ...]]]
"""The type and shape of each array of a state."""


def dump_state(arrays: Arrays, weights: str) -> bytes:
    """The arrays, with the format's version and the digest of the weights that made them."""
    header = np.frombuffer(bytes([FORMAT]) + bytes.fromhex(weights), np.uint8)
    return save({"header": header, **{name: np.ascontiguousarray(a) for name, a in arrays.items()}})


def load_state(
    data: bytes,
    weights: str,
    layouts: Sequence[Layout],
    from_format_1: Callable[[Arrays], Arrays],
) -> Arrays:
    """The arrays in untrusted bytes, which must follow one of `layouts`."""
    try:
        arrays: dict[str, NDArray[Any]] = load(data)
        version, *digest = arrays.pop("header").tobytes()
    except (SafetensorError, KeyError, ValueError, TypeError):
        raise InvalidInputError("this is not a keepsight target state, or it is damaged") from None
    if version == 1:
        arrays = dict(from_format_1(arrays))
    elif version != FORMAT:
        raise InvalidInputError(
            f"the target state has format {version}; this release reads up to {FORMAT}"
        )
    if bytes(digest).hex() != weights:
        raise InvalidInputError(
            "the target state was made with other weights; open the target again"
        )
    if {name: (array.dtype.type, array.shape) for name, array in arrays.items()} not in layouts:
        raise InvalidInputError("the target state does not hold the arrays that this model needs")
    # Anything larger could overflow in the engine, and fail the other targets in its batch.
    if not all((np.abs(array) <= _LARGEST).all() for array in arrays.values()):
        raise InvalidInputError("the target state holds numbers that are out of range")
    return arrays
