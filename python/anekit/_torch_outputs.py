"""What an exported module returns: one array or a flat tuple, with the module's names for them too."""

import dataclasses
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from . import _torch_trees as trees
from ._arrays import Array


class _Fields:
    """Reads the fields of a result like the module's own, as attributes or as keys."""

    _result: Any = None

    def __getattr__(self, name: str) -> Any:
        # numpy and pickle ask for special names, which are not the result's to answer.
        if name.startswith("_"):
            raise AttributeError(name)
        if isinstance(self._result, dict) and name in self._result:
            return self._result[name]
        return getattr(self._result, name)

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return super().__getitem__(key)  # type: ignore[misc]
        return self._result[key] if isinstance(self._result, Mapping) else getattr(self._result, key)


class NamedArrays(_Fields, tuple[Array, ...]):
    pass


class NamedArray(_Fields, np.ndarray[Any, Any]):
    def __array_wrap__(self, array: Array, context: Any = None, return_scalar: bool = False) -> Any:
        """What is computed from it is a plain array."""
        return array[()] if array.ndim == 0 else array.view(np.ndarray)


class Form:
    """The form of what a module returns, without its numbers."""

    def __init__(self, result: Any) -> None:
        self.template = trees.with_leaves(result, dict.fromkeys(trees.tensors(result), torch.empty(0)))
        is_record = dataclasses.is_dataclass(result) or hasattr(result, "_fields") or trees.is_cache(result)
        self.has_names = is_record or isinstance(result, Mapping | SimpleNamespace)
        # A cache's own methods need tensors, so that PyTorch can go on from it.
        parts = trees.leaves(self.template, lambda _, part: trees.is_cache(part))
        caches = {name: part for name, part in parts.items() if trees.is_cache(part)}
        self.in_caches = set(trees.tensors(caches))

    def fill(self, arrays: Mapping[str, Array]) -> Any:
        """`arrays` has an array for each tensor of the result, by the name of its leaf."""
        flat = tuple(arrays.values())
        if not self.has_names:
            return flat[0] if len(flat) == 1 else flat
        outputs: _Fields = flat[0].view(NamedArray) if len(flat) == 1 else NamedArrays(flat)
        tensors = {name: torch.from_numpy(arrays[name]) for name in self.in_caches}
        outputs._result = trees.with_leaves(self.template, {**arrays, **tensors})
        return outputs
