"""What ONNX's node tests leave out, against ONNX Runtime: older opsets, constant weights, whole graphs."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper, parser

from command import anekit, attempt, run

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def codes(dtype, *shape):
    return RANDOM.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def floats(*numbers):
    return np.array(numbers, np.float32)


def case(opset, text, x, /, **constants):
    """Nodes in ONNX's text syntax, from the input `x` to the float outputs whose names start with `y`."""
    return pytest.param(opset, text, x, constants, id=f"{opset}: {' '.join(text.split())[:90]}")


IMAGE = normal(1, 4, 7, 6)
SEQUENCE = {"x": normal(5, 2, 3), "lengths": np.array([5, 3], np.int32)}
RESIZE = 'y = Resize <mode="{}", coordinate_transformation_mode="{}"> (x, , s)'
CASES = [
    case(13, "y = LRN <size=21, alpha=0.5> (x)", IMAGE),
    case(11, "y = LogSoftmax (x)  y2 = Hardmax <axis=2> (x)  y3 = Softmax <axis=-3> (x)", IMAGE),
    case(9, "t = Slice <starts=[1], ends=[99], axes=[2]> (x)  y = Clip <min=0.1> (t)", IMAGE),
    case(9, 'y = Pad <pads=[0,0,1,-1,0,0,2,3], mode="reflect"> (x)', IMAGE),
    case(11, "y, y2 = Split <axis=1, split=[1,3]> (x)  y3 = ReduceSum <axes=[-1], keepdims=0> (x)", IMAGE),
    case(13, "y = Slice (x, a, b, c, c)", IMAGE, a=np.array([-2]), b=np.array([-(2**63)]), c=np.array([-1])),
    case(10, 'y = Resize (x, s)  y2 = Resize <mode="linear"> (x, s)', IMAGE, s=floats(1, 1, 0.6, 1.5)),
    *(
        case(13, RESIZE.format(mode, mapping), IMAGE, s=floats(1, 1, *scales))
        for mode in ("nearest", "linear")
        for mapping in ("half_pixel", "align_corners", "asymmetric")
        for scales in ((2, 3), (2, 1), (3, 0.5))
    ),
    case(13, "y = Conv <group=2, dilations=[2,1], pads=[1,0,2,1]> (x, w)", IMAGE, w=normal(6, 2, 3, 2)),
    case(13, 'y = Conv <auto_pad="SAME_LOWER", strides=[2]> (x, w)', normal(2, 3, 9), w=normal(4, 3, 4)),
    case(13, "y = Conv <pads=[1,0,1,1,0,0]> (x, w)", normal(1, 2, 4, 5, 3), w=normal(3, 2, 3, 2, 2)),
    case(
        13,
        "y = ConvTranspose <group=2, strides=[2,3], pads=[1,0,1,0], output_padding=[1,2]> (x, w, b)",
        IMAGE,
        w=normal(4, 3, 3, 2),
        b=normal(6),
    ),
    case(13, 'y = ConvTranspose <auto_pad="SAME_UPPER", strides=[2,2]> (x, w)', IMAGE, w=normal(4, 1, 3, 3)),
    case(19, "y = AveragePool <kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1> (x)", IMAGE),
    case(13, "y = MaxPool <kernel_shape=[3,2], strides=[3,4], ceil_mode=1> (x)", IMAGE),
    case(
        13,
        "y = Gemm <alpha=2.0, beta=0.5> (x, w, b)  y2 = Gemm (x, w, b)",
        normal(3, 4),
        w=normal(4, 5),
        b=normal(5),
    ),
    *(case(13, "y = Det (x)", x) for x in (normal(1, 1), normal(2, 3, 7, 7), np.ones((2, 4, 4), np.float32))),
    case(13, "y = MatMul (x, w)  y2 = MatMul (v, w)", IMAGE, w=normal(6, 5), v=normal(6)),
    case(13, 'y = Einsum <equation="...ij,jk,kk->...ki"> (x, a, b)', IMAGE, a=normal(6, 3), b=normal(3, 3)),
    case(13, 'y = Einsum <equation="bchw,wc"> (x, a)', IMAGE, a=normal(6, 4)),
    case(
        14,
        'y, y2, y3 = LSTM <hidden_size=4, direction="bidirectional", clip=0.9> (x, w, r, b, n, h, h, p)',
        SEQUENCE["x"],
        n=SEQUENCE["lengths"],
        w=normal(2, 16, 3),
        r=normal(2, 16, 4),
        b=normal(2, 32),
        h=normal(2, 2, 4),
        p=normal(2, 12),
    ),
    *(
        case(
            14,
            f'y, y2 = GRU <hidden_size=4, direction="reverse", linear_before_reset={flag}> (x, w, r, b, n)',
            SEQUENCE["x"],
            n=SEQUENCE["lengths"],
            w=normal(1, 12, 3),
            r=normal(1, 12, 4),
            b=normal(1, 24),
        )
        for flag in (0, 1)
    ),
    case(
        13,
        "q = QuantizeLinear (x, s, z)  d = DequantizeLinear (q, s, z)  k = DequantizeLinear <axis=0> (w, ws)"
        "  y = Conv (d, k)  m = DequantizeLinear <axis=1> (v, ws)  y2 = MatMul (d, m)",
        IMAGE,
        s=np.float32(0.03),
        z=np.uint8(120),
        w=codes(np.int8, 2, 4, 3, 3),
        v=codes(np.int8, 6, 2),
        ws=floats(0.01, 0.002),
    ),
    case(
        13,
        "q, s, z = DynamicQuantizeLinear (x)  p = MatMulInteger (q, w, z)"
        "  f = Cast <to=1> (p)  y = Mul (f, s)",
        normal(2, 3, 700),
        w=codes(np.uint8, 700, 5),
    ),
    case(
        13,
        "parts = SplitToSequence <axis=1, keepdims=0> (x)  fewer = SequenceErase (parts, i)"
        "  y = ConcatFromSequence <axis=-1, new_axis=1> (fewer)  y2 = SequenceAt (parts, i)",
        IMAGE,
        i=np.int64(-2),
    ),
    case(
        13,
        "m = ReduceMean <keepdims=0> (x)  c = Greater (m, zero)"
        "  y = If (c) <then_branch = a () => (float[?,?] t) { t = Relu (x) },"
        "              else_branch = b () => (float[?,?] e) { e = Neg (x) }>",
        normal(100, 100),
        zero=np.float32(0),
    ),
]


def save(path, opset, text, x, constants):
    graph = parser.parse_graph(f"test (float{list(x.shape)} x) => () {{ {text} }}")
    names = [name for node in graph.node for name in node.output if name.startswith("y")]
    graph.output.extend(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names)
    graph.initializer.extend(
        numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9), path)
    return path


def assert_agrees(model, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    outputs = run(model, inputs, "--device", "cpu")
    for port, expected in zip(session.get_outputs(), session.run(None, inputs), strict=True):
        np.testing.assert_allclose(outputs[port.name], expected, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize(("opset", "text", "x", "constants"), CASES)
def test_a_graph_agrees_with_onnx_runtime(tmp_path, opset, text, x, constants):
    assert_agrees(save(tmp_path / "model.onnx", opset, text, x, constants), {"x": x})


def test_functions_are_inlined_with_their_attributes(tmp_path):
    text = """
        <ir_version: 9, opset_import: ["": 17, "local": 1]>
        test (float[batch, 3] x) => (float[batch, 3] y) { t = local.leak <slope=0.5> (x)  y = local.leak (t) }
        <domain: "local", opset_import: ["": 17]>
        leak <slope: float = 0.25> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }
    """
    onnx.save(parser.parse_model(text), tmp_path / "model.onnx")
    outputs = run(tmp_path / "model.onnx", {"x": floats(-8, 0, 8)[None]}, "--device", "cpu")
    assert outputs["y"].tolist() == [[-1, 0, 8]]


def test_a_global_average_pool_of_14_by_14_stays_on_the_engine(tmp_path):
    x, text = normal(1, 64, 14, 14), "t = Conv (x, w)  y = GlobalAveragePool (t)"
    model = save(tmp_path / "model.onnx", 17, text, x, {"w": normal(64, 64, 1, 1)})
    for chip in ("m1", "m4"):
        entry = anekit("compile", model, "-o", tmp_path / chip, "--chip", chip, "--placement", "engine")[
            "entries"
        ]
        assert (entry["main"]["dispatches"], entry["main"]["host_ops"]) == (1, [])


@pytest.mark.parametrize("chip", ["m1", "m4"])
@pytest.mark.parametrize("shape", [(1, 1), (2, 2), (70, 2, 2), (2, 5, 3, 3), (5, 4, 4)], ids=str)
def test_a_small_determinant_runs_on_the_engine(tmp_path, chip, shape):
    x = 4 * normal(*shape)
    model = save(tmp_path / "model.onnx", 13, "y = Det (x)", x, {})
    flags = ["--chip", chip, "--placement", "engine"]
    entry = anekit("compile", model, "-o", tmp_path / "plan", *flags)["entries"]["main"]
    assert (entry["dispatches"], len(entry["host_ops"])) == ((1, 0) if shape[-1] <= 3 else (0, 1))

    (expected,) = onnxruntime.InferenceSession(model).run(None, {"x": x})
    actual = run(model, {"x": x}, "--device", "sim", *flags)["y"]
    # Terms cancel, so the error follows the largest that a term can be.
    largest_term = np.abs(x).max(axis=-1).prod(axis=-1)
    assert actual.shape == expected.shape and np.all(np.abs(actual - expected) <= 0.01 * largest_term)


def save_graph(path, text, **constants):
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in constants.items())
    onnx.save(model, path)
    return path


def test_what_would_unroll_too_far_is_refused(tmp_path):
    response = "g (float[1,8,64,64] x) => (float[1,8,64,64] y) { y = LRN <size=100000> (x) }"
    recurrent = "g (float[16385,1,1] x) => (float[?,?,?,?] y) { y = LSTM <hidden_size=1> (x, w, w) }"
    for text, limit in [(response, 1024), (recurrent, 16384)]:
        finished = attempt(
            "compile", save_graph(tmp_path / "m.onnx", text, w=normal(1, 4, 1)), "-o", tmp_path / "out"
        )
        assert finished.returncode == 2 and f"the limit is {limit}" in finished.stderr, finished.stderr


def test_external_data_in_the_hubs_shared_blobs(tmp_path):
    snapshot = tmp_path / "models--owner--name/snapshots/commit/onnx"
    for folder in [snapshot, tmp_path / "models--owner--name/blobs", tmp_path / "blobs/ab"]:
        folder.mkdir(parents=True)
    x, w = normal(1, 64), normal(64, 8)
    path = save_graph(snapshot / "m.onnx", "g (float[1,64] x) => (float[1,8] y) { y = MatMul (x, w) }", w=w)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="data")
    shared = (snapshot / "data").rename(tmp_path / "blobs/ab/abcd")
    (tmp_path / "models--owner--name/blobs/etag").symlink_to("../../blobs/ab/abcd")
    (snapshot / "data").symlink_to("../../../blobs/etag")
    np.testing.assert_allclose(run(path, {"x": x}, "--device", "cpu")["y"], x @ w, atol=1e-4)

    finished = attempt("run", path, "--input", snapshot / "inputs.npz", "--device", "cpu", "-o", shared)
    assert finished.returncode == 2 and shared.read_bytes() == w.tobytes()


def test_names_cannot_steer_the_terminal(tmp_path):
    name = "a\x1b]0;title\x07\x9b2J\u202e"
    ports = [helper.make_tensor_value_info(port, onnx.TensorProto.FLOAT, [1, 8]) for port in ("x", name)]
    graph = helper.make_graph([helper.make_node("Relu", ["x"], [name], name)], name, ports[:1], ports[1:])
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]), path := tmp_path / "m.onnx"
    )
    np.savez(inputs := tmp_path / "x.npz", x=normal(1, 8))
    running = ["run", "--input", inputs, "--device", "cpu", "--profile"]
    others = [["inspect"], ["inspect", "--print"], ["check"], ["estimate"], ["verify"]]
    for words in [running, [*running, "--json"], ["compile", "-o", tmp_path / "out"], *others]:
        finished = attempt(*words, path)
        printed = finished.stdout + finished.stderr
        assert finished.returncode == 0 and not set(printed) & set("\x1b\x07\x9b\u202e"), (words, printed)
    assert "a\\u001b]0;title" in attempt(*running, path).stdout
    assert list(anekit(*running, path)["outputs"]) == [name]
