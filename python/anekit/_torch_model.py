"""A PyTorch module that runs as a Model, and is called as the module is."""

import copy
import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from . import _torch_trees as trees
from ._errors import Error, InputError, warn_of
from ._model import Model
from ._options import Options
from ._torch import FlexibleAxes
from ._torch_export import explained, export, in_modes
from ._torch_functions import Spelling
from ._torch_outputs import Form
from ._torch_watch import Watch

# How far the export may be from PyTorch at other shapes. It leaves room for the rounding of 16-bit weights.
_TOLERANCE = 0.05


class TorchModel(Model):
    def __init__(
        self,
        module: Any,
        example_inputs: Any,
        example_kwargs: Mapping[str, Any],
        flexible_axes: FlexibleAxes,
        output_names: Sequence[str] | None,
        options: Options,
    ) -> None:
        module = _exportable(module)
        self._signature = trees.Signature(module)
        ordered, keywords = self._signature.split(example_inputs)
        arguments = self._signature.named(
            tuple(map(_numbers_as_tensor, ordered)), keywords | dict(example_kwargs)
        )
        inputs = {name: _without_bf16(tensor) for name, tensor in trees.tensors(arguments).items()}
        self._positional = len(ordered)
        self._tensors = set(inputs)
        self._fixed = {name: leaf for name, leaf in trees.leaves(arguments).items() if name not in inputs}
        axes = _axes_by_input(flexible_axes, arguments, inputs)

        def run(values: Mapping[str, Any]) -> Any:
            return trees.call(module, trees.with_leaves(arguments, values), len(ordered))

        def traced(values: Mapping[str, Any]) -> list[Any]:
            with Spelling(), Watch(values.values()):
                found = trees.leaves(run(values))
            return [found[leaf] for leaf in self._ports]

        folder = tempfile.mkdtemp(prefix="anekit_torch_")
        # The file stays for check, verify, estimate, compile and save.
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        path = os.path.join(folder, f"{type(module).__name__}.onnx")
        with in_modes(dict.fromkeys(module.modules(), False)), torch.no_grad():
            module.eval()
            with explained("the module fails on the example inputs"):
                result = run({name: tensor.clone() for name, tensor in inputs.items()})
            self._ports = _port_names(result, inputs, output_names)
            self._form = Form(result)
            export(traced, inputs, list(self._ports.values()), module, path, dynamic_axes=axes)
            if axes:
                self._check_flexible(path, run, inputs, axes)
        super().__init__(path, **options)
        # The exporter drops an input that the module does not use.
        self._unused = self._tensors - {port.name for port in self.inputs}
        self._example_shapes = {name: tuple(inputs[name].shape) for name in axes.keys() - self._unused}

    def __call__(self, /, *ordered: Any, **named: Any) -> Any:
        """The one output, or a tuple of several. Either also has the names that the module gives them."""
        if not self._positional and len(ordered) == 1 and self._signature.takes_keywords(ordered[0]):
            named = {**ordered[0], **named}
            ordered = ()
        most = max(self._positional, len(self._signature.positions))
        if len(ordered) > most:
            raise InputError(f"the model takes {most} inputs, not {len(ordered)}")
        inputs = {}
        # Where the example has a tensor, a call may have a list of numbers.
        given = trees.leaves(self._signature.named(ordered, named), lambda name, _: name in self._tensors)
        for name, leaf in given.items():
            if name in self._fixed:
                _check_fixed(name, leaf, self._fixed[name])
            elif name not in self._unused and leaf is not None:
                inputs[name] = leaf
        outputs, warnings = self._native.run(inputs)
        warn_of(warnings)
        return self._form.fill({leaf: outputs[port] for leaf, port in self._ports.items()})

    def _check_flexible(
        self, path: str, run: Any, inputs: Mapping[str, Any], axes: Mapping[str, Any]
    ) -> None:
        """A trace keeps whatever Python worked out from a size, so this tries the file at twice the sizes."""
        doubled = dict(inputs)
        for name, flexible in axes.items():
            doubled[name] = inputs[name].repeat(
                [2 if axis in flexible else 1 for axis in range(inputs[name].dim())]
            )
        random_state = torch.get_rng_state()
        try:
            expected = trees.tensors(run({name: tensor.clone() for name, tensor in doubled.items()}))
        except Exception:
            # The module itself does not take these sizes, so there is nothing to compare with.
            return
        is_random = not torch.equal(random_state, torch.get_rng_state())
        model = Model(path, device="cpu")
        advice = (
            "`forward` turns a flexible size into a Python number, as `int`, `len` and `range` do; "
            "keep it as `x.shape[axis]`, or leave that axis fixed"
        )
        try:
            outputs = model.run({port.name: doubled[port.name] for port in model.inputs})
        except Error as error:
            raise InputError(f"the export fails at other sizes ({error}); perhaps {advice}") from error
        for leaf, port in self._ports.items():
            wanted = expected[leaf].double().numpy()
            if outputs[port].shape != wanted.shape or not (is_random or _is_near(outputs[port], wanted)):
                raise InputError(f"output `{port}` is not PyTorch's at other sizes: {advice}")


def _exportable(module: Any) -> Any:
    """The module, or a copy of it on the CPU and without bf16, which the exporter cannot always write."""
    held = [*module.parameters(), *module.buffers()]
    if any(tensor.is_meta for tensor in held):
        raise InputError(
            "the module has tensors on the meta device, which hold no values; load its weights first"
        )
    if any(tensor.dtype == torch.bfloat16 for tensor in held):
        return copy.deepcopy(module).cpu().float()
    return module if all(tensor.is_cpu for tensor in held) else copy.deepcopy(module).cpu()


def _without_bf16(tensor: Any) -> Any:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


def _is_near(actual: Any, wanted: Any) -> bool:
    finite = np.isfinite(wanted)
    return bool(
        np.linalg.norm(actual[finite] - wanted[finite]) <= _TOLERANCE * np.linalg.norm(wanted[finite]) + 1e-5
    )


def _numbers_as_tensor(argument: Any) -> Any:
    """A number or a list of numbers, given by position, is an input like any other."""
    found = trees.leaves(argument).values()
    is_numbers = bool(found) and all(type(leaf) in (int, float) for leaf in found)
    is_flags = (
        bool(found) and isinstance(argument, list | tuple) and all(type(leaf) is bool for leaf in found)
    )
    if isinstance(argument, int | float | list | tuple) and (is_numbers or is_flags):
        return trees.as_tensor("example_inputs", argument)
    return argument


def _check_fixed(name: str, given: Any, example: Any) -> None:
    if trees.is_array(given) or given != example:
        raise InputError(
            f"`{name}` was {example!r} in the example, and only tensors can change after the export; "
            "call from_torch again with an example like this call"
        )


def _axes_by_input(
    flexible_axes: FlexibleAxes, arguments: Mapping[str, Any], inputs: Mapping[str, Any]
) -> dict[str, dict[int, str]]:
    """The exporter's `dynamic_axes`. An argument's axes hold for each tensor in it."""
    if not isinstance(flexible_axes, Mapping):
        raise InputError('`flexible_axes` is a dict of axes by input, such as {"x": [0]}')
    by_input: dict[str, dict[int, str]] = {}
    for key, axes in flexible_axes.items():
        names = [key] if key in inputs else list(trees.tensors({key: arguments.get(key)}))
        if not names:
            raise InputError(f"`flexible_axes` names `{key}`, but the inputs are: {', '.join(inputs)}")
        if not isinstance(axes, Mapping | list | tuple):
            raise InputError(f"the flexible axes of `{key}` are a list such as [0], not {axes!r}")
        for name in names:
            rank = inputs[name].dim()
            for axis in axes:
                if not isinstance(axis, int) or not -rank <= axis < rank:
                    raise InputError(f"input `{name}` has {rank} axes, so it has no axis {axis!r}")
                label = axes[axis] if isinstance(axes, Mapping) else f"{key}_axis_{axis % rank}"
                by_input.setdefault(name, {})[axis % rank] = label
    return by_input


def _port_names(result: Any, inputs: Mapping[str, Any], chosen: Sequence[str] | None) -> dict[str, str]:
    """The name of the output for each tensor in the result."""
    for name, leaf in trees.leaves(result).items():
        if not trees.is_array(leaf) and trees.tensors(getattr(leaf, "__dict__", None)):
            raise InputError(
                f"the module returns a {type(leaf).__name__} as `{name or 'output'}`; return its tensors"
            )
    found = list(trees.tensors(result))
    if not found:
        raise InputError("the module returns no tensor")
    if chosen is None:
        names = [leaf or "output" for leaf in found]
        return {
            leaf: f"new_{name}" if name in inputs else name for leaf, name in zip(found, names, strict=True)
        }
    if isinstance(chosen, str) or len(chosen) != len(found) or len({*chosen} - inputs.keys()) != len(found):
        raise InputError(f"`output_names` must list a name of its own for each of: {', '.join(found)}")
    return dict(zip(found, chosen, strict=True))
