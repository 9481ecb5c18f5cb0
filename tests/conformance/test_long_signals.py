"""Signals longer than any axis of the engine, against ONNX Runtime."""

import numpy as np
import pytest
from onnx_graphs import assert_near, on_engine, reference, write

from command import anekit

RANDOM = np.random.default_rng(0)
PRIME = 70_001


def normal(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def kernel(*shape):
    return normal(*shape) / np.float32(np.sqrt(np.prod(shape[1:])))


def ints(*numbers):
    return np.array(numbers, np.int64)


def case(text, shape=(1, 2, PRIME), **constants):
    return pytest.param(text, shape, constants, id=" ".join(text.split())[:100])


def between(text, **constants):
    """Ops from `a` to `z`, with a convolution before them and one after, which would show a wrong tail."""
    whole = f"a = Conv <pads=[1,1]> (x, first, bias)  {text}  y = Conv <pads=[2,2]> (z, last)"
    constants |= {"first": kernel(4, 2, 3), "bias": 3 + normal(4), "last": kernel(2, 4, 5)}
    return pytest.param(whole, (1, 2, 20_011), constants, id=" ".join(text.split())[:100])


CONVOLUTIONS = [
    case("y = Conv <pads=[1,1]> (x, w, b)", (2, 2, 300_007), w=kernel(3, 2, 3), b=normal(3)),
    case("y = Conv <pads=[9,9]> (x, w)", (1, 2, 16_380), w=kernel(2, 2, 19)),
    case("y = Conv <pads=[3,3]> (x, w)", (1, 2, 20_480), w=kernel(2, 2, 7)),
    case("y = Conv <pads=[36,36], dilations=[12]> (x, w)", w=kernel(2, 2, 7)),
    case("y = Conv <pads=[4096,0], dilations=[2048]> (x, w)", w=kernel(2, 2, 3)),
    case(
        "t = Conv <strides=[5]> (x, w)  y = Conv <strides=[2]> (t, v)",
        (1, 1, 160_000),
        w=kernel(4, 1, 10),
        v=kernel(4, 4, 3),
    ),
    case("y = Conv <strides=[160], pads=[200,200]> (x, w)", (1, 1, 160_000), w=kernel(6, 1, 400)),
    case("y = Conv <strides=[7]> (x, w)", w=kernel(2, 2, 2)),
    case("y = Conv <group=2, strides=[4], pads=[20,20]> (x, w)", (1, 4, PRIME), w=kernel(6, 2, 41)),
    case("y = Conv <pads=[0,2,0,2]> (x, w)", (1, 2, 1, PRIME), w=kernel(2, 2, 1, 5)),
    case("y = Conv <pads=[2,0,2,0]> (x, w)", (1, 2, PRIME, 1), w=kernel(2, 2, 5, 1)),
    case(
        "y = ConvTranspose <strides=[8], pads=[4,4]> (x, w, b)", (1, 4, 9001), w=kernel(4, 2, 16), b=normal(2)
    ),
    case("y = ConvTranspose <strides=[5], output_padding=[2]> (x, w, b)", w=kernel(2, 1, 20), b=normal(1)),
    case("y = ConvTranspose <strides=[3], group=2, pads=[1,0]> (x, w)", w=kernel(2, 1, 2)),
    case("y = ConvTranspose <strides=[2], dilations=[3]> (x, w)", w=kernel(2, 2, 3)),
    case("y = ConvTranspose <strides=[256]> (x, w)", (1, 4, 401), w=kernel(4, 1, 1024)),
]
GAINS = {"g": normal(4), "h": normal(4)}
NEIGHBOURS = [
    between("l = LeakyRelu (a)  s = Sin (l)  m = Mul (s, c)  z = Add (m, a)", c=normal(4, 1)),
    between("p = Abs (a)  q = Add (p, one)  r = Log (q)  z = Div (r, q)", one=np.float32(1)),
    between("z = InstanceNormalization (a, g, h)", **GAINS),
    between(
        "r = Reshape (a, two)  n = InstanceNormalization (r, g, h)  z = Reshape (n, four)",
        two=ints(1, 2, -1),
        four=ints(1, 4, -1),
        g=normal(2),
        h=normal(2),
    ),
    between(
        "t = Transpose <perm=[0,2,1]> (a)  n = LayerNormalization (t, g, h)  p = MatMul (n, w)"
        "  s = Softmax (p)  z = Transpose <perm=[0,2,1]> (s)",
        w=kernel(4, 4),
        **GAINS,
    ),
    between(
        "m = ReduceMean (a, end)  n = ReduceMin (a, end)  c = ReduceMax (a, one)  s = Sub (a, m)"
        "  t = Mul (s, n)  z = Add (t, c)",
        end=ints(-1),
        one=ints(1),
    ),
    between("z = Pad (a, p)", p=ints(0, 0, 1500, 0, 0, 7)),
    between("z = Pad (a, p, v)", p=ints(0, 0, 3, 0, 0, 700), v=np.float32(2)),
    between('z = Pad <mode="reflect"> (a, p)', p=ints(0, 0, 3, 0, 0, 5)),
    between("z = Slice (a, b, e, k, s)", b=ints(1030), e=ints(-3), k=ints(2), s=ints(1)),
    between("z = Slice (a, b, e, k, s)", b=ints(1), e=ints(-3), k=ints(2), s=ints(3)),
    between(
        "p, q = Split <axis=1, num_outputs=2> (a)  c = Concat <axis=1> (q, p)  z = Concat <axis=2> (c, a)"
    ),
    between("m = MaxPool <kernel_shape=[3], strides=[3]> (a)  z = Resize (m, , s)", s=np.float32([1, 1, 4])),
    between("z = AveragePool <kernel_shape=[4], strides=[2], pads=[2,2], count_include_pad=1> (a)"),
]


@pytest.mark.parametrize("chip", ["m1", "m4"])
@pytest.mark.parametrize(("text", "shape", "constants"), CONVOLUTIONS + NEIGHBOURS)
def test_a_long_signal_runs_on_the_engine(tmp_path, text, shape, constants, chip):
    inputs = {"x": normal(*shape)}
    model = write(tmp_path / "model.onnx", text, inputs, constants)
    outputs, _ = on_engine(model, inputs, chip, only_edges_on_host=True)
    assert_near(outputs, reference(model, inputs), 0.01)


def test_a_mean_of_next_to_nothing_keeps_no_norm_off_the_engine(tmp_path):
    x = normal(1, 2, PRIME)
    inputs = {"x": x - x.mean(axis=2, keepdims=True)}
    text = "a = Conv (x, w)  y = InstanceNormalization (a, g, h)"
    model = write(tmp_path / "model.onnx", text, inputs, GAINS | {"w": kernel(4, 2, 1)})
    assert_near(on_engine(model, inputs, only_edges_on_host=True)[0], reference(model, inputs), 0.005)


@pytest.mark.parametrize("chip", ["m1", "m4"])
def test_one_long_convolution_is_worth_a_dispatch(tmp_path, chip):
    inputs = {"x": normal(1, 32, 22_050)}
    model = write(tmp_path / "model.onnx", "y = Conv <pads=[1,1]> (x, w)", inputs, {"w": kernel(32, 32, 3)})
    entry = anekit("compile", model, "-o", tmp_path / "plan", "--chip", chip)["entries"]["main"]
    assert entry["engine_mac_fraction"] == 1
