"""The fields of a JSON value, as facts."""

from typing import Any

TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "list", dict: "object"}
PRESENT = "is present"


def fields(subject: str, value: Any, path: str = "") -> set[str]:
    """A fact for each field's presence, and one for its type unless it is null."""
    facts = set()
    if path:
        facts.add(f"{subject} {path}: {PRESENT}")
        if value is not None:
            facts.add(f"{subject} {path}: {TYPES[type(value)]}")
    if isinstance(value, dict):
        for name, member in value.items():
            facts |= fields(subject, member, f"{path}.{name}")
    if isinstance(value, list):
        for item in value:
            facts |= fields(subject, item, f"{path}[]")
    return facts


def without_implied(facts: set[str]) -> set[str]:
    """Halves a record: a field that has a type need not also be listed as present."""
    implied = set()
    for fact in facts:
        field, _, claim = fact.rpartition(": ")
        if claim in TYPES.values():
            implied.add(f"{field}: {PRESENT}")
    return facts - implied
