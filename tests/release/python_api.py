"""The names that the Python package exports, with their members and signatures.

griffe reads the source, so it also sees the attributes that `__init__` sets. What only shows in use, such as
how a tuple unpacks, is asked of the imported package.
"""

import ast
import importlib
import re
import sys
from collections.abc import Callable
from typing import Any, Literal, get_args, get_origin, get_type_hints, is_typeddict

import griffe

from build import LANGUAGE_MODEL, Build

Kind = griffe.ParameterKind
BY_POSITION = (Kind.positional_only, Kind.positional_or_keyword)
BY_NAME = (Kind.positional_or_keyword, Kind.keyword_only)
# These are how a class is made, and not something that its users call.
MACHINERY = {"__module__", "__slots__", "__setattr__", "__delattr__"}


def facts(build: Build) -> set[str]:
    folder = build.source / "python"
    source = griffe.load("anekit", search_paths=[folder], allow_inspection=False)
    sys.path.insert(0, str(folder))
    package = importlib.import_module("anekit")

    found = accepted_keywords(package)
    for name in [*package.__all__, "__version__"]:
        path = f"anekit.{name}"
        value = getattr(package, name)
        found.add(f"{path}: exists")
        if is_typeddict(value):
            found |= key_facts(path, value)
        elif isinstance(value, type):
            found |= class_facts(path, source[name], value)
        elif callable(value):
            found |= function_facts(path, source[name])
    return found


def key_facts(path: str, keywords: Any) -> set[str]:
    found = set()
    for key, annotation in get_type_hints(keywords).items():
        found.add(f"{path}: has the key {key}")
        if get_origin(annotation) is Literal:
            found |= {f"{path}: {key} may be {choice!r}" for choice in get_args(annotation)}
    return found


def class_facts(path: str, source: Any, value: Any) -> set[str]:
    found = set()
    for base in value.__mro__[1:-1]:
        if base.__module__ in ("builtins", "anekit"):
            found.add(f"{path}: derives from {base.__name__}")
    if issubclass(value, tuple):
        found.add(f"{path}: unpacks as ({', '.join(getattr(value, '_fields', ()))})")
    for name, member in source.all_members.items():
        is_private = name.startswith("_") and not name.endswith("_")
        if is_private or name in MACHINERY:
            continue
        found.add(f"{path}.{name}: exists")
        if member.is_function:
            found |= function_facts(f"{path}.{name}", member)
        elif member.annotation is not None:
            found.add(f"{path}.{name}: is of type {member.annotation}")
    # griffe does not follow `a, b = ...`, which a class may use to set members.
    for name in assigned_together(source):
        found.add(f"{path}.{name}: exists")
    return found


def assigned_together(source: Any) -> list[str]:
    names = []
    for node in ast.walk(ast.parse(source.source)):
        if not isinstance(node, ast.Tuple) or not isinstance(node.ctx, ast.Store):
            continue
        for target in node.elts:
            name = ast.unparse(target)
            if name.startswith("__") or re.fullmatch(r"self\.[a-z]\w*", name):
                names.append(name.removeprefix("self."))
    return names


def function_facts(path: str, function: Any) -> set[str]:
    parameters = [parameter for parameter in function.parameters if parameter.name != "self"]
    claims = {f"returns {function.returns}"}
    required = []
    for position, parameter in enumerate(parameters, start=1):
        if parameter.kind is Kind.var_positional:
            claims.add("takes any number of arguments")
        elif parameter.kind is Kind.var_keyword:
            claims.add(f"takes the keywords {parameter.annotation}")
        elif parameter.default is None:
            required.append(parameter.name)
        else:
            claims.add(f"{parameter.name} defaults to {parameter.default}")
        if parameter.kind in BY_POSITION:
            claims.add(f"takes {parameter.name} at position {position}")
        if parameter.kind in BY_NAME:
            claims.add(f"takes {parameter.name} by name")
    claims.add(f"requires ({', '.join(required)})")
    return {f"{path}(): {claim}" for claim in claims}


def accepted_keywords(package: Any) -> set[str]:
    """The native half has its own list of keywords, which could lose one that the annotations still name."""
    graph = package.Graph()
    graph.output("y", graph.input("x", (1,)).relu())
    model = package.LanguageModel(LANGUAGE_MODEL, device="cpu")

    def load(keywords: dict[str, None]) -> None:
        package.load(graph, **({"device": "cpu"} | keywords))

    def generate(keywords: dict[str, None]) -> None:
        model.stream("Hello", **keywords).close()

    found = set()
    for key in package.Options.__annotations__:
        if accepts(load, key):
            found.add(f"anekit.load(): accepts {key}")
    for key in package.Sampling.__annotations__:
        if accepts(generate, key):
            found.add(f"anekit.LanguageModel.stream(): accepts {key}")
    return found


def accepts(call: Callable[[dict[str, None]], None], keyword: str) -> bool:
    try:
        # None leaves any setting at its default.
        call({keyword: None})
    except TypeError:
        return False
    return True
