"""Small ONNX graphs, and their comparison with ONNX Runtime on `cpu` and on the engine."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper, parser

from command import anekit, run

PRODUCTS = {"linear", "matmul", "conv", "conv_transpose", "attention"}
COPIES = {"concat", "slice_by_size", "reshape", "identity"}


def write(path, text, inputs, constants, opset=21):
    """Nodes in ONNX's text syntax, with `ms.` for `com.microsoft.`. Outputs' names start with `y`."""
    graph = parser.parse_graph(f"test () => () {{ {text.replace('ms.', 'com.microsoft.')} }}")
    for name, array in inputs.items():
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        graph.input.append(helper.make_tensor_value_info(name, kind, array.shape))
    for name in (name for node in graph.node for name in node.output if name.startswith("y")):
        graph.output.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None))
    graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
    return path


def session(model, level="ORT_DISABLE_ALL", saved=None):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    if saved:
        options.optimized_model_filepath = str(saved)
    # Which ops this pass rewrites depends on the processor, and a test must save the same file everywhere.
    return onnxruntime.InferenceSession(model, options, disabled_optimizers=["NchwcTransformer"])


def reference(model, inputs):
    loaded = session(model)
    return dict(zip((port.name for port in loaded.get_outputs()), loaded.run(None, inputs), strict=True))


def op_types(model):
    return {node.op_type for node in onnx.load(model).graph.node}


def assert_near(actual, expected, tolerance):
    """The tolerance is a share of each output's largest magnitude."""
    for name, wanted in expected.items():
        allowed = tolerance * np.abs(wanted).max()
        np.testing.assert_allclose(actual[name], wanted, rtol=0, atol=allowed, strict=True, err_msg=name)


def on_cpu(model, inputs):
    return run(model, inputs, "--device", "cpu")


def compiled(model, inputs, chip, *flags):
    """The folder of a plan, and what `compile` says of its entry."""
    samples, folder = model.with_name("samples.npz"), model.with_name(f"{model.stem}-{chip}")
    np.savez(samples, **inputs)
    flags = ["--input", samples, "--chip", chip, "--placement", "engine", *flags]
    return folder, anekit("compile", model, "-o", folder, *flags)["entries"]["main"]


def on_engine(model, inputs, chip="m1", only_edges_on_host=False):
    """The outputs on `sim`, with every product on the engine, and the text of the programs."""
    folder, entry = compiled(model, inputs, chip)
    assert entry["dispatches"] > 0 and not [op for op in entry["host_ops"] if op["op"] in PRODUCTS], entry
    if only_edges_on_host:
        assert entry["dispatches"] == 1 and {op["op"] for op in entry["host_ops"]} <= COPIES, entry
    outputs = run(folder, inputs, "--device", "sim", "--chip", chip, "--guard", "off")
    return outputs, "".join(path.read_text() for path in folder.rglob("model.mil"))
