"""Programs that other projects run on real engines, as written, against PyTorch."""

import shutil
from collections import defaultdict

import numpy as np
import pytest

import mil_reader
import oracle
from command import run, shared
from mil_writer import write_blobs

PROGRAMS = sorted(shared("corpus/mil").glob("ane-*.mil"))
assert PROGRAMS
# These programs neither scale their sums nor avoid the activation tables.
TOLERANCE = 0.01


def random_data(function):
    """Inputs and weights that keep activations near 1."""
    generator = np.random.default_rng(0)
    data = {}
    for value in function.values.values():
        if value.op in ("input", "blob"):
            is_kernel = value.op == "blob" and value.shape[0] > 1
            scale = value.shape[1] ** -0.5 if is_kernel else 0.5
            data[value] = (scale * generator.standard_normal(value.shape)).astype(np.float16)
    return data


def interpret(function, data):
    results = dict(data)

    def operand(value):
        return tuple(map(operand, value)) if isinstance(value, tuple) else results[value]

    for value in function.values.values():
        if value.op == "const":
            results[value] = value.content
        elif value not in results:
            results[value] = oracle.evaluate(value.op, {key: operand(x) for key, x in value.content.items()})
    return {name: results[function.values[name]] for name in function.outputs}


@pytest.mark.parametrize("source", PROGRAMS, ids=lambda path: path.stem)
def test_program_runs_as_is(source, tmp_path, figure):
    function = mil_reader.read(source)
    data = random_data(function)
    files = defaultdict(dict)
    for blob in function.made_by("blob").values():
        file, offset = blob.content
        # Two constants may name one blob.
        data[blob] = files[file].setdefault(offset, data[blob])
    for file, arrays in files.items():
        write_blobs(tmp_path / file, arrays)
    program = shutil.copyfile(source, tmp_path / "model.mil")

    inputs = {name: data[value] for name, value in function.made_by("input").items()}
    actual, expected = run(program, inputs, "--as-is", "--device", "sim"), interpret(function, data)
    assert actual.keys() == expected.keys()
    error = np.max([oracle.relative_error(actual[name], expected[name]) for name in expected])
    figure(f"relative error {error:.5f}")
    assert error < TOLERANCE
