"""Reads rustdoc's JSON, and writes the types in it as a user of `anekit` would."""

import json
import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from build import Build

Json: TypeAlias = Any

# Only rustdoc is told to allow unstable flags. Telling cargo would rebuild the dependencies.
WRAPPER = '#!/bin/sh\nRUSTC_BOOTSTRAP=1 exec rustdoc -Zunstable-options --output-format=json "$@"\n'
PRELUDE = {
    "AsRef", "Box", "Clone", "Copy", "Default", "Eq", "Fn", "FnMut", "FnOnce", "From", "Into", "IntoIterator",
    "Iterator", "Option", "Ord", "PartialEq", "PartialOrd", "Result", "Send", "Sized", "String", "Sync",
    "Unpin", "Vec",
}  # fmt: skip


@dataclass(frozen=True)
class Item:
    """An item, with the JSON of its crate, in which its ids have their meaning."""

    crate: Json
    data: Json

    @property
    def name(self) -> str:
        return str(self.data["name"])

    @property
    def kind(self) -> str:
        return str(next(iter(self.data["inner"])))

    @property
    def inner(self) -> Json:
        return self.data["inner"][self.kind]

    @property
    def is_exhaustive(self) -> bool:
        return "non_exhaustive" not in self.data["attrs"]

    def child(self, id: int) -> "Item":
        return Item(self.crate, self.crate["index"][str(id)])

    def definition(self, id: int) -> tuple[str, ...]:
        """Where the item with this id is defined, through private modules and internal crates."""
        return tuple(self.crate["paths"][str(id)]["path"])


class Api:
    """The public items of `anekit`, whichever crate of the workspace defines them."""

    def __init__(self, build: Build) -> None:
        wrapper = build.scratch / "rustdoc"
        wrapper.write_text(WRAPPER)
        wrapper.chmod(0o755)
        command = ["cargo", "doc", "--workspace", "--no-deps", "--locked"]
        subprocess.run(command, cwd=build.source, env=os.environ | {"RUSTDOC": str(wrapper)}, check=True)

        self.defined: dict[tuple[str, ...], Item] = {}
        for file in (build.source / "target/doc").glob("anekit*.json"):
            crate = json.loads(file.read_text())
            for id, summary in crate["paths"].items():
                if summary["crate_id"] == 0 and id in crate["index"]:
                    self.defined[tuple(summary["path"])] = Item(crate, crate["index"][id])
        self.items = dict(sorted(self.exports("anekit", self.defined[("anekit",)])))
        self.public_paths = {item.definition(item.data["id"]): path for path, item in self.items.items()}

    def exports(self, path: str, module: Item) -> Iterator[tuple[str, Item]]:
        for id in module.inner["items"]:
            item = module.child(id)
            item_path = f"{path}::{item.name}"
            if item.kind == "use":
                item_path = path if item.inner["is_glob"] else f"{path}::{item.inner['name']}"
                item = self.defined[module.definition(item.inner["id"])]
            if item.kind == "module":
                yield from self.exports(item_path, item)
            else:
                yield item_path, item


class UnnameableError(Exception):
    """A signature mentions something that a user of `anekit` has no path to."""


@dataclass(frozen=True)
class Printer:
    """Prints the types in one item's signature."""

    api: Api
    item: Item
    self_type: str = "Self"
    elided: str | None = None
    """The lifetime to write where the source leaves one out."""

    def type(self, node: Json) -> str:
        ((kind, inner),) = node.items()
        match kind:
            case "primitive":
                return str(inner)
            case "generic":
                return self.self_type if inner == "Self" else str(inner)
            case "resolved_path":
                return self.path(inner)
            case "borrowed_ref":
                lifetime = inner["lifetime"] or self.elided
                prefix = f"&{lifetime} " if lifetime else "&"
                return prefix + ("mut " if inner["is_mutable"] else "") + self.type(inner["type"])
            case "slice":
                return f"[{self.type(inner)}]"
            case "array":
                return f"[{self.type(inner['type'])}; {inner['len']}]"
            case "tuple":
                return "(" + " ".join(f"{self.type(part)}," for part in inner) + ")"
            case "impl_trait":
                return f"impl {self.bounds(inner)}"
            case "dyn_trait":
                return "(dyn " + " + ".join(self.path(each["trait"]) for each in inner["traits"]) + ")"
        raise NotImplementedError(f"teach Printer.type about {node}")

    def lifetime(self, name: str) -> str:
        if name == "'_" and self.elided:
            return self.elided
        return name

    def path(self, node: Json) -> str:
        return self.name(self.item.definition(node["id"])) + self.arguments(node["args"])

    def name(self, definition: tuple[str, ...]) -> str:
        if definition in self.api.public_paths:
            return self.api.public_paths[definition]
        crate, name = definition[0], definition[-1]
        if crate in ("serde", "serde_core"):
            return f"serde::{name}"
        if crate not in ("core", "alloc", "std"):
            raise UnnameableError("::".join(definition))
        if name in PRELUDE:
            return name
        # The standard library exports its items one module deep, except for atomics.
        module = "sync::atomic" if "atomic" in definition else definition[1]
        return f"std::{module}::{name}"

    def arguments(self, node: Json) -> str:
        if node is None:
            return ""
        if "parenthesized" in node:
            call = node["parenthesized"]
            inputs = ", ".join(self.type(each) for each in call["inputs"])
            output = f" -> {self.type(call['output'])}" if call["output"] else ""
            return f"({inputs}){output}"
        parts = []
        for argument in node["angle_bracketed"]["args"]:
            if "type" in argument:
                parts.append(self.type(argument["type"]))
            else:
                parts.append(self.lifetime(argument["lifetime"]))
        for constraint in node["angle_bracketed"]["constraints"]:
            parts.append(f"{constraint['name']} = {self.type(constraint['binding']['equality']['type'])}")
        return angled(parts)

    def bounds(self, nodes: list[Json]) -> str:
        parts = []
        for node in nodes:
            if "outlives" in node:
                parts.append(self.lifetime(node["outlives"]))
            else:
                bound = node["trait_bound"]
                parts.append(("?" if bound["modifier"] == "maybe" else "") + self.path(bound["trait"]))
        return " + ".join(parts)

    def parameters(self, generics: Json) -> list[str]:
        """The declarations of generic parameters, without those that stand for an `impl Trait`."""
        if generics["where_predicates"] and self.item.kind == "function":
            raise NotImplementedError(f"teach Printer.parameters about the where clause of {self.item.name}")
        declarations = []
        for parameter in generics["params"]:
            details = parameter["kind"].get("type", {})
            if details.get("is_synthetic"):
                continue
            if details.get("bounds"):
                declarations.append(f"{parameter['name']}: {self.bounds(details['bounds'])}")
            else:
                declarations.append(parameter["name"])
        return declarations


def angled(parts: list[str]) -> str:
    return f"<{', '.join(parts)}>" if parts else ""
