"""PyTorch's functions that its exporter refuses, or exports without what training needs, spelt in others.

Each takes the arguments of the function that it stands for.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import functional as F

from ._errors import InputError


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


def _adaptive_average(input: Any, output_size: Any) -> Any:
    """The exporter takes only sizes that divide the input's, and only where it has inferred that shape."""
    sizes = [output_size] * 2 if isinstance(output_size, int) else list(output_size)
    if sizes == [1, 1]:
        return F.adaptive_avg_pool2d(input, 1)
    for size in sizes:
        input = input.transpose(-1, -2)
        if size is not None:
            extent = input.shape[-1]
            # Cell `i` reaches from floor(i * extent / size) to ceil((i + 1) * extent / size).
            places = torch.arange(extent)[:, None]
            cells = torch.arange(size)
            is_inside = ((places + 1) * size > cells * extent) & (places * size < (cells + 1) * extent)
            shares = is_inside.to(input.dtype)
            input = input @ (shares / shares.sum(0))
    return input


def _reduced(losses: Any, reduction: str) -> Any:
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.mean()


def _cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    if not label_smoothing and not target.is_floating_point():
        return F.cross_entropy(input, target, weight, ignore_index=ignore_index, reduction=reduction)
    surprises = -input.log_softmax(1).movedim(1, -1)
    if weight is not None:
        surprises = surprises * weight
    if target.is_floating_point():
        shares = target.movedim(1, -1) * (1 - label_smoothing) + label_smoothing / input.shape[1]
        return _reduced((surprises * shares).sum(-1), reduction)
    counts = target != ignore_index
    classes = target * counts
    chosen = surprises.gather(-1, classes.unsqueeze(-1)).squeeze(-1)
    losses = (chosen * (1 - label_smoothing) + surprises.mean(-1) * label_smoothing) * counts
    if reduction == "mean":
        return losses.sum() / (counts if weight is None else weight[classes] * counts).sum()
    return _reduced(losses, reduction)


def _binary_with_logits(
    input: Any, target: Any, weight: Any = None, reduction: str = "mean", pos_weight: Any = None
) -> Any:
    """The exporter takes the logarithm of a sigmoid, which is infinite for a confident logit."""
    positive = target if pos_weight is None else target * pos_weight
    losses = positive * F.softplus(-input) + (1 - target) * F.softplus(input)
    return _reduced(losses if weight is None else losses * weight, reduction)


def _binary(input: Any, target: Any, weight: Any = None, reduction: str = "mean") -> Any:
    tiny = torch.finfo(input.dtype).tiny
    losses = -target * input.clamp(min=tiny).log() - (1 - target) * (1 - input).clamp(min=tiny).log()
    return _reduced(losses if weight is None else losses * weight, reduction)


def _l1(input: Any, target: Any, reduction: str = "mean", weight: Any = None) -> Any:
    distance = (input - target).abs()
    if weight is None:
        return _reduced(distance, reduction)
    return (
        (distance * weight).sum() / weight.sum()
        if reduction == "mean"
        else _reduced(distance * weight, reduction)
    )


def _huber(input: Any, target: Any, reduction: str = "mean", delta: float = 1.0, weight: Any = None) -> Any:
    distance = (input - target).abs()
    near = distance.clamp(max=delta)
    losses = near * (distance - near / 2)
    return _reduced(losses if weight is None else losses * weight, reduction)


def _smooth_l1(input: Any, target: Any, reduction: str = "mean", beta: float = 1.0) -> Any:
    if beta == 0:
        return _l1(input, target, reduction)
    return _huber(input, target, reduction, beta) / beta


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
    F.cross_entropy: _cross_entropy,
    F.binary_cross_entropy_with_logits: _binary_with_logits,
    F.binary_cross_entropy: _binary,
    F.l1_loss: _l1,
    F.huber_loss: _huber,
    F.smooth_l1_loss: _smooth_l1,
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
        self.spellings = dict(_SPELLINGS)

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
