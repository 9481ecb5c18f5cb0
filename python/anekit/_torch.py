"""PyTorch modules, by way of PyTorch's own ONNX exporter."""

import inspect
import os
import shutil
import tempfile
import weakref
from typing import Any, Unpack

from ._errors import InputError
from ._model import Model
from ._options import Options

_INSTALL = "install what PyTorch's exporter needs with `pip install 'anekit[torch]'`"


def from_torch(module: Any, example_inputs: Any, **options: Unpack[Options]) -> Model:
    """A module in evaluation mode, for inputs shaped as `example_inputs`: a tensor or array, or a tuple.

    The weights are copied, and the module is left as it was. Inputs keep the names of `forward`'s parameters.
    """
    try:
        import torch
    except ImportError as error:
        raise ImportError(f"from_torch needs PyTorch; {_INSTALL}") from error
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"from_torch takes a torch.nn.Module, not {type(module).__name__}")
    given = example_inputs if isinstance(example_inputs, tuple | list) else (example_inputs,)
    try:
        examples = tuple(torch.as_tensor(example) for example in given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"example_inputs must be a tensor or a tuple of tensors: {error}") from error

    names = _input_names(module, len(examples))
    folder = tempfile.mkdtemp(prefix="anekit_torch_")
    try:
        path = os.path.join(folder, f"{type(module).__name__}.onnx")
        _export(torch, module, examples, names, path)
        model = Model(path, **options)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    # The file stays for check, verify and estimate.
    weakref.finalize(model, shutil.rmtree, folder, ignore_errors=True)
    # The exporter drops an input that the module does not use.
    kept = {port.name for port in model.inputs}
    model._positions = [name if name in kept else None for name in names]
    return model


def _input_names(module: Any, count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(module.forward).parameters.values())
    except ValueError:
        parameters = []
    names = [
        each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]
    return [names[index] if index < len(names) else f"input_{index}" for index in range(count)]


def _export(torch: Any, module: Any, examples: tuple[Any, ...], names: list[str], path: str) -> None:
    modes = {part: part.training for part in module.modules()}
    # The fused kernels of nn.Transformer cannot be exported.
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        torch.onnx.export(module.eval(), examples, path, input_names=names, opset_version=18, verbose=False)
    except Exception as error:
        if isinstance(error, ImportError) or "onnx is not installed" in str(error):
            raise ImportError(f"{error}; {_INSTALL}") from error
        raise InputError(f"PyTorch cannot export this module with these inputs: {error}") from error
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)
        for part, was_training in modes.items():
            part.training = was_training
