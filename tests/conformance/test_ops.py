"""Each op against PyTorch: on the CPU engine, and lowered onto the simulator."""

import numpy as np
import pytest

import oracle
from command import anekit, run
from mil_writer import Program, Weight, tensor_type

generator = np.random.default_rng(0)


def normal(*shape):
    return generator.standard_normal(shape).astype(np.float16)


def weight(*shape):
    return Weight(normal(*shape))


# Odd extents leave rows and vector lanes partly filled.
X = normal(2, 6, 5, 19)
POSITIVE = np.abs(normal(2, 6, 5, 19)) + np.float16(0.25)
ROWS = normal(1, 7, 40)


def case(op, x=X, host=False, **arguments):
    """`host` allows the planner to keep the op off the engine, which has no known form of it."""
    return op, arguments if x is None else {"x": x, **arguments}, host


CASES = [
    *[case(op) for op in ["identity", "abs", "square", "exp", "sin", "cos", "erf", "relu"]],
    *[case(op, 3 * X) for op in ["tanh", "sigmoid", "silu", "gelu"]],
    *[case(op, 3 * X, host=True) for op in ["softplus", "softsign"]],
    *[case("gelu", 3 * X, mode=mode) for mode in ["TANH_APPROXIMATION", "SIGMOID_APPROXIMATION"]],
    *[case(op, POSITIVE) for op in ["sqrt", "rsqrt", "inverse"]],
    *[case(op, POSITIVE, epsilon=0.5) for op in ["rsqrt", "inverse"]],
    case("log", POSITIVE, host=True),
    case("log", POSITIVE, epsilon=0.5, host=True),
    *[
        case(op, y=y)
        for op in ["add", "sub", "mul", "real_div", "maximum", "minimum"]
        for y in [POSITIVE, POSITIVE[:1, :, :1, :1], Weight(POSITIVE[0, 0, 0]), 0.75]
    ],
    case("pow", POSITIVE, y=-0.5),
    case("pow", POSITIVE, y=X, host=True),
    case("pow", y=2.0),
    case("cast", dtype="fp32"),
    case("cast", 10 * X, dtype="int32", host=True),
    case("reshape", shape=[3, -1, 19]),
    case("expand_dims", ROWS, axes=[-2]),
    case("squeeze", normal(1, 6, 1, 19)),
    case("squeeze", normal(1, 6, 1, 19), axes=[2]),
    *[case("transpose", perm=perm) for perm in [[0, 1, 3, 2], [3, 0, 2, 1]]],
    case("slice_by_size", begin=[0, 2, 0, 3], size=[-1, 3, 5, 9]),
    case("slice_by_index", begin=[0, 1, -4, 2], end=[2, 99, -1, 17], stride=[1, 1, 1, 1]),
    case("slice_by_index", begin=[0, 1, -4, 2], end=[2, 99, -1, 17], stride=[1, 2, 1, 3], host=True),
    case(
        "slice_by_index",
        ROWS,
        begin=[0, 3, 30],
        end=[0, 5, 0],
        stride=[1, 1, -2],
        begin_mask=[False, True, False],
        end_mask=[False, False, True],
        squeeze_mask=[True, False, False],
        host=True,
    ),
    case("crop", crop_height=[1, 2], crop_width=[3, 0]),
    case("concat", None, values=(X, normal(2, 3, 5, 19), weight(2, 1, 5, 19)), axis=1),
    case("concat", None, values=(X, POSITIVE), axis=-1),
    case("concat", None, values=(X, POSITIVE), axis=1, interleave=True, host=True),
    case("gather", indices=np.array([[4, 0], [-1, 4]], np.int32), axis=1, host=True),
    case("linear", ROWS, weight=weight(33, 40)),
    case("linear", weight=weight(70, 19), bias=weight(70)),
    case("matmul", y=normal(2, 6, 19, 7)),
    case("matmul", y=normal(2, 6, 7, 5), transpose_x=True, transpose_y=True),
    case("matmul", y=normal(1, 6, 19, 7), host=True),
    case("matmul", ROWS, y=weight(40, 9)),
    case("matmul", ROWS, y=normal(40)),
    case("conv", weight=weight(10, 6, 1, 1)),
    case("conv", weight=weight(4, 6, 3, 3), bias=weight(4), pad_type="same", dilations=[1, 2]),
    case("conv", weight=weight(9, 2, 2, 3), groups=3, strides=[2, 3], pad_type="custom", pad=[1, 0, 2, 1]),
    case("conv", ROWS, weight=weight(7, 1, 5), groups=7),
    *[
        case(op, **arguments)
        for op in ["reduce_sum", "reduce_mean", "reduce_max", "reduce_min"]
        for arguments in [{"axes": [1], "keep_dims": True}, {"axes": [0, -1]}]
    ],
    *[
        case(op, kernel_sizes=[3, 2], strides=[2, 1], host=True, **padding)
        for op in ["max_pool", "avg_pool"]
        for padding in [{}, {"pad_type": "custom", "pad": [1, 1, 1, 1]}]
    ],
    case(
        "avg_pool",
        kernel_sizes=[3, 3],
        strides=[1, 2],
        pad_type="custom",
        pad=[1, 1, 1, 1],
        exclude_padding_from_average=True,
        host=True,
    ),
    case(
        "scatter",
        None,
        data=X,
        indices=np.array([4, 0, 4], np.int32),
        updates=normal(2, 3, 5, 19),
        axis=1,
        mode="add",
        host=True,
    ),
    case(
        "cross_entropy", None, logits=ROWS, targets=np.array([[3, 39, -1, 0, 7, 7, 20]], np.int32), host=True
    ),
    case("linear", ROWS, weight=normal(33, 40), bias=normal(33)),
    case("reduce_sum", POSITIVE),
    case("softmax", 3 * X),
    case("softmax", 3 * X, axis=1),
    case("layer_norm", ROWS + 1, axes=[-1], gamma=weight(40), beta=weight(40), epsilon=0.25),
    case("layer_norm", axes=[1], host=True),
    case("layer_norm", axes=[2, 3], gamma=weight(5, 19)),
    case("rms_norm", ROWS + 1, axes=[-1], gamma=weight(40), epsilon=0.25),
    # The squares of these are past the range of fp16.
    *[case(op, 2000 * ROWS, axes=[-1]) for op in ["layer_norm", "rms_norm"]],
]
each_case = pytest.mark.parametrize(
    ("op", "arguments", "host"), CASES, ids=[f"{index}-{op}" for index, (op, *_) in enumerate(CASES)]
)

# As fractions of the largest result. fp16 rounds by up to 2^-11, which the CPU does once and a lowered op a
# few times. The engine's activation tables are published as up to 0.0034 off for sigmoid, 0.0017 for tanh.
CPU_TOLERANCE = 2**-10
SIM_TOLERANCE = 2**-9
TABLE_TOLERANCE = 2**-8
THROUGH_TABLES = {"sigmoid", "tanh", "silu", "gelu"}


def check(op, arguments, folder, flags, tolerance):
    expected = oracle.evaluate(op, arguments)
    dtype = {"fp32": np.float32, "int32": np.int32}.get(arguments.get("dtype"), np.float16)
    program = Program().op(op, arguments, tensor_type(dtype, expected.shape))
    actual = run(program.save(folder), program.inputs, *flags)["out"]
    assert (actual.dtype, actual.shape) == (dtype, expected.shape)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@each_case
def test_cpu(op, arguments, host, tmp_path):
    check(op, arguments, tmp_path, ["--device", "cpu"], CPU_TOLERANCE)


@each_case
def test_sim(op, arguments, host, tmp_path):
    tolerance = TABLE_TOLERANCE if op in THROUGH_TABLES else SIM_TOLERANCE
    check(op, arguments, tmp_path, ["--device", "sim", "--placement", "engine"], tolerance)
    # An op that fell back to the host would pass without testing its lowering.
    plan = anekit("compile", tmp_path / "model.mil", "-o", tmp_path / "plan", "--placement", "engine")
    assert host or not plan["entries"]["main"]["host_ops"]
