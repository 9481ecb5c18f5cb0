"""The keywords that choose a device and say how to compile for it."""

import os
from collections.abc import Mapping, Sequence
from typing import Literal, TypeAlias, TypedDict

from numpy.typing import ArrayLike

from ._errors import InputError

Path: TypeAlias = str | os.PathLike[str]
Samples: TypeAlias = Path | Mapping[str, ArrayLike] | Sequence[Mapping[str, ArrayLike]]
"""A text for a language model, the `pathlib.Path` of a sound file for a speech model, or for a graph the
inputs of one call or of several."""


def native_samples(samples: Samples | None) -> Path | list[dict[str, ArrayLike]] | None:
    if samples is None or isinstance(samples, str | os.PathLike):
        return samples
    calls = [samples] if isinstance(samples, Mapping) else samples
    if not isinstance(calls, Sequence) or not all(isinstance(call, Mapping) for call in calls):
        raise InputError(
            "`inputs` is a text, a sound's path, a dict of arrays by their inputs' names, "
            "or a list of such dicts"
        )
    return [dict(call) for call in calls]


class DeviceOptions(TypedDict, total=False):
    """Those that hold for any model, and so for a part of ONNX Runtime's graph too."""

    device: Literal["auto", "ane", "sim", "cpu"]
    runtime: Literal["auto", "in-memory", "client"]
    chip: str
    placement: Literal["auto", "engine"]
    guard: Literal["on", "off"]
    weights: Literal["stored", "fp16", "int8", "int4"]
    threads: int
    layers_per_program: int
    cache: bool


class Options(DeviceOptions, total=False):
    """Each is the command line's flag of the same name."""

    context: int
    draft: Path
    adapter: Path
    function: str
    shapes: Mapping[str, Sequence[int] | Sequence[Sequence[int]]]
    as_is: bool
    parse_special_tokens: bool
