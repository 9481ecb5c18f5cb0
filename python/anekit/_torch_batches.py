"""Telling a batch's inputs from its targets."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from . import _torch_trees as trees
from ._errors import InputError

# The keys under which a dict may hold the one target, beside the loss's own name for it.
_TARGET_KEYS = ("labels", "label", "targets", "target")


@dataclass(frozen=True)
class Batch:
    arguments: dict[str, Any]
    """The module's, by name."""
    positional: int
    targets: list[Any]

    @property
    def tree(self) -> dict[str, Any]:
        return {"input": self.arguments, "target": self.targets}

    def form(self) -> str:
        """Batches of one form can share an export."""

        def describe(leaf: Any) -> Any:
            if not trees.is_array(leaf):
                return leaf
            tensor = in_fp32(trees.as_tensor("batch", leaf))
            return tensor.dtype, tuple(tensor.shape)

        return repr(sorted((name, describe(leaf)) for name, leaf in trees.leaves(self.tree).items()))

    def tensors(self) -> dict[str, Any]:
        return {name: in_fp32(tensor) for name, tensor in trees.tensors(self.tree).items()}

    def with_tensors(self, tensors: Mapping[str, Any]) -> "Batch":
        tree = trees.with_leaves(self.tree, tensors)
        return Batch(tree["input"], self.positional, tree["target"])


def in_fp32(tensor: Any) -> Any:
    return tensor.float() if tensor.is_floating_point() else tensor


class Batches:
    """The form of the batches of one module and one loss."""

    def __init__(self, module: Any, loss: Any) -> None:
        self.signature = trees.Signature(module)
        self.target_names = _target_names(loss)

    def read(self, given: Any) -> Batch:
        batch = self.read_if_whole(given)
        if batch is None:
            names = ", ".join(self.target_names)
            raise InputError(
                f"a batch has the module's inputs and then the loss's targets ({names}), as in `(x, y)`, "
                "or is a dict with those names or with `labels`"
            )
        return batch

    def read_if_whole(self, given: Any) -> Batch | None:
        """None if the targets are missing."""
        if isinstance(given, Mapping):
            keys = self.target_names
            if len(keys) == 1:
                keys = [key for key in (*keys, *_TARGET_KEYS) if key in given][:1] or keys
            if not all(key in given for key in keys):
                return None
            inputs = {key: value for key, value in given.items() if key not in keys}
            return self.of(inputs, [given[key] for key in keys])
        items = list(given) if isinstance(given, tuple | list) else [given]
        count = len(items) - len(self.target_names)
        if count == 1 and isinstance(items[0], Mapping):
            return self.of(items[0], items[1:])
        if self.target_names and count < max(1, len(self.signature.required)):
            return None
        return self.of(items[:count], items[count:])

    def of(self, inputs: Any, targets: list[Any]) -> Batch:
        ordered, keywords = self.signature.split(inputs)
        return Batch(self.signature.named(ordered, keywords), len(ordered), targets)


def _target_names(loss: Any) -> list[str]:
    """The arguments that a loss needs after the module's output."""
    if loss is None:
        return []
    if not callable(loss):
        raise InputError(f"`loss` is a function or a module such as nn.MSELoss(), not {type(loss).__name__}")
    if isinstance(loss, type):
        raise InputError(f"`loss` is the class {loss.__name__}; give an instance, as in {loss.__name__}()")
    try:
        parameters = inspect.signature(loss.forward if isinstance(loss, torch.nn.Module) else loss).parameters
    except ValueError:
        # Such are `torch.mean` and `torch.sum`.
        return []
    required = trees.required_names(parameters.values())
    if len(required) < 2 and any(each.kind == each.VAR_POSITIONAL for each in parameters.values()):
        return ["target"]
    return required[1:]
