"""PyTorch's losses that its exporter refuses or gets wrong, spelt in other functions.

Each takes the arguments of the function that it stands for.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional as F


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


def _soft_margin(input: Any, target: Any, reduction: str = "mean") -> Any:
    return _reduced(F.softplus(-target * input), reduction)


def _margin_ranking(first: Any, second: Any, target: Any, margin: float = 0, reduction: str = "mean") -> Any:
    return _reduced((margin - target * (first - second)).relu(), reduction)


def _cosine_embedding(
    first: Any, second: Any, target: Any, margin: float = 0, reduction: str = "mean"
) -> Any:
    cosine = F.cosine_similarity(first, second, -1)
    return _reduced(torch.where(target == 1, 1 - cosine, (cosine - margin).relu()), reduction)


def _triplet_margin(
    anchor: Any, positive: Any, negative: Any, margin: float, p: float, eps: float, swap: bool, reduction: str
) -> Any:
    def distance(first: Any, second: Any) -> Any:
        return torch.linalg.vector_norm(first - second + eps, p, -1)

    far = distance(anchor, negative)
    if swap:
        far = torch.minimum(far, distance(positive, negative))
    return _reduced((margin + distance(anchor, positive) - far).relu(), reduction)


LOSSES: dict[Any, Callable[..., Any]] = {
    F.cross_entropy: _cross_entropy,
    F.binary_cross_entropy_with_logits: _binary_with_logits,
    F.binary_cross_entropy: _binary,
    F.l1_loss: _l1,
    F.huber_loss: _huber,
    F.smooth_l1_loss: _smooth_l1,
    F.soft_margin_loss: _soft_margin,
    F.margin_ranking_loss: _margin_ranking,
    F.cosine_embedding_loss: _cosine_embedding,
    F.triplet_margin_loss: _triplet_margin,
}
