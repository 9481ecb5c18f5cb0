"""Running a graph."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, Unpack

import numpy as np
from numpy.typing import ArrayLike

from . import _native
from ._arrays import Array
from ._errors import InputError, warn_of
from ._graph import Graph
from ._options import Options, Path, Samples, native_samples
from ._tuples import Extensible


class _PortTuple(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...] | None


class Port(Extensible, _PortTuple):
    """An input or an output. A flexible dimension is None, and so is a shape of unknown rank."""


class _HostOpTuple(NamedTuple):
    name: str
    op: str
    reason: str


class HostOp(Extensible, _HostOpTuple):
    """An op that the engine does not run."""


@dataclass(frozen=True)
class Plan:
    """How one way of calling a model is laid out on the engine."""

    name: str
    dispatches: int
    engine_mac_fraction: float
    host_ops: list[HostOp]
    resident_weight_bytes: int = 0
    """The bytes of weights that the engine holds for all the ways of calling the model together."""


def _port(name: str, dtype: str, shape: list[int | None] | None) -> Port:
    return Port(name, np.dtype(dtype), None if shape is None else tuple(shape))


def _plan(entry: tuple[str, int, float, list[tuple[str, str, str]], int]) -> Plan:
    name, dispatches, fraction, host_ops, resident = entry
    return Plan(name, dispatches, fraction, [HostOp(*op) for op in host_ops], resident)


class Model:
    """A graph, ready to run. Threads may share one: their calls take turns."""

    def __init__(self, model: Path | Graph, *, seed: int | None = None, **options: Unpack[Options]) -> None:
        """`seed` is where the numbers of the model's random ops begin."""
        self._source = source_of(model)
        self._native = _native.Model(self._source, dict(options), seed)
        self.inputs = [_port(*fields) for fields in self._native.inputs]
        self.outputs = [_port(*fields) for fields in self._native.outputs]
        # What `compile` gives flexible inputs if it is told nothing else.
        self._example_shapes: dict[str, tuple[int, ...]] = {}

    @property
    def device(self) -> str:
        """`ane`, `sim` or `cpu`."""
        return self._native.device()

    @property
    def plan(self) -> Plan | None:
        """None on the CPU, and until flexible inputs have had a shape."""
        entry = self._native.plan()
        return None if entry is None else _plan(entry)

    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """Every output by name. An input of another type is converted if its values fit."""
        outputs, warnings = self._native.run(dict(inputs))
        warn_of(warnings)
        return outputs

    def __call__(self, /, *ordered: ArrayLike, **named: ArrayLike) -> Any:
        """The one output, or a tuple of several, as a PyTorch module would give."""
        if len(ordered) > len(self.inputs):
            raise InputError(f"the model takes {len(self.inputs)} inputs, not {len(ordered)}")
        for port, value in zip(self.inputs, ordered, strict=False):
            if port.name in named:
                raise InputError(f"input `{port.name}` is given twice")
            named[port.name] = value
        by_name, warnings = self._native.run(named)
        warn_of(warnings)
        outputs = tuple(by_name.values())
        return outputs[0] if len(outputs) == 1 else outputs

    def reset(self) -> None:
        """Sets the model's states to zeros, and its random ops to their seed."""
        self._native.reset()

    def save(self, path: Path) -> None:
        """Writes a model that came from PyTorch or from ONNX as one ONNX file, with its weights."""
        if isinstance(self._source, _native.Graph) or not os.fspath(self._source).lower().endswith(".onnx"):
            raise InputError(
                "only a model from PyTorch or ONNX can be saved; use `compile`, or a Graph's `to_mil`"
            )
        if not os.fspath(path).lower().endswith(".onnx"):
            raise InputError(f"{os.fspath(path)} must end in .onnx, which is how `load` knows its format")
        _native.Model.copy_onnx(self._source, path)

    def __repr__(self) -> str:
        return f"<anekit.Model on {self.device}: ({_listed(self.inputs)}) -> ({_listed(self.outputs)})>"


def _listed(ports: list[Port]) -> str:
    return ", ".join(f"{port.name}: {port.dtype} {port.shape}" for port in ports)


Source: TypeAlias = Path | Graph | Model


def source_of(model: Source) -> Path | _native.Graph:
    if isinstance(model, Model):
        return model._source
    if isinstance(model, Graph):
        return model._native
    if not isinstance(model, str) and not hasattr(model, "__fspath__"):
        raise InputError(
            f"a model is a path, a hub id or a Graph, not {type(model).__name__}; for PyTorch use from_torch"
        )
    return model


def load(model: Path | Graph, *, seed: int | None = None, **options: Unpack[Options]) -> Model:
    """Loads a MIL, Core ML or ONNX file, a compiled folder, or a Graph."""
    return Model(model, seed=seed, **options)


def compile(
    model: Path | Model, out: Path, *, inputs: Samples | None = None, **options: Unpack[Options]
) -> list[Plan]:
    """Compiles a model for a chip, into a folder that loads on any device. `inputs` fix its scales."""
    source = source_of(model)
    if isinstance(source, _native.Graph):
        raise InputError(
            "a Graph cannot be compiled as it is; write its `to_mil()` to a file, and compile that"
        )
    if isinstance(model, Model) and model._example_shapes and inputs is None:
        options.setdefault("shapes", model._example_shapes)
    return [_plan(entry) for entry in _native.compile(source, out, native_samples(inputs), dict(options))]
