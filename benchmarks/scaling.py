"""Shows that parsing, compiling and memory grow in proportion to the graph.

It joins copies of a MIL program's function into one, each copy with its own names and weights, and measures
the processor time and peak memory of `inspect` and `compile` at 1 and at 10 copies.
"""

import argparse
import math
import re
import resource
import struct
import tempfile
from pathlib import Path

import numpy as np

from measuring import measure

BLOB = re.compile(r"tensor<(fp16|fp32), \[([\d, ]*)\]>\(BLOBFILE\(.*?offset = [^(]*\((\d+)\)")
NAME = re.compile(r"> (\w+)(?=[,)]| =)")
FUNCTION = re.compile(r"(.*?func \w+<\w+>\()(.*?)\) \{\n(.*)\} -> \((.*?)\);(.*)", re.DOTALL)
# A name that is followed by `(` is an op, and one within brackets and followed by ` =` is a parameter.
WORD = re.compile(r'"[^"]*"|[(\[]\w+ =|, \w+ =|\w+\(|\w+')


def write_weights(text: str, path: Path) -> None:
    generator = np.random.default_rng(0)
    with path.open("wb") as file:
        file.write(struct.pack("<II", 0, 2))
        for dtype, dims, offset in BLOB.findall(text):
            shape = [int(dim) for dim in re.findall(r"\d+", dims)]
            values = generator.random(math.prod(shape), np.float32) / math.prod(shape[1:])
            data = values.astype(np.float16 if dtype == "fp16" else np.float32).tobytes()
            file.seek(int(offset))
            record = (0xDEADBEEF, 1 if dtype == "fp16" else 2, len(data), int(offset) + 64)
            file.write(struct.pack("<IIQQ40x", *record) + data)


def repeated(text: str, copies: int) -> str:
    parts = FUNCTION.fullmatch(text)
    assert parts, "expected one function with fixed shapes, as coremlc prints it"
    head, inputs, body, outputs, tail = parts.groups()
    names = set(NAME.findall(f"{inputs}) {body}"))

    def copy(part: str, index: int) -> str:
        renamed = WORD.sub(lambda word: f"{word[0]}_{index}" if word[0] in names else word[0], part)
        return re.sub(r"@model_path/[^\"]*", f"@model_path/{index}.bin", renamed)

    def joined(part: str, separator: str) -> str:
        return separator.join(copy(part, index) for index in range(copies))

    return f"{head}{joined(inputs, ', ')}) {{\n{joined(body, '')}}} -> ({joined(outputs, ', ')});{tail}"


def cost(command: list[str]) -> tuple[float, float]:
    """Processor seconds, which other work on the machine hardly changes, and peak megabytes."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    peak = measure([*command, "--json"]).peak_mb
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="a .mil file; its weights are made up")
    parser.add_argument("--copies", type=int, default=10)
    parser.add_argument("--anekit", default=str(Path(__file__).parents[1] / "target" / "release" / "anekit"))
    arguments = parser.parse_args()
    text = arguments.program.read_text()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_weights(text, folder / "0.bin")
        for index in range(1, arguments.copies):
            (folder / f"{index}.bin").hardlink_to(folder / "0.bin")
        for copies in (1, arguments.copies):
            (folder / f"{copies}.mil").write_text(repeated(text, copies))
        for command, *flags in (["inspect"], ["compile", "-o", str(folder / "plan")]):
            small, large = (
                cost([arguments.anekit, command, str(folder / f"{copies}.mil"), *flags])
                for copies in (1, arguments.copies)
            )
            print(
                f"{command}: {small[0]:.2f} s to {large[0]:.2f} s ({large[0] / small[0]:.1f}x), "
                f"{small[1]:.0f} MB to {large[1]:.0f} MB ({large[1] / small[1]:.1f}x)"
            )


if __name__ == "__main__":
    main()
