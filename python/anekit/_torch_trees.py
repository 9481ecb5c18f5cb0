"""The tensors inside a module's arguments and results, each named after the path that leads to it."""

import copy
import dataclasses
import inspect
import re
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ._errors import InputError

# Takes a part of a tree after its name.
_Test = Callable[[str, Any], bool]


def is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray | np.generic)


def is_cache(value: Any) -> bool:
    """Whether it is a Hugging Face cache or a layer of one, whose fields vary with the version."""
    return any("Cache" in kind.__name__ for kind in type(value).__mro__) and hasattr(value, "__dict__")


def _child_name(parent: str, key: object) -> str:
    word = re.sub(r"\W", "_", str(key), flags=re.ASCII)
    if parent:
        return f"{parent}_{word}"
    return f"output_{word}" if word[:1].isdigit() else word


def map_leaves(tree: Any, name: str, change: Callable[[str, Any], Any], is_whole: _Test | None = None) -> Any:
    """A copy of `tree` with each leaf changed. Whatever passes `is_whole` counts as a leaf."""

    def child(key: object, value: Any) -> Any:
        return map_leaves(value, _child_name(name, key), change, is_whole)

    if isinstance(tree, type | torch.nn.Module) or (is_whole and is_whole(name, tree)):
        return change(name, tree)
    if isinstance(tree, Mapping):
        # A copy keeps the type, whose fields a module may read as attributes.
        mapping = copy.copy(tree) if isinstance(tree, MutableMapping) else dict(tree)
        for key, value in tree.items():
            mapping[key] = child(key, value)
        return mapping
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return type(tree)(*map(child, tree._fields, tree))
    if isinstance(tree, tuple | list):
        values = [child(index, value) for index, value in enumerate(tree)]
        return values if isinstance(tree, list) else tuple(values)
    if dataclasses.is_dataclass(tree) or isinstance(tree, SimpleNamespace) or is_cache(tree):
        keys = vars(tree) if hasattr(tree, "__dict__") else [field.name for field in dataclasses.fields(tree)]
        duplicate = copy.copy(tree)
        for key in keys:
            object.__setattr__(duplicate, key, child(key, getattr(tree, key)))
        return duplicate
    return change(name, tree)


def leaves(tree: Any, is_whole: _Test | None = None) -> dict[str, Any]:
    found: dict[str, Any] = {}

    def note(name: str, leaf: Any) -> Any:
        if name in found:
            raise InputError(f"two values would both be named `{name}`; rename an argument or a key")
        found[name] = leaf
        return leaf

    map_leaves(tree, "", note, is_whole)
    return found


def tensors(tree: Any) -> dict[str, Any]:
    """The leaves that are tensors or arrays, as tensors on the CPU."""
    return {name: as_tensor(name, leaf) for name, leaf in leaves(tree).items() if is_array(leaf)}


def as_tensor(name: str, value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().cpu()
    try:
        return torch.as_tensor(np.array(value) if is_array(value) else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"`{name}` cannot be made a tensor: {error}") from error


def with_leaves(tree: Any, values: Mapping[str, Any]) -> Any:
    """A copy of `tree` with some leaves replaced."""
    return map_leaves(tree, "", values.get)


def required_names(parameters: Iterable[inspect.Parameter]) -> list[str]:
    """The positional parameters that have no default."""
    positional = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return [each.name for each in positional if each.default is each.empty]


class Signature:
    """Gives each argument of `forward` a name, however it is passed."""

    def __init__(self, module: Any) -> None:
        try:
            parameters = list(inspect.signature(module.forward).parameters.values())
        except ValueError:
            parameters = []
        self.positions = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        self.required = required_names(parameters)

    def takes_keywords(self, given: Any) -> bool:
        """Whether `given` is a dict of keyword arguments, and not one argument that is a dict."""
        if not isinstance(given, Mapping):
            return False
        return len(self.required) != 1 or any(name in given for name in self.positions)

    def split(self, inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and the keyword arguments that a tensor, a tuple or a dict stands for."""
        if self.takes_keywords(inputs):
            return (), dict(inputs)
        if isinstance(inputs, tuple | list):
            return tuple(inputs), {}
        return (inputs,), {}

    def named(self, ordered: tuple[Any, ...], keywords: Mapping[str, Any]) -> dict[str, Any]:
        """All the arguments by name, with the positional ones first."""
        arguments = {}
        for index, value in enumerate(ordered):
            arguments[self.positions[index] if index < len(self.positions) else f"input_{index}"] = value
        for name in arguments.keys() & keywords.keys():
            raise InputError(f"input `{name}` is given twice")
        return arguments | dict(keywords)


def call(module: Any, arguments: Mapping[str, Any], positional: int) -> Any:
    """Calls a module with what `Signature.named` gave for this many positional arguments."""
    items = list(arguments.items())
    return module(*(value for _, value in items[:positional]), **dict(items[positional:]))
