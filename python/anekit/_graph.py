"""Building a graph with operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from . import _native
from ._errors import InputError


class Graph:
    """A graph under construction. Each call checks its operands. `anekit.load` runs the result."""

    def __init__(self) -> None:
        self._native = _native.Graph()

    def input(self, name: str, shape: Sequence[int], dtype: DTypeLike = np.float32) -> Value:
        if any(extent < 0 for extent in shape):
            raise InputError(f"input `{name}` cannot have the shape {tuple(shape)}")
        return Value(self, self._native.input(name, np.dtype(dtype).name, list(shape)))

    def constant(self, value: ArrayLike) -> Value:
        return Value(self, self._native.constant(value))

    def parameter(self, name: str, value: ArrayLike) -> Value:
        """An fp32 weight that a Trainer changes. To a Model it is a constant."""
        return Value(self, self._native.parameter(name, value))

    def op(self, kind: str, /, **arguments: Any) -> Value:
        """Any supported op that has one result, by its name and its arguments' names in MIL."""
        given = {name: _unwrap(value) for name, value in arguments.items() if value is not None}
        return Value(self, self._native.op(kind, given))

    def output(self, name: str, value: Value) -> None:
        self._native.output(name, value._native)

    def to_mil(self) -> str:
        """The graph as MIL text, with its constants written out."""
        return self._native.to_mil()


def _unwrap(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return [_unwrap(item) for item in argument]
    return argument._native if isinstance(argument, Value) else argument


class Value:
    """An input, a constant or a result. Operators broadcast as in numpy; plain operands take its type."""

    # Makes `array @ value` come here, and not go element by element.
    __array_ufunc__ = None

    def __init__(self, graph: Graph, native: _native.Value) -> None:
        self.graph = graph
        self._native = native
        dtype, shape = graph._native.type_of(native)
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self.shape = tuple(shape)

    def _like(self, other: Operand) -> Value:
        if isinstance(other, Value):
            return other
        converted = np.asarray(other, self.dtype)
        if self.dtype.kind != "f" and not np.array_equal(converted, np.asarray(other)):
            raise InputError(f"{other!r} does not fit {self.dtype}; convert the value with astype first")
        return self.graph.constant(converted)

    def _binary(self, kind: str, x: Operand, y: Operand) -> Value:
        return self.graph.op(kind, x=self._like(x), y=self._like(y))

    def __add__(self, other: Operand) -> Value:
        return self._binary("add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return self._binary("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return self._binary("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return self._binary("mul", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Operand) -> Value:
        return self._binary("real_div", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self._binary("real_div", other, self)

    def __pow__(self, other: Operand) -> Value:
        return self._binary("pow", self, other)

    def __matmul__(self, other: Operand) -> Value:
        return self._binary("matmul", self, other)

    def __rmatmul__(self, other: Operand) -> Value:
        return self._binary("matmul", other, self)

    def __neg__(self) -> Value:
        return self * -1

    def __abs__(self) -> Value:
        return self.graph.op("abs", x=self)

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> Value:
        parts = index if isinstance(index, tuple) else (index,)
        if len(parts) > len(self.shape) or not all(isinstance(part, int | slice) for part in parts):
            raise InputError(
                f"a value of shape {self.shape} takes an integer or a slice for each leading axis"
            )
        parts += (slice(None),) * (len(self.shape) - len(parts))
        spans = [part if isinstance(part, slice) else slice(part, None) for part in parts]
        return self.graph.op(
            "slice_by_index",
            x=self,
            begin=[span.start or 0 for span in spans],
            end=[span.stop or 0 for span in spans],
            stride=[1 if span.step is None else span.step for span in spans],
            begin_mask=np.array([span.start is None for span in spans]),
            end_mask=np.array([span.stop is None for span in spans]),
            squeeze_mask=np.array([isinstance(part, int) for part in parts]),
        )

    @property
    def T(self) -> Value:
        """The axes in reverse order."""
        return self.transpose(*reversed(range(len(self.shape))))

    def transpose(self, *axes: int) -> Value:
        return self.graph.op("transpose", x=self, perm=axes)

    def reshape(self, *shape: int) -> Value:
        return self.graph.op("reshape", x=self, shape=shape)

    def astype(self, dtype: DTypeLike) -> Value:
        return self.graph.op("cast", x=self, dtype=np.dtype(dtype).name.replace("float", "fp"))

    def sum(self, *axes: int, keepdims: bool = False) -> Value:
        return self.graph.op("reduce_sum", x=self, axes=axes or None, keep_dims=keepdims)

    def mean(self, *axes: int, keepdims: bool = False) -> Value:
        return self.graph.op("reduce_mean", x=self, axes=axes or None, keep_dims=keepdims)

    def relu(self) -> Value:
        return self.graph.op("relu", x=self)

    def dropout(self, rate: float = 0.5) -> Value:
        """Zeroes elements at this rate and scales up the others, but only in a Trainer's steps."""
        return Value(self.graph, self.graph._native.dropout(self._native, rate))

    def softmax(self, axis: int = -1) -> Value:
        return self.graph.op("softmax", x=self, axis=axis)

    def __repr__(self) -> str:
        return f"<anekit.Value {self.dtype} {self.shape}>"


Operand: TypeAlias = Value | ArrayLike
