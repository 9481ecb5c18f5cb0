"""Writes a Rust program that uses every public item of `anekit` at its exact type.

The program names items only by their public paths, so it does not notice one that moves to another crate
and is re-exported. Tools that compare rustdoc's output for two versions of a crate call that a removal.
"""

from collections.abc import Iterator
from dataclasses import replace

from build import Build
from rustdoc import Api, Item, Json, Printer, UnnameableError, angled

# Stable Rust cannot name these as bounds, or gains nothing by them.
IGNORED_TRAITS = {"Drop", "Freeze", "StructuralPartialEq", "TrivialClone", "UnsafeUnpin"}


def program(build: Build) -> str:
    api = Api(build)
    modules = []
    for path, item in api.items.items():
        checks = "".join(f"    {line}\n" for line in item_checks(Printer(api, item), path))
        name = path.removeprefix("anekit::").replace("::", "_")
        modules.append(f"mod {name} {{\n{checks}}}\n")
    return "\n".join(modules)


def item_checks(printer: Printer, path: str) -> Iterator[str]:
    item = printer.item
    match item.kind:
        case "function":
            yield function_check(printer, path, [])
        case "constant":
            yield constant_check(printer, path)
        case "type_alias":
            yield from alias_checks(printer, path)
        case "struct":
            yield from struct_checks(printer, path)
            yield from impl_checks(printer, path)
        case "enum":
            yield from enum_checks(printer, path)
            yield from impl_checks(printer, path)
        case _:
            raise NotImplementedError(f"teach item_checks about the {item.kind} {path}")


def returning(type: str, expression: str) -> str:
    """The end of a function that only compiles if `expression` has this very type."""
    return f"-> ({type},) {{ exactly!({expression}) }}"


def function_check(printer: Printer, path: str, outer_parameters: list[str]) -> str:
    function = printer.item.inner
    own_parameters = printer.parameters(function["generics"])
    parameters = outer_parameters + own_parameters
    result_printer = printer
    names: list[str] = []
    declarations = []
    for name, type in function["sig"]["inputs"]:
        if name == "self" and "borrowed_ref" in type:
            # A method's result borrows from `self`. A free function has to say so.
            parameters.insert(0, "'this")
            result_printer = replace(printer, elided="'this")
            text = result_printer.type(type)
        else:
            text = printer.type(type)
        names.append("this" if name == "self" else f"a{len(names)}")
        declarations.append(f"{names[-1]}: {text}")

    output = function["sig"]["output"]
    result = result_printer.type(output) if output else "()"
    explicit = [parameter.partition(":")[0] for parameter in own_parameters if not parameter.startswith("'")]
    if explicit:
        path += f"::{angled(explicit)}"
    head = f"fn {printer.item.name}{angled(parameters)}({', '.join(declarations)})"
    call = f"{path}({', '.join(names)})"
    if function["header"]["is_async"]:
        # Executors with several threads need the future to be `Send`.
        return f"{head} -> impl Future<Output = {result}> + Send {{ {call} }}"
    if function["header"]["is_const"]:
        head = f"const {head}"
    return f"{head} {returning(result, call)}"


def constant_check(printer: Printer, path: str) -> str:
    type = replace(printer, elided="'static").type(printer.item.inner["type"])
    return f"const fn {printer.item.name}() {returning(type, path)}"


def alias_checks(printer: Printer, path: str) -> Iterator[str]:
    alias = printer.item.inner
    meaning = printer.type(alias["type"])
    all_names = []
    required_names = []
    with_defaults = []
    for parameter in alias["generics"]["params"]:
        all_names.append(parameter["name"])
        default = parameter["kind"].get("type", {}).get("default")
        if default is None:
            required_names.append(parameter["name"])
        with_defaults.append(printer.type(default) if default else parameter["name"])
    every = angled(all_names)
    yield f"fn meaning{every}(this: {path}{every}) {returning(meaning, 'this')}"
    required = angled(required_names)
    yield f"fn defaults{required}(this: {path}{required}) {returning(path + angled(with_defaults), 'this')}"


def generic_names(item: Item) -> list[str]:
    return [parameter["name"] for parameter in item.inner["generics"]["params"]]


def fields_of(item: Item) -> tuple[list[Item], bool]:
    """The public fields of a struct or a variant, and whether a pattern can name them all."""
    layout = item.inner["kind"]
    if layout in ("plain", "unit"):
        return [], item.is_exhaustive
    if "tuple" in layout:
        ids = [id for id in layout["tuple"] if id is not None]
        has_private = None in layout["tuple"]
    else:
        named = layout.get("plain") or layout["struct"]
        ids = named["fields"]
        has_private = named["has_stripped_fields"]
    return [item.child(id) for id in ids], item.is_exhaustive and not has_private


def pattern(path: str, item: Item) -> str:
    """Has no `..` unless the release needs one, so it fails once there is a new field or `non_exhaustive`."""
    fields, is_complete = fields_of(item)
    parts = [f"{field.name}: _" for field in fields]
    if not is_complete:
        parts.append("..")
    if is_complete and item.inner["kind"] == "plain":
        return path
    return f"{path} {{ {', '.join(parts)} }}"


def struct_checks(printer: Printer, path: str) -> Iterator[str]:
    generics = angled(generic_names(printer.item))
    fields, is_complete = fields_of(printer.item)
    if is_complete:
        yield f"fn all_fields{generics}({pattern(path, printer.item)}: {path}{generics}) {{}}"
    for field in fields:
        result = returning(f"&{printer.type(field.inner)}", f"&this.{field.name}")
        yield f"fn field_{field.name}{generics}(this: &{path}{generics}) {result}"


def enum_checks(printer: Printer, path: str) -> Iterator[str]:
    enum = printer.item
    generics = angled(generic_names(enum))
    variants = [enum.child(id) for id in enum.inner["variants"]]
    yield f"fn variants{generics}(this: {path}{generics}) {{"
    yield "    match this {"
    for variant in variants:
        yield f"        {pattern(f'{path}::{variant.name}', variant)} => {{}}"
    if not enum.is_exhaustive:
        yield "        _ => {}"
    yield "    }"
    yield "}"
    for variant in variants:
        for field in fields_of(variant)[0]:
            binding = f"{path}::{variant.name} {{ {field.name}: field, .. }}"
            result = returning(
                printer.type(field.inner), f"match this {{ {binding} => field, _ => panic!() }}"
            )
            yield f"fn {variant.name}_{field.name}{generics}(this: {path}{generics}) {result}"


def impl_checks(printer: Printer, path: str) -> Iterator[str]:
    members: list[str] = []
    traits: dict[tuple[str, str], list[str]] = {}
    for id in printer.item.inner["impls"]:
        block = printer.item.child(id)
        if block.inner["blanket_impl"] or block.inner["is_negative"]:
            continue
        try:
            subject = printer.type(block.inner["for"])
            parameters = printer.parameters(block.inner["generics"])
            inside = replace(printer, item=block, self_type=subject)
            if block.inner["trait"] is None:
                members += member_checks(inside, path, parameters)
            elif block.definition(block.inner["trait"]["id"])[-1] not in IGNORED_TRAITS:
                bound = trait_bound(replace(inside, elided="'any"))
                traits.setdefault((angled(["'any", *parameters]), subject), []).append(bound)
        except UnnameableError:
            # Users cannot name a conversion from an internal type. A method must never be left out.
            if block.inner["trait"] is None:
                raise
    yield from sorted(members)
    for number, ((generics, subject), bounds) in enumerate(sorted(traits.items())):
        yield f"fn traits_{number}{generics}(this: {subject}) -> impl {' + '.join(sorted(bounds))} {{ this }}"


def member_checks(printer: Printer, path: str, parameters: list[str]) -> Iterator[str]:
    for id in printer.item.inner["items"]:
        member = printer.item.child(id)
        member_printer = replace(printer, item=member)
        if member.kind == "function":
            yield function_check(member_printer, f"{path}::{member.name}", parameters)
        else:
            yield constant_check(member_printer, f"{path}::{member.name}")


def trait_bound(printer: Printer) -> str:
    """The trait that an `impl` block implements, with its associated types."""
    block = printer.item
    constraints: list[Json] = []
    for id in block.inner["items"]:
        member = block.child(id)
        if member.kind == "assoc_type":
            constraints.append({"name": member.name, "binding": {"equality": member.inner}})
    trait = block.inner["trait"]
    arguments = trait["args"]["angle_bracketed"]["args"] if trait["args"] else []
    return printer.path(
        trait | {"args": {"angle_bracketed": {"args": arguments, "constraints": constraints}}}
    )
