"""The node tests of the onnx package, through `anekit run` on the CPU. None may give a wrong result."""

import os
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import onnx
from onnx import TensorProto
from onnx.backend.test.case import node

from command import attempt

PLAIN = {
    getattr(TensorProto, name) for name in ["FLOAT", "FLOAT16", "BOOL", "INT8", "UINT8", "INT32", "INT64"]
}
RANDOM = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}
LEAST_PASSES = 1118


def plain_cases():
    # The expansions of function ops, which we leave out, take most of the time to generate.
    with (
        warnings.catch_warnings(action="ignore"),
        mock.patch.object(node, "function_testcase_helper", return_value=([], 0)),
    ):
        cases = node.collect_testcases(None)
    return [case for case in cases if "_expanded" not in case.name and is_plain(case.model.graph)]


def is_plain(graph):
    return all(port.type.tensor_type.elem_type in PLAIN for port in [*graph.input, *graph.output])


def array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def judge(case, folder, *flags):
    """'passed', 'refused', or what went wrong."""
    graph = case.model.graph
    model, given, written = (folder / f"{case.name}{ending}" for ending in (".onnx", ".npz", "-out.npz"))
    onnx.save(case.model, model)
    for inputs, expected in case.data_sets:
        np.savez(given, **{port.name: array(value) for port, value in zip(graph.input, inputs, strict=True)})
        finished = attempt("run", model, "--input", given, "--output", written, "--threads", 1, *flags)
        if finished.returncode != 0:
            message = finished.stderr.replace(str(model), "")
            is_named = any(each.op_type in message for each in graph.node)
            return "refused" if finished.returncode == 2 and is_named else message
        with np.load(written) as outputs:
            for port, wanted in zip(graph.output, map(array, expected), strict=True):
                actual = outputs[port.name]
                if (actual.dtype, actual.shape) != (wanted.dtype, wanted.shape):
                    return f"{port.name} is {actual.dtype} {actual.shape}, not {wanted.dtype} {wanted.shape}"
                # The expected numbers are one draw of numpy's. Other tests check the distributions.
                if any(each.op_type in RANDOM for each in graph.node):
                    continue
                if not np.allclose(
                    actual, wanted, case.rtol * (wanted.dtype.kind == "f"), case.atol, equal_nan=True
                ):
                    return f"{port.name} is {actual.ravel()[:8]}, not {wanted.ravel()[:8]}"
    return "passed"


def test_node_tests_pass_or_are_refused_by_name(tmp_path, figure):
    cases = plain_cases()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        verdicts = list(pool.map(lambda case: judge(case, tmp_path, "--device", "cpu"), cases))
    counts = Counter(verdicts)
    figure(f"{counts['passed']} of {len(cases)} pass, {counts['refused']} are refused")
    judged = zip(cases, verdicts, strict=True)
    assert {case.name: verdict for case, verdict in judged if verdict not in ("passed", "refused")} == {}
    assert counts["passed"] >= LEAST_PASSES
