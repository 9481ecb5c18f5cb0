"""The keywords that choose a device and say how to compile for it."""

import os
from collections.abc import Mapping, Sequence
from typing import Literal, TypeAlias, TypedDict

Path: TypeAlias = str | os.PathLike[str]


class Options(TypedDict, total=False):
    """Each is the command line's flag of the same name."""

    device: Literal["auto", "ane", "sim", "cpu"]
    runtime: Literal["auto", "in-memory", "client"]
    chip: str
    placement: Literal["auto", "engine"]
    weights: Literal["stored", "fp16", "int8", "int4"]
    threads: int
    context: int
    adapter: Path
    layers_per_program: int
    function: str
    shapes: Mapping[str, Sequence[int]]
    as_is: bool
    parse_special_tokens: bool
    cache: bool
