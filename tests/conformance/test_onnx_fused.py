"""The fused ops that ONNX Runtime's optimisers write, against ONNX Runtime."""

import numpy as np
import pytest
from onnx_graphs import assert_near, on_cpu, on_engine, op_types, reference, session, write

from command import attempt

RANDOM = np.random.default_rng(0)


def normal(*shape, scale=1.0):
    return (scale * RANDOM.standard_normal(shape)).astype(np.float32)


def ints(*numbers):
    return np.array(numbers, np.int32)


def case(text, inputs, **constants):
    return pytest.param(text, inputs, constants, id=" ".join(text.split())[:110])


X = normal(2, 5, 32)
PADDING = ints([1, 1, 1, 1, 1], [1, 1, 1, 0, 0])
QKV = {"w": normal(32, 96, scale=0.2), "b": normal(96)}
APART = {"q": X, "k": normal(2, 5, 32), "v": normal(2, 5, 32)}
GROUPED = {"q": X, "k": normal(2, 5, 16), "v": normal(2, 5, 16)}
ANGLES = np.arange(16, dtype=np.float32)[:, None] * 0.5 ** np.arange(8, dtype=np.float32)
TABLES = {"cos": np.cos(ANGLES), "sin": np.sin(ANGLES)}
GQA = "y, y2, y3 = ms.GroupQueryAttention <num_heads=2, kv_num_heads=1{}> ({})"
NORM = {"g": normal(32), "h": normal(32)}


def cache(slots):
    return {"pk": normal(2, 1, slots, 16), "pv": normal(2, 1, slots, 16)}


def one_item(inputs):
    return {name: array[:1] for name, array in inputs.items()}


STEP = {name: array[:, :1] for name, array in GROUPED.items()}
ATTENTIONS = [
    *(
        case("y = ms.Attention <num_heads=4> (x, w, b, m)", {"x": X, "m": mask}, **QKV)
        for mask in (PADDING, ints(5, 2), ints(5, 4, 1, 2), np.tril(np.ones((2, 5, 5), np.int32)))
    ),
    case(
        "y = ms.Attention <num_heads=2, qkv_hidden_sizes=[24,24,48], scale=0.1, mask_filter_value=-2.0>"
        " (x, w, b, m, , a)",
        {"x": X, "m": PADDING, "a": normal(1, 2, 5, 5)},
        **QKV,
    ),
    case(
        "y, y2 = ms.Attention <num_heads=4, unidirectional=1> (x, w, b, , p)",
        {"x": X, "p": normal(2, 2, 4, 3, 8)},
        **QKV,
    ),
    case("y = ms.MultiHeadAttention <num_heads=4> (q, k, v, b, m)", APART | {"m": PADDING}, b=QKV["b"]),
    case(
        "y, y2, y3 = ms.MultiHeadAttention <num_heads=4, unidirectional=1> (q, k, v, , , a, pk, pv)",
        APART | {"a": normal(2, 1, 5, 8), "pk": normal(2, 4, 3, 8), "pv": normal(2, 4, 3, 8)},
    ),
    case(
        "y = ms.MultiHeadAttention <num_heads=4> (q, k, v, b)",
        {"q": X, "k": normal(2, 4, 7, 8), "v": normal(2, 4, 7, 8)},
        b=QKV["b"],
    ),
    case(
        GQA.format(", do_rotary=1", "q, k, v, pk, pv, n, t, cos, sin"),
        GROUPED | cache(0) | {"n": ints(4, 4)},
        t=np.int32(5),
        **TABLES,
    ),
    case(
        GQA.format(", do_rotary=1, rotary_interleaved=1", "q, k, v, pk, pv, n, t, cos, sin"),
        STEP | cache(6) | {"n": ints(6, 3)},
        t=np.int32(7),
        **TABLES,
    ),
    case(
        GQA.format(", local_window_size=3, scale=0.3", "q, , , pk, pv, n, t"),
        one_item({"q": normal(2, 5, 64), "n": ints(8)} | cache(4)),
        t=np.int32(9),
    ),
    case(
        GQA.format(", do_rotary=1", "q, k, v, pk, pv, n, t, cos, sin, p, a, s"),
        STEP | cache(6) | {"n": ints(6, 6), "p": np.array([[9], [2]]), "a": normal(1, 2, 1, 7)},
        t=np.int32(7),
        s=normal(2),
        **TABLES,
    ),
    case(GQA.format(", smooth_softmax=1", "q, k, v, , , n, t"), GROUPED | {"n": ints(4, 4)}, t=np.int32(5)),
]
IMAGE = normal(1, 4, 7, 6)
KERNEL = {"w": normal(4, 4, 3, 3), "b": normal(4)}
OTHERS = [
    case(GQA.format(", softcap=1.5", "q, k, v, , , n, t"), GROUPED | {"n": ints(4, 4)}, t=np.int32(5)),
    case("y = ms.RotaryEmbedding (x, p, cos, sin)", {"x": X, "p": np.array([3])}, **TABLES),
    case(
        "y = ms.RotaryEmbedding <interleaved=1, num_heads=2, rotary_embedding_dim=16> (x, p, cos, sin)",
        {"x": normal(2, 2, 5, 24), "p": RANDOM.integers(0, 16, (2, 5))},
        **TABLES,
    ),
    case(
        'y, "", "", y2 = ms.SkipLayerNormalization (x, s, g, h, b)',
        {"x": X, "s": normal(5, 32)},
        b=normal(32),
        **NORM,
    ),
    case(
        'y, "", "", y2 = ms.SkipSimplifiedLayerNormalization <epsilon=0.1> (x, s, g, h)',
        {"x": X, "s": normal(2, 5, 32)},
        **NORM,
    ),
    case(
        "y, n, y2 = ms.EmbedLayerNormalization (i, s, words, places, kinds, g, h, m)  y3 = Cast <to=1> (n)",
        {"i": RANDOM.integers(0, 9, (2, 5), np.int32), "s": 1 - PADDING, "m": PADDING},
        words=normal(9, 32),
        places=normal(8, 32),
        kinds=normal(2, 32),
        **NORM,
    ),
    case(
        "y = ms.FusedMatMul <transB=1, alpha=0.5> (x, w)  y2 = ms.FusedMatMul <transA=1> (x, x)"
        "  y3 = ms.FusedMatMul <transBatchA=1, transBatchB=1, transB=1> (x, x)",
        {"x": X},
        w=normal(7, 32),
    ),
    case(
        'y = ms.FusedGemm <transB=1, activation="LeakyRelu", activation_alpha=0.2> (x, w, b)',
        {"x": X[0]},
        w=normal(7, 32),
        b=normal(7),
    ),
    case('y = ms.FusedConv <pads=[1,1,1,1], activation="Relu"> (x, w, b, x)', {"x": IMAGE}, **KERNEL),
    case(
        'y = ms.FusedConv <activation="Clip", activation_params=[-1.0, 6.0]> (x, w, b)'
        '  y2 = ms.FusedConv <activation="HardSigmoid", activation_params=[0.1, 0.4]> (x, w, b)',
        {"x": IMAGE},
        **KERNEL,
    ),
]


@pytest.mark.parametrize(("text", "inputs", "constants"), ATTENTIONS + OTHERS)
def test_a_fused_op_agrees_with_onnx_runtime(tmp_path, text, inputs, constants):
    model = write(tmp_path / "model.onnx", text, inputs, constants)
    expected = reference(model, inputs)
    assert_near(on_cpu(model, inputs), expected, 1e-5)
    assert_near(on_engine(model, inputs)[0], expected, 0.01)


@pytest.mark.parametrize(("text", "inputs", "constants"), ATTENTIONS[::3])
def test_an_attention_stays_one_op(tmp_path, text, inputs, constants):
    model = write(tmp_path / "model.onnx", text, inputs, constants)
    np.savez(tmp_path / "inputs.npz", **inputs)
    profile = attempt("run", model, "--input", tmp_path / "inputs.npz", "--device", "cpu", "--profile").stderr
    assert "attention" in profile and "softmax" not in profile, profile


@pytest.mark.parametrize("level", ["ORT_ENABLE_BASIC", "ORT_ENABLE_EXTENDED"])
def test_a_file_that_a_session_saved_runs(tmp_path, level):
    text = """
        c = Conv (x, w, b)  r = Relu (c)  f = Flatten (r)  p = Gemm (f, m)  t = Tanh (p)
        u = Transpose (t)  o = MatMul (u, t)  y = Mul (o, half)
    """
    inputs = {"x": IMAGE}
    constants = KERNEL | {"m": normal(80, 6, scale=0.02), "half": np.float32(0.5)}
    model, saved = write(tmp_path / "model.onnx", text, inputs, constants), tmp_path / "saved.onnx"
    session(model, level, saved)
    assert level == "ORT_ENABLE_BASIC" or {"FusedConv", "FusedGemm", "FusedMatMul"} <= op_types(saved)
    assert_near(on_cpu(saved, inputs), reference(model, inputs), 1e-5)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("y = ms.nchwc.ReorderInput (x)", "save it again at the level ORT_ENABLE_EXTENDED"),
        ("y = ms.Attention <num_heads=4, do_rotary=1> (x, w, b)", "`do_rotary` = 1 is not supported"),
        ("y = ms.Attention <num_heads=5> (x, w, b)", "32 channels do not split into 5 heads"),
        ("y = ms.Attention <num_heads=4> (x, w, b, three)", "a mask of [3] is not supported"),
        ("y = ms.MultiHeadAttention <num_heads=4> (x, x, x, , , , , , three)", "`past_sequence_length`"),
        (GQA.format(', k_quant_type="PER_TENSOR"', "x, x, x, , , n, t"), "`k_quant_type`"),
        (GQA.format("", "x, , , , , n, t, , , , , , , , b, b"), "`q_norm_weight`"),
        (GQA.format("", "x, , , , , n, t"), "`total_sequence_length` is 9"),
        ('y = ms.FusedGemm <activation="Mish", transB=1> (w, w)', 'the activation "Mish"'),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, text, cause):
    constants = QKV | {"three": ints(1, 2, 3), "n": ints(4, 4), "t": np.int32(9)}
    finished = attempt("check", write(tmp_path / "model.onnx", text, {"x": X}, constants))
    assert finished.returncode != 0 and cause in finished.stderr, finished.stderr


def test_lengths_past_the_cache_are_an_error(tmp_path):
    inputs = STEP | cache(6) | {"n": ints(6, 7)}
    model = write(
        tmp_path / "model.onnx", GQA.format("", "q, k, v, pk, pv, n, t"), inputs, {"t": np.int32(7)}
    )
    np.savez(tmp_path / "inputs.npz", **inputs)
    finished = attempt("run", model, "--input", tmp_path / "inputs.npz", "--device", "cpu")
    assert finished.returncode != 0 and "index" in finished.stderr, finished.stderr
