"""Reads MIL that has named arguments, without anekit's help."""

import json
import re
from dataclasses import dataclass, field

DECLARATION = r"(?:tensor<(\w+), *(\[[^\]]*\])>|(\w+)) +(\w+)"
BLOB = r'BLOBFILE\(path *= *string\("@model_path/([^"]+)"\), *offset *= *uint64\((\d+)\)'


@dataclass(eq=False)
class Value:
    dtype: str
    shape: list
    # `input`, `const`, `blob` or the name of an op.
    op: str
    # An op's operands by name; a constant's content; a blob's file and offset.
    # It is left out of `repr`, which would follow every path through the graph.
    content: object = field(default=None, repr=False)


@dataclass
class Function:
    values: dict
    outputs: list

    def made_by(self, op):
        return {name: value for name, value in self.values.items() if value.op == op}


def constant(text):
    if blob := re.search(BLOB, text):
        return "blob", (blob[1], int(blob[2]))
    payload = re.search(r"val *= *[^(]+\((.*)\)\]", text)[1]
    return "const", float.fromhex(payload) if "0x" in payload else json.loads(payload)


def read(path):
    """The function of a program that has only `main`."""
    return read_all(path)["main"]


def read_all(path):
    """A program's functions by name, in the order in which it declares them."""
    found = re.findall(r"func (\w+)<\w+>\((.*?)\) *\{(.*?)\} *-> *\((.*?)\);", path.read_text(), re.DOTALL)
    return {name: function(*parts) for name, *parts in found}


def function(signature, body, outputs):
    values = {
        name: Value(dtype, json.loads(shape), "input")
        for dtype, shape, _, name in re.findall(DECLARATION, signature)
    }
    for statement in body.split(";")[:-1]:
        dtype, shape, scalar, name, op, operands, rest = re.fullmatch(
            DECLARATION + r" *= *(\w+)\((.*?)\)(\[.*)", statement.strip()
        ).groups()
        if op == "const":
            op, content = constant(rest)
        else:
            content = {
                key: values[one] if one else tuple(values[part.strip()] for part in many.split(","))
                for key, one, many in re.findall(r"(\w+) *= *(?:(\w+)|\((.*?)\))", operands)
            }
        values[name] = Value(dtype or scalar, json.loads(shape or "[]"), op, content)
    return Function(values, re.findall(r"\w+", outputs))
