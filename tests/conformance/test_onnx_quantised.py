"""Files from ONNX Runtime's quantiser, and the ops that it writes, against ONNX Runtime.

Weights have seven bits where ONNX Runtime multiplies integers, since its sums saturate on some processors.
"""

import ml_dtypes
import numpy as np
import pytest
from onnx_graphs import assert_near, on_cpu, on_engine, op_types, reference, session, write
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from command import attempt

RANDOM = np.random.default_rng(0)
INT8_WEIGHT = "constexpr_affine_dequantize"


def normal(*shape, scale=1.0):
    return (scale * RANDOM.standard_normal(shape)).astype(np.float32)


def scales(*shape):
    return RANDOM.uniform(0.01, 0.03, shape).astype(np.float32)


def codes(dtype, *shape):
    low, high = ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max
    return RANDOM.integers(low, high, shape, endpoint=True).astype(dtype)


def case(text, inputs, **constants):
    return pytest.param(text, inputs, constants, id=" ".join(text.split())[:110])


X = normal(2, 5, 64)
IMAGE = normal(1, 4, 8, 8)
TOKENS = RANDOM.integers(0, 9, (2, 5), np.int32)
LAYERS = case(
    "e = Gather (table, i)  s = Add (x, e)  p = MatMul (s, w)  y = Add (p, b)  y2 = MatMul (s, v)",
    {"x": X, "i": TOKENS},
    table=normal(9, 64),
    w=normal(64, 24) + 0.5,
    v=normal(64, 8),
    b=normal(24),
)
CONVS = case(
    "y = Conv <pads=[1,1,1,1], strides=[2,1]> (x, w, b)  y2 = Conv <group=4> (x, d)",
    {"x": IMAGE},
    w=normal(6, 4, 3, 3) + 0.5,
    d=normal(4, 1, 3, 3),
    b=normal(6),
)
BERT = case(
    "e, n = ms.EmbedLayerNormalization (i, s, words, places, kinds, g, h, m)"
    "  y = ms.Attention <num_heads=4> (e, w, b, n)",
    {"i": TOKENS, "s": TOKENS % 2, "m": np.array([[1] * 5, [1, 1, 1, 0, 0]], np.int32)},
    words=normal(9, 64),
    places=normal(8, 64),
    kinds=normal(2, 64),
    g=normal(64),
    h=normal(64),
    w=normal(64, 192, scale=0.05),
    b=normal(192),
)
LSTM = case(
    'y, y2 = LSTM <hidden_size=8, direction="bidirectional"> (x, w, r, b)',
    {"x": normal(4, 1, 16)},
    w=normal(2, 32, 16, scale=0.3),
    r=normal(2, 32, 8, scale=0.3),
    b=normal(2, 64, scale=0.3),
)


def dynamic(folder, text, inputs, constants, **settings):
    options = {"DefaultTensorType": 1, "MatMulConstBOnly": settings.pop("weights_only", True)}
    model = write(folder / "float.onnx", text, inputs, constants)
    quantization.quantize_dynamic(
        model, folder / "model.onnx", reduce_range=True, extra_options=options, **settings
    )
    return folder / "model.onnx"


@pytest.mark.parametrize(
    ("kind", "per_channel"), [("QInt8", False), ("QInt8", True), ("QUInt8", False), ("QUInt8", True)]
)
@pytest.mark.parametrize(("text", "inputs", "constants"), [LAYERS, CONVS, BERT, LSTM])
def test_a_dynamically_quantised_file_agrees(tmp_path, text, inputs, constants, kind, per_channel):
    model = dynamic(tmp_path, text, inputs, constants, weight_type=QuantType[kind], per_channel=per_channel)
    assert op_types(model) & {"MatMulInteger", "ConvInteger", "QAttention", "DynamicQuantizeLSTM"}
    expected = reference(model, inputs)
    assert_near(on_cpu(model, inputs), expected, 1e-4)
    # The engine does not round activations, which is all but the whole difference.
    outputs, programs = on_engine(model, inputs)
    assert_near(outputs, expected, 0.03)
    assert kind == "QUInt8" or INT8_WEIGHT in programs


def test_a_dynamically_quantised_product_of_two_activations_agrees(tmp_path):
    inputs = {"x": X, "z": normal(2, 64, 7)}
    model = dynamic(tmp_path, "y = MatMul (x, z)", inputs, {}, weights_only=False)
    assert "MatMulInteger" in op_types(model)
    assert_near(on_cpu(model, inputs), reference(model, inputs), 1e-5)
    assert_near(on_engine(model, inputs)[0], reference(model, inputs), 0.03)


def test_a_dynamically_quantised_file_agrees_once_it_is_optimised(tmp_path):
    text, inputs, constants = LAYERS.values
    model = dynamic(tmp_path, text + "  y3 = MatMul (x, w)", inputs, constants)
    session(model, "ORT_ENABLE_EXTENDED", saved := tmp_path / "saved.onnx")
    assert {"DynamicQuantizeMatMul", "MatMulIntegerToFloat"} <= op_types(saved)
    assert_near(on_cpu(saved, inputs), reference(saved, inputs), 1e-5)
    assert_near(on_engine(saved, inputs)[0], reference(saved, inputs), 0.03)


class Samples(quantization.CalibrationDataReader):
    def __init__(self, inputs):
        self.left = [inputs]

    def get_next(self):
        return self.left.pop() if self.left else None


NETWORK = """
    c = Conv <pads=[1,1,1,1]> (x, w, b)  l = LeakyRelu <alpha=0.2> (c)  s = Sigmoid (c)  m = Mul (l, s)
    a = Add (m, x)  j = Concat <axis=1> (a, l)  t = MaxPool <kernel_shape=[2,2]> (j)
    y = AveragePool <kernel_shape=[2,2], strides=[2,2]> (t)  g = GlobalAveragePool (j)  f = Flatten (g)
    y2 = Gemm <transB=1> (f, v, b)  p = MatMul (x, u)  y3 = Softmax (p)  y4 = Where (even, l, c)
"""
WINDOWED = ["Conv", "AveragePool", "GlobalAveragePool"]
OTHERS = ["MatMul", "Add", "Mul", "Sigmoid", "LeakyRelu", "Softmax", "Concat", "Where"]
OPERATORS = {"QGemm"} | {f"QLinear{name}" for name in WINDOWED + OTHERS}


@pytest.mark.parametrize(
    ("form", "kind", "per_channel", "level"),
    [
        ("QDQ", "QInt8", True, None),
        ("QDQ", "QUInt8", False, None),
        ("QOperator", "QUInt8", True, None),
        ("QOperator", "QInt8", False, None),
        ("QOperator", "QUInt8", False, "ORT_ENABLE_ALL"),
    ],
)
def test_a_statically_quantised_file_agrees(tmp_path, form, kind, per_channel, level):
    inputs = {"x": IMAGE}
    constants = {
        "w": normal(4, 4, 3, 3, scale=0.2),
        "b": normal(4),
        "v": normal(4, 8),
        "u": normal(8, 5, scale=0.3),
    }
    source = write(tmp_path / "float.onnx", NETWORK, inputs, constants | {"even": np.arange(8) % 2 == 0})
    model = tmp_path / "model.onnx"
    quantization.quantize_static(
        source,
        model,
        Samples(inputs),
        QuantFormat[form],
        per_channel=per_channel,
        reduce_range=True,
        activation_type=QuantType[kind],
        extra_options={"ForceQuantizeNoInputCheck": True},
    )
    assert form == "QDQ" or op_types(model) >= OPERATORS
    if level:
        session(model, level, tmp_path / "saved.onnx")
        model = tmp_path / "saved.onnx"
    expected = reference(model, inputs)
    # A number at the edge of a step may go either way, and there are 255 steps.
    assert_near(on_cpu(model, inputs), expected, 2.5 / 255)
    outputs, programs = on_engine(model, inputs, "m4")
    assert_near(outputs, expected, 8 / 255)
    assert INT8_WEIGHT in programs


def n_bits(bits, block, depth, zeros=None, accuracy=0):
    blocks = -(-depth // block)
    constants = {
        "w": codes(np.uint8, 24, blocks, block * bits // 8),
        "s": scales(24, blocks),
        "b": normal(24),
    }
    if zeros == "packed":
        constants["z"] = codes(np.uint8, 24, -(-blocks * bits // 8))
    if zeros == "floats":
        constants["z"] = 8 + normal(24, blocks)
    settings = f"bits={bits}, block_size={block}, K={depth}, N=24, accuracy_level={accuracy}"
    text = f"y = ms.MatMulNBits <{settings}> (x, w, s, {'z' if zeros else ''}, , b)"
    return case(text, {"x": normal(2, 5, depth)}, **constants)


def gathered(settings, table, **constants):
    text = f"e = ms.GatherBlockQuantized <{settings}> (t, i, {', '.join(constants)})  y = MatMul (e, w)"
    return case(text, {"i": TOKENS}, t=table, w=normal(64, 8), **constants)


LOW_BITS = [
    n_bits(4, 32, 96),
    n_bits(4, 32, 96, "packed"),
    n_bits(4, 64, 96, "floats"),
    n_bits(4, 16, 40, "packed"),
    n_bits(8, 32, 64),
    n_bits(8, 128, 256, "packed"),
    n_bits(2, 32, 64),
    case(
        "d = DequantizeLinear <axis=0, block_size=32> (w, s, z)  y = MatMul (x, d)",
        {"x": X},
        w=codes(ml_dtypes.uint4, 64, 24),
        s=scales(2, 24),
        z=codes(ml_dtypes.uint4, 2, 24),
    ),
    gathered("block_size=32", codes(ml_dtypes.int4, 9, 64), s=scales(9, 2)),
    gathered("block_size=16", codes(ml_dtypes.uint4, 9, 64), s=scales(9, 4), z=codes(ml_dtypes.uint4, 9, 4)),
    gathered("block_size=32", codes(np.uint8, 9, 32), s=scales(9, 2)),
    gathered("block_size=128", codes(np.uint8, 9, 32), s=scales(9, 1), z=codes(np.uint8, 9, 1)),
    gathered("block_size=32, bits=8", codes(np.uint8, 9, 64), s=scales(9, 2), z=codes(np.uint8, 9, 2)),
    *(
        case(
            f"y = ms.MatMulBnb4 <K=64, N=24, block_size=32, quant_type={kind}> (x, w, s)",
            {"x": X},
            w=codes(np.uint8, 768),
            s=scales(48),
        )
        for kind in (0, 1)
    ),
    *(
        case(
            f"d = ms.DequantizeLinear <axis={axis}> (t, s, z)  e = Gather (d, i)  y = MatMul (e, w)",
            {"i": TOKENS},
            t=codes(np.uint8, 9, 64),
            s=scales(count),
            z=codes(np.uint8, count),
            w=normal(64, 8),
        )
        for axis, count in enumerate((9, 64))
    ),
]


@pytest.mark.parametrize(("text", "inputs", "constants"), LOW_BITS)
def test_weights_of_few_bits_agree(tmp_path, text, inputs, constants):
    model = write(tmp_path / "model.onnx", text, inputs, constants)
    expected = reference(model, inputs)
    # Scales by block are held as fp16.
    assert_near(on_cpu(model, inputs), expected, 1e-3)
    outputs, programs = on_engine(model, inputs)
    assert_near(outputs, expected, 0.005)
    assert programs.count(" conv(") == 1


COARSE = [
    n_bits(4, 32, 96, accuracy=4),
    n_bits(4, 64, 96, "packed", accuracy=4),
    n_bits(8, 32, 64, accuracy=4),
    n_bits(8, 128, 256, "packed", accuracy=4),
    n_bits(2, 32, 64, accuracy=4),
]


@pytest.mark.parametrize(("text", "inputs", "constants"), COARSE)
def test_activations_are_rounded_if_the_accuracy_level_allows(tmp_path, text, inputs, constants):
    exact = write(tmp_path / "exact.onnx", text.replace("level=4", "level=0"), inputs, constants)
    expected = reference(exact, inputs)
    model = write(tmp_path / "model.onnx", text, inputs, constants)
    # `cpu` rounds the activations to 8 bits.
    assert_near(on_cpu(model, inputs), expected, 0.015)
    assert_near(on_engine(model, inputs)[0], expected, 0.005)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            "y = ms.MatMulNBits <block_size=32, K=64, N=4> (x, w, s, , s)",
            "the input `g_idx` is not supported",
        ),
        (
            "y = ms.MatMulNBits <bits=3, block_size=32, K=64, N=4> (x, w, s)",
            "`bits` must be 2, 4 or 8, not 3",
        ),
        (
            "y = ms.MatMulNBits <block_size=32, K=64, N=5> (x, w, s)",
            "`B` is uint8 [4, 2, 16], which does not hold",
        ),
        ("y = ms.MatMulNBits <block_size=16, K=64, N=4> (x, w, s)", "`scales` must be [4, 4], not [4, 2]"),
        ("y = DequantizeLinear <axis=2, block_size=4> (w, s)", "must be one number or [4, 2, 4], not [4, 2]"),
    ],
)
def test_a_malformed_weight_is_refused_with_its_cause(tmp_path, text, cause):
    constants = {"w": codes(np.uint8, 4, 2, 16), "s": scales(4, 2)}
    finished = attempt("check", write(tmp_path / "model.onnx", text, {"x": X}, constants))
    assert finished.returncode != 0 and cause in finished.stderr, finished.stderr
