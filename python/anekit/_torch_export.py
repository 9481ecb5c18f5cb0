"""Tracing a function of tensors into an ONNX file."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ._errors import Error, InputError
from ._torch import INSTALL

Function = Callable[[dict[str, Any]], Sequence[Any]]


class _Traced(torch.nn.Module):  # type: ignore[misc]
    """What the exporter takes: a module of positional tensors, which owns the weights that it reads."""

    def __init__(self, function: Function, names: Sequence[str], weights: Any) -> None:
        super().__init__()
        self.function = function
        self.names = names
        self.module = weights

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        return tuple(self.function(dict(zip(self.names, inputs, strict=True))))


@contextlib.contextmanager
def in_modes(modes: Mapping[Any, bool]) -> Iterator[None]:
    """Sets each module's `training` for a while, and then puts that and PyTorch's random state back."""
    before = {part: part.training for part in modes}
    # The fused kernels of nn.Transformer cannot be exported.
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        for part, is_training in modes.items():
            part.training = is_training
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)
        for part, was_training in before.items():
            part.training = was_training


@contextlib.contextmanager
def explained(what: str) -> Iterator[None]:
    """Reports PyTorch's errors as ours."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        if isinstance(error, ImportError) or "onnx is not installed" in str(error):
            raise ImportError(f"{error}; {INSTALL}") from error
        # The exporter goes on to print much of its graph.
        cause = str(error).partition("[Caused by")[0].partition("Please feel free")[0].strip()
        raise InputError(f"{what}: {type(error).__name__}: {cause}") from error


def export(
    function: Function,
    inputs: Mapping[str, Any],
    outputs: Sequence[str],
    weights: Any,
    path: str,
    **settings: Any,
) -> None:
    """`weights` is a module that holds the tensors which `function` reads beside its inputs."""
    if "dynamo" in inspect.signature(torch.onnx.export).parameters:
        settings["dynamo"] = False
    with explained("PyTorch cannot export this module with these inputs"), warnings.catch_warnings():
        # These speak of choices that the caller of `from_torch` never made.
        warnings.filterwarnings("ignore", category=UserWarning, module=r"torch\.onnx")
        # `Watch` gives those that matter.
        warnings.filterwarnings("ignore", category=torch.jit.TracerWarning)
        traced = _Traced(function, list(inputs), weights).train(False)
        examples = tuple(tensor.clone() for tensor in inputs.values())
        # The exporter's own trace cannot call into TorchScript.
        if any(isinstance(part, torch.jit.ScriptModule) for part in weights.modules()):
            traced = torch.jit.trace(traced, examples, check_trace=False)
        torch.onnx.export(
            traced,
            examples,
            path,
            input_names=list(inputs),
            output_names=list(outputs),
            opset_version=18,
            **settings,
        )
