"""The op table against coremltools and PyTorch. coremltools builds every case into one package, so the shapes
that it infers and the protobuf that it writes are tested too."""

import re
from pathlib import Path

import coremltools as ct
import numpy as np
import pytest
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Function, Program, types
from coremltools.converters.mil.mil.ops.registry import SSAOpRegistry

import test_ops
from command import run
from op_cases import CASES, Input

TARGET = ct.target.iOS18
# As fractions of the largest result. The engine rounds to fp16 at each op and has activation tables.
TOLERANCES = {"cpu": 2e-6, "sim": 1e-2}


def substituted(value, replace):
    if isinstance(value, list):
        return [substituted(item, replace) for item in value]
    return replace(value) if isinstance(value, Input) else value


def apply(case, replace):
    results = getattr(mb, case.op)(
        **{name: substituted(value, replace) for name, value in case.arguments.items()}
    )
    return list(results) if isinstance(results, list | tuple) else [results]


def expected(case):
    if case.expected is not None:
        return [
            np.asarray(result)
            for result in (case.expected if isinstance(case.expected, list) else [case.expected])
        ]
    with Function({}, opset_version=TARGET):
        return [np.asarray(result.val) for result in apply(case, lambda operand: operand.array.copy())]


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    arrays = {}
    for case in CASES:
        substituted(
            list(case.arguments.values()),
            lambda operand: arrays.setdefault(f"in_{id(operand)}", operand.array),
        )
    # Core ML has no bool ports.
    feeds = {name: array.astype(np.int32) if array.dtype == bool else array for name, array in arrays.items()}
    ports = {
        name: mb.placeholder(array.shape, types.numpy_type_to_builtin_type(array.dtype))
        for name, array in feeds.items()
    }
    with Function(ports, opset_version=TARGET) as function:

        def port(operand):
            given = function.inputs[f"in_{id(operand)}"]
            return mb.cast(x=given, dtype="bool") if operand.array.dtype == bool else given

        def output(result, name):
            return mb.cast(x=result, dtype="fp32" if types.is_float(result.dtype) else "int32", name=name)

        results = [
            (f"out_{index}_{part}", result)
            for index, case in enumerate(CASES)
            for part, result in enumerate(apply(case, port))
        ]
        function.set_outputs([output(result, name) for name, result in results])
    program = Program()
    program.add_function("main", function)
    path = tmp_path_factory.mktemp("ops") / "ops.mlpackage"
    settings = {"pass_pipeline": ct.PassPipeline.EMPTY, "compute_precision": ct.precision.FLOAT32}
    ct.convert(program, minimum_deployment_target=TARGET, skip_model_load=True, **settings).save(str(path))
    return path, feeds


@pytest.fixture(scope="module", params=TOLERANCES)
def results(request, package):
    flags = ["--placement", "engine"] if request.param == "sim" else []
    return run(*package, "--device", request.param, *flags), TOLERANCES[request.param]


@pytest.mark.parametrize("index", range(len(CASES)), ids=lambda index: f"{index}-{CASES[index].op}")
def test_op(index, results):
    outputs, tolerance = results
    for part, wanted in enumerate(expected(CASES[index])):
        actual = outputs[f"out_{index}_{part}"]
        assert actual.shape == wanted.shape
        allowed = tolerance * np.abs(wanted).max() if wanted.dtype.kind == "f" else 0
        np.testing.assert_allclose(actual.astype(np.float64), wanted.astype(np.float64), rtol=0, atol=allowed)


def test_the_manual_lists_tested_ops_under_their_mil_names(figure):
    manual = (Path(__file__).parents[2] / "docs" / "ops.md").read_text()
    listed = set(re.findall(r"^\| `(\w+)`", manual.split("## Table")[1], re.MULTILINE)) | {"const"}
    core = set(SSAOpRegistry.core_ops)
    figure(f"{len(listed & core)} of coremltools' {len(core)} core ops")
    assert f"{len(listed & core)} of the {len(core)}" in manual
    assert all(f"`{op}`" in manual for op in core - listed), "the manual should name what is not supported"
    # test_compression.py and test_core_ml.py have these.
    elsewhere = {op for op in core if op.startswith("constexpr_")} | {"quantize", "dequantize", "const"}
    elsewhere |= {"cond", "while_loop", "read_state"}
    assert listed & core - elsewhere <= {case.op for case in CASES} | {op for op, *_ in test_ops.CASES}
