"""Finds where `forward` reads a tensor's value in Python, which a trace then holds for every call.

PyTorch's own warning does not tell a value from a size, and nearly every model reads sizes.
"""

import traceback
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

_READS = {"__bool__", "__float__", "__index__", "__int__", "__array__", "item", "numpy", "tolist"}
_DRAWS = {
    "bernoulli_",
    "normal_",
    "uniform_",
    "rand",
    "rand_like",
    "randint",
    "randn",
    "randn_like",
    "randperm",
}
_FROM_SIZES = {
    "__len__",
    "size",
    "numel",
    "new_zeros",
    "new_ones",
    "new_full",
    "zeros_like",
    "ones_like",
    "full_like",
}
_PYTORCH = Path(torch.__file__).parent


def _tensors_in(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in _tensors_in(part)]
    return [value] if isinstance(value, torch.Tensor) else []


class Watch(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Follows what is computed from `inputs` or drawn at random, and warns where Python reads it."""

    def __init__(self, inputs: Iterable[Any]) -> None:
        super().__init__()
        self.varying = WeakIdKeyDictionary(dict.fromkeys(inputs))

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "")
        operands = _tensors_in([args, list((kwargs or {}).values())])
        if name in _FROM_SIZES or function == torch.Tensor.shape.__get__:
            return result
        if name in _DRAWS or any(operand in self.varying for operand in operands):
            self.varying.update(dict.fromkeys(_tensors_in(args[0] if name == "__setitem__" else result)))
            if name in _READS and torch.jit.is_tracing():
                _warn()
        return result


def _warn() -> None:
    reader = traceback.extract_stack(limit=3)[0]
    # PyTorch's own layers only read a value to check it.
    if not Path(reader.filename).is_relative_to(_PYTORCH):
        message = (
            "Python reads a tensor's value here, so the export keeps what the example gave; "
            "if that decides anything, use tensor functions such as `torch.where`"
        )
        warnings.warn_explicit(message, RuntimeWarning, reader.filename, reader.lineno or 0)
