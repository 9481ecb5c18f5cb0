"""PyTorch's functions that its exporter refuses, spelt in others.

Each takes the arguments of the function that it stands for.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import functional as F

from ._errors import InputError
from ._torch_losses import LOSSES


def _rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Any:
    mean_square = input.pow(2).mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    normal = input * torch.rsqrt(mean_square + (torch.finfo(input.dtype).eps if eps is None else eps))
    return normal if weight is None else normal * weight


def _attention(query: Any, key: Any, value: Any, *rest: Any, enable_gqa: bool = False, **named: Any) -> Any:
    if enable_gqa:
        copies = int(query.shape[-3]) // int(key.shape[-3])
        key = torch.stack([key] * copies, -3).flatten(-4, -3)
        value = torch.stack([value] * copies, -3).flatten(-4, -3)
    return F.scaled_dot_product_attention(query, key, value, *rest, **named)


def _average_last_axis(input: Any, output_size: Any) -> Any:
    """The exporter takes only sizes that divide the input's, and only where it has inferred that shape."""
    size = output_size[0] if isinstance(output_size, list | tuple) else output_size
    if isinstance(size, int) and size == 1:
        return input.mean(-1, keepdim=True)
    extent = input.shape[-1]
    # Cell `i` reaches from floor(i * extent / size) to ceil((i + 1) * extent / size).
    places = torch.arange(extent)[:, None]
    cells = torch.arange(size)
    is_inside = ((places + 1) * size > cells * extent) & (places * size < (cells + 1) * extent)
    shares = is_inside.to(input.dtype)
    return input @ (shares / shares.sum(0))


def _adaptive_average(input: Any, output_size: Any) -> Any:
    sizes = list(output_size) if isinstance(output_size, list | tuple) else [output_size] * 2
    if sizes == [1, 1]:
        return F.adaptive_avg_pool2d(input, 1)
    for size in sizes:
        input = input.transpose(-1, -2)
        if size is not None:
            input = _average_last_axis(input, size)
    return input


def _bilinear(input1: Any, input2: Any, weight: Any, bias: Any = None) -> Any:
    return F.linear((input1.unsqueeze(-1) * input2.unsqueeze(-2)).flatten(-2), weight.flatten(1), bias)


def _threshold(input: Any, threshold: float, value: float, inplace: bool = False) -> Any:
    result = input.masked_fill(input <= threshold, value)
    return input.copy_(result) if inplace else result


def _expm1(input: Any) -> Any:
    # Unlike `exp(x) - 1`, this keeps its digits near 0.
    return (input / 2).tanh() * (input.exp() + 1)


def _stacked(recurrence: Callable[..., Any]) -> Callable[..., Any]:
    """A recurrent network with dropout between its layers, as one call for each layer."""

    def network(*arguments: Any) -> Any:
        x, state, weights, has_biases, layers, rate, is_training, is_bidirectional, batch_first = arguments
        is_packed = not isinstance(has_biases, bool)
        if is_packed or not (rate and is_training):
            return recurrence(*arguments)
        directions = 1 + is_bidirectional
        count = len(weights) // layers
        finals = []
        for layer in range(layers):
            rows = slice(layer * directions, (layer + 1) * directions)
            first = state[rows] if isinstance(state, torch.Tensor) else [part[rows] for part in state]
            own = weights[layer * count : (layer + 1) * count]
            x = F.dropout(x, rate) if layer else x
            x, *final = recurrence(x, first, own, has_biases, 1, 0.0, True, is_bidirectional, batch_first)
            finals.append(final)
        return x, *(torch.cat(parts) for parts in zip(*finals, strict=True))

    return network


def _channel_dropout(spatial_axes: int) -> Callable[..., Any]:
    def dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        if not training:
            return input
        # PyTorch reads three axes given to `dropout2d` as a batch of signals.
        kept = 2 if spatial_axes == 2 else input.dim() - spatial_axes
        ones = input.new_ones([*input.shape[:kept]] + [1] * (input.dim() - kept))
        return input * F.dropout(ones, p)

    return dropout


def _bernoulli_in_place(input: Any, p: Any = 0.5) -> Any:
    return input.copy_((torch.rand_like(input) < p).to(input.dtype))


_SPELLINGS: dict[Any, Callable[..., Any]] = {
    F.scaled_dot_product_attention: _attention,
    F.adaptive_avg_pool2d: _adaptive_average,
    F.adaptive_avg_pool1d: _average_last_axis,
    F.bilinear: _bilinear,
    F.channel_shuffle: lambda input, groups: input.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2),
    F.threshold: _threshold,
    torch.expm1: _expm1,
    torch.Tensor.expm1: _expm1,
    torch.Tensor.mT.__get__: lambda input: input.transpose(-1, -2),
    **{layer: _stacked(layer) for layer in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)},
    F.dropout1d: _channel_dropout(1),
    F.dropout2d: _channel_dropout(2),
    F.dropout3d: _channel_dropout(3),
    torch.Tensor.H.__get__: torch.t,
    torch.vdot: torch.dot,
    torch.Tensor.bernoulli_: _bernoulli_in_place,
}
if hasattr(F, "rms_norm"):
    _SPELLINGS |= {F.rms_norm: _rms_norm, torch.rms_norm: _rms_norm}


class Spelling(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """While this is entered, calls of the functions above go to their spellings."""

    def __init__(self) -> None:
        super().__init__()
        self.spellings = _SPELLINGS | LOSSES

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        named = dict(kwargs or {})
        out = named.pop("out", None)
        if isinstance(out, torch.Tensor):
            return out.copy_(self.__torch_function__(function, types, args, named))
        if out is not None:
            named["out"] = out
        if function not in self.spellings:
            return function(*args, **named)
        for outdated in ("size_average", "reduce"):
            if named.pop(outdated, None) is not None:
                raise InputError(f"the loss's `{outdated}` is not supported; give `reduction` instead")
        return self.spellings[function](*args, **named)
