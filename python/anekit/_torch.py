"""PyTorch modules, by way of PyTorch's own ONNX exporter.

The other `_torch` files import PyTorch, which is optional, so they are only imported once it has been found.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, Unpack

from ._errors import InputError
from ._model import Model
from ._options import Options

INSTALL = "install what PyTorch's exporter needs with `pip install 'anekit[torch]'`"

FlexibleAxes: TypeAlias = Mapping[str, Sequence[int] | Mapping[int, str]]


def plain_module(module: Any) -> Any:
    """The module without `torch.compile`'s wrapper, which cannot be traced."""
    try:
        import torch
    except ImportError as error:
        raise ImportError(f"from_torch needs PyTorch; {INSTALL}") from error
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"from_torch takes a torch.nn.Module, not {type(module).__name__}")
    return getattr(module, "_orig_mod", module)


def from_torch(
    module: Any,
    example_inputs: Any,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    flexible_axes: FlexibleAxes | None = None,
    output_names: Sequence[str] | None = None,
    **options: Unpack[Options],
) -> Model:
    """A module in evaluation mode, which is called as the module is.

    `example_inputs` is a tensor, a tuple of arguments, or a dict of keyword arguments; `example_kwargs` adds
    keywords to either. Shapes are the example's, but for the axes that `flexible_axes` lists by argument.

    The weights are copied, and the module is left as it was.
    """
    module = plain_module(module)
    from ._torch_model import TorchModel

    return TorchModel(
        module, example_inputs, example_kwargs or {}, flexible_axes or {}, output_names, options
    )
