"""What the exporter would lose of a training step: where gradients stop, and how running statistics move."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import functional as F

from ._errors import InputError
from ._torch_functions import Spelling


class _Detach(torch.autograd.Function):  # type: ignore[misc]
    """Leaves a mark in the file, where `detach` leaves nothing."""

    @staticmethod
    def forward(context: Any, x: Any) -> Any:
        return x.clone()

    @staticmethod
    def symbolic(graph: Any, x: Any) -> Any:
        return graph.op("anekit::Detach", x).setType(x.type())


class TrainingSpelling(Spelling):
    """`counters` counts the batches of each norm without a `momentum`, by the id of its running mean."""

    def __init__(self, counters: Mapping[int, Any]) -> None:
        super().__init__()
        self.counters = counters
        self.copies: list[Any] = []
        self.spellings |= {
            torch.detach: self._detach,
            torch.Tensor.detach: self._detach,
            torch.Tensor.data.__get__: self._detach,
            torch.Tensor.data.__set__: lambda tensor, value: self._detach(tensor).copy_(self._detach(value)),
            F.embedding: self._embedding,
            F.batch_norm: self._batch_norm,
            F.instance_norm: self._instance_norm,
        }

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if not torch.is_grad_enabled():
            args = self._detach(args)
            kwargs = {name: self._detach(value) for name, value in (kwargs or {}).items()}
        return super().__torch_function__(function, types, args, kwargs)

    def check_copies(self) -> None:
        """In PyTorch, a change to a detached tensor reaches the original."""
        if any(copy._version != version for copy, version in self.copies):
            raise InputError(
                "`forward` changes a parameter or an activation in place, through `detach`, `data` or "
                "`no_grad`; compute a new tensor instead"
            )

    def _detach(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._detach, value))
        if not isinstance(value, torch.Tensor) or not value.requires_grad:
            return value
        copy = _Detach.apply(value.detach())
        self.copies.append((copy, copy._version))
        return copy

    def _embedding(self, input: Any, weight: Any, padding_idx: int | None = None, **rest: Any) -> Any:
        if rest.get("max_norm") is not None or rest.get("scale_grad_by_freq"):
            raise InputError(
                "an embedding with `max_norm` or `scale_grad_by_freq` cannot be trained; unset it"
            )
        rows = F.embedding(input, weight)
        if padding_idx is None or not rows.requires_grad:
            return rows
        is_padding = input == padding_idx % int(weight.shape[0])
        return torch.where(is_padding.unsqueeze(-1), self._detach(rows), rows)

    def _batch_norm(self, input: Any, running_mean: Any, running_var: Any, **named: Any) -> Any:
        if not named.pop("training"):
            return F.batch_norm(input, running_mean, running_var, **named)
        if id(running_mean) in self.counters:
            named["momentum"] = 1 / self.counters[id(running_mean)]
        # A batch norm is the instance norm of one item that holds the whole batch.
        by_channel = input.transpose(0, 1)
        whole = by_channel.flatten(1).unsqueeze(0)
        normal = self._instance_norm(whole, running_mean, running_var, **named)
        return normal.reshape(by_channel.shape).transpose(0, 1)

    def _instance_norm(
        self,
        input: Any,
        running_mean: Any = None,
        running_var: Any = None,
        use_input_stats: bool = True,
        **named: Any,
    ) -> Any:
        if not use_input_stats:
            return F.batch_norm(input, running_mean, running_var, **named)
        momentum = named.pop("momentum")
        if running_mean is not None:
            # No gradient comes back from a buffer, so this needs no mark.
            rows = input.detach().flatten(2)
            count = int(rows.shape[2])
            mean = rows.mean(2, keepdim=True)
            variance = (rows - mean).square().mean(2) * (count / max(count - 1, 1))
            running_mean.add_((mean.mean((0, 2)) - running_mean) * momentum)
            running_var.add_((variance.mean(0) - running_var) * momentum)
        channels = int(input.shape[1])
        weight = torch.ones(channels) if named["weight"] is None else named["weight"]
        bias = torch.zeros(channels) if named["bias"] is None else named["bias"]
        return F.instance_norm(input, weight=weight, bias=bias, eps=named["eps"])


def reached_by_gradients(loss: Any) -> set[int]:
    """The ids of the tensors that PyTorch would give a gradient."""
    reached = set()
    seen = set()
    pending = [loss.grad_fn]
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "_forward_cls"):
            raise InputError(
                f"`{node._forward_cls.__name__}` has a `backward` of its own, which cannot be exported; "
                "write it in PyTorch's own functions, and turn off gradient checkpointing and backward hooks"
            )
        if hasattr(node, "variable"):
            reached.add(id(node.variable))
        pending.extend(earlier for earlier, _ in node.next_functions)
    return reached
