"""Writes small MIL programs and weight files without anekit's help."""

import json
import struct
from dataclasses import dataclass

import numpy as np

TYPE_NAMES = {"float16": "fp16", "float32": "fp32", "float64": "fp64"}


@dataclass
class Weight:
    """An fp16 operand that is part of the program. A bare array is an input."""

    array: np.ndarray


def write_blobs(path, arrays):
    """Stores fp16 arrays by the offset of their records."""
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        file.write(struct.pack("<II", len(arrays), 2))
        for offset, array in arrays.items():
            assert array.dtype == np.float16
            file.seek(offset)
            file.write(struct.pack("<IIQQ40x", 0xDEADBEEF, 1, array.nbytes, offset + 64) + array.tobytes())


def tensor_type(dtype, shape):
    name = np.dtype(dtype).name
    return f"tensor<{TYPE_NAMES.get(name, name)}, {list(shape)}>"


def literal(value):
    if isinstance(value, list):
        return f"tensor<{literal(value[0])[0]}, [{len(value)}]>", json.dumps(value)
    return {bool: "bool", int: "int32", float: "fp16", str: "string"}[type(value)], json.dumps(value)


class Program:
    def __init__(self):
        self.inputs, self.lines, self.blobs = {}, [], {}

    def operand(self, name, value):
        if isinstance(value, tuple):
            return f"({', '.join(self.operand(f'{name}{index}', part) for index, part in enumerate(value))})"
        if isinstance(value, np.ndarray):
            self.inputs[name] = value
            return name
        if isinstance(value, Weight):
            offset = 64 + sum(64 + -(-array.nbytes // 64) * 64 for array in self.blobs.values())
            self.blobs[offset] = value.array
            kind = tensor_type(np.float16, value.array.shape)
            payload = f'BLOBFILE(path = string("@model_path/weights/weight.bin"), offset = uint64({offset}))'
        else:
            kind, payload = literal(value)
        self.lines.append(f'{kind} {name} = const()[name = string("{name}"), val = {kind}({payload})];')
        return name

    def op(self, kind, arguments, result_type, then=None):
        """Adds the op, and perhaps a unary one after it. The last result is called `out`."""
        operands = ", ".join(f"{name} = {self.operand(name, value)}" for name, value in arguments.items())
        calls = {"out": f"{kind}({operands})"}
        if then:
            calls = {"first": calls["out"], "out": f"{then}(x = first)"}
        self.lines += [
            f'{result_type} {name} = {call}[name = string("{name}")];' for name, call in calls.items()
        ]
        return self

    def save(self, folder):
        ports = ", ".join(f"{tensor_type(x.dtype, x.shape)} {name}" for name, x in self.inputs.items())
        header = [
            "program(1.3)",
            '[buildInfo = dict<string, string>({{"coremlc-version", "3505.4.1"}})]',
            "{",
        ]
        lines = [*header, f"func main<ios18>({ports}) {{", *self.lines, "} -> (out);", "}"]
        (folder / "model.mil").write_text("\n".join(lines))
        if self.blobs:
            write_blobs(folder / "weights" / "weight.bin", self.blobs)
        return folder / "model.mil"
