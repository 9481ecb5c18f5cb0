"""Turns whatever stands for an array into one that the native module can copy."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ._errors import InputError

Array: TypeAlias = NDArray[Any]


def flatten(name: str, value: Any) -> tuple[Array, tuple[int, ...]]:
    """The elements in row-major order and this machine's byte order, and their shape."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if "bfloat16" in str(value.dtype) else value
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"`{name}` is not an array: {error}") from error
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        raise InputError(f"`{name}` holds {array.dtype}; convert it to floats, integers or bools")
    return np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1), array.shape
