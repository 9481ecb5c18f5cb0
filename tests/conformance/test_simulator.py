"""Ops given to the simulator as they are written, against PyTorch and the knots of a real table."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from command import anekit, run, shared
from mil_writer import Program, Weight, tensor_type

generator = np.random.default_rng(0)


def normal(*shape):
    return generator.standard_normal(shape).astype(np.float16)


def exact(array):
    return torch.tensor(array, dtype=torch.float64)


X, W, G, B = normal(2, 4, 6, 10), normal(4, 3, 3, 2), normal(6, 2, 3, 3), normal(6)
Y, POINT, C = normal(2, 10, 6, 7), normal(8, 1, 1, 1), normal(4)
x, w, g, b, y, point, c = map(exact, [X, W, G, B, Y, POINT, C])
CASES = [
    (
        "conv",
        {"weight": Weight(G), "bias": Weight(B), "groups": 2, "strides": [2, 1], "dilations": [1, 2]},
        F.conv2d(x, g, b, groups=2, stride=(2, 1), dilation=(1, 2)),
    ),
    (
        "conv",
        {"weight": Weight(POINT), "groups": 4, "strides": [2, 3]},
        F.conv2d(x, point, groups=4, stride=(2, 3)),
    ),
    ("conv_transpose", {"weight": Weight(W)}, F.conv_transpose2d(x, w)),
    (
        "conv_transpose",
        {"weight": Weight(W), "bias": Weight(B), "groups": 2, "strides": [2, 3], "dilations": [2, 1]}
        | {"pad_type": "custom", "pad": [1, 1, 1, 1]},
        F.conv_transpose2d(x, w, b, groups=2, stride=(2, 3), dilation=(2, 1), padding=1),
    ),
    (
        "einsum",
        {"x": None, "values": (X, Y), "equation": "nchw,nwhr->nchr"},
        torch.einsum("nchw,nwhr->nchr", x, y),
    ),
    (
        "scaled_dot_product_attention",
        {"x": None, "query": X, "key": X[:, :, :5], "value": X[:, :, 1:]},
        F.scaled_dot_product_attention(x, x[:, :, :5], x[:, :, 1:]),
    ),
    ("max_pool", {"kernel_sizes": [3, 2], "strides": [2, 2]}, F.max_pool2d(x, (3, 2), 2)),
    ("avg_pool", {"kernel_sizes": [2, 2], "strides": [2, 2]}, F.avg_pool2d(x, 2)),
    ("l2_pool", {"kernel_sizes": [2, 2], "strides": [2, 2]}, F.lp_pool2d(x, 2, 2)),
    ("pad", {"pad": [1, 2, 3, 0], "mode": "reflect"}, F.pad(x, (3, 0, 1, 2), "reflect")),
    (
        "upsample_bilinear",
        {"scale_factor_height": 2, "scale_factor_width": 3, "align_corners": False},
        F.interpolate(x, scale_factor=(2, 3), mode="bilinear"),
    ),
    ("pixel_shuffle", {"upscale_factor": 2}, F.pixel_shuffle(x, 2)),
    ("prelu", {"alpha": Weight(C)}, F.prelu(x, c)),
    ("elu", {"alpha": 0.5}, F.elu(x, 0.5)),
    ("softplus", {}, F.softplus(x)),
    ("atan", {}, x.atan()),
    ("gelu", {"mode": "SIGMOID_APPROXIMATION"}, x * torch.sigmoid(1.702 * x)),
    ("instance_norm", {"gamma": Weight(C)}, F.instance_norm(x, weight=c)),
    ("layer_norm", {"axes": [2, 3]}, F.layer_norm(x, (6, 10))),
    ("reduce_log_sum_exp", {"axes": [1]}, x.logsumexp(1)),
    ("reduce_log_sum", {"x": np.abs(X), "axes": [1, 3]}, x.abs().sum((1, 3)).log()),
    ("reduce_l2_norm", {"axes": [-1]}, x.norm(dim=-1)),
]


def simulate(op, arguments, shape, folder):
    program = Program().op(op, arguments, tensor_type(np.float16, shape))
    return run(program.save(folder), program.inputs, "--as-is", "--device", "sim", "--chip", "m5")["out"]


@pytest.mark.parametrize(("op", "arguments", "expected"), CASES, ids=[case[0] for case in CASES])
def test_op_as_it_is(op, arguments, expected, tmp_path):
    arguments = {name: value for name, value in ({"x": X} | arguments).items() if value is not None}
    actual = simulate(op, arguments, expected.shape, tmp_path)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2**-8 * float(expected.abs().max()))


def test_sigmoid_has_the_knots_of_a_compiled_program(tmp_path):
    halves = np.fromfile(shared("corpus/hwx/h13-sigmoid.hwx"), np.float16)
    # The table begins with its two clamps and the results beyond them.
    (start,) = np.flatnonzero((halves[:-1] == -9.9375) & (halves[1:] == np.float16(8.32)))
    inputs = np.concatenate([halves[start : start + 2], np.linspace(-8, 8, 33)]).astype(np.float16)
    actual = simulate("sigmoid", {"x": inputs}, inputs.shape, tmp_path)
    np.testing.assert_array_equal(actual, halves[start + 2 : start + 37])


def test_programs_that_ran_on_chips_get_no_error():
    for program in sorted(shared("corpus/mil").glob("ane-*.mil")):
        assert anekit("check", program, "--as-is", "--chip", "m4")["ok"]
