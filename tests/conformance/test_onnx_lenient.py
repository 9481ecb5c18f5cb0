"""Files that bend the text of the ONNX standard, and that ONNX Runtime runs."""

import numpy as np
import pytest
from onnx_graphs import assert_near, on_cpu, reference, write

from command import attempt

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def ints(*numbers):
    return np.array(numbers, np.int64)


IMAGE = normal(1, 4, 6, 6)


def case(opset, text, x=IMAGE, **constants):
    return pytest.param(opset, text, x, constants, id=text)


CASES = [
    case(17, "y = STFT (x, hop, window)", normal(2, 200), hop=np.int64(16), window=normal(32)),
    case(13, "y = Add (r, n)  r = Relu (n)  n = Neg (x)"),
    case(
        13,
        "y = If (c) <then_branch = a () => (float[?,?,?,?] t) { t = Abs (n) },"
        " else_branch = b () => (float[?,?,?,?] e) { e = Neg (x) }>  n = Neg (x)",
        c=np.array([True]),
    ),
    case(13, "y = Squeeze (x, a)  y2 = ReduceSum (x, b)", a=ints(0, 0), b=ints(1, 1, -3)),
    case(13, "y = Unsqueeze (x, a)  y2 = CumSum (x, b)", a=np.int64(0), b=ints(1)),
    case(13, 'y = Conv <auto_pad=""> (x, w)', w=normal(2, 4, 3, 3)),
    case(13, "y = Relu <__note=1> (x)  y2 = MemcpyToHost (x)"),
    case(7, "y = BatchNormalization <spatial=1> (x, a, a, a, v)", a=normal(4), v=1 + normal(4) ** 2),
    case(7, "y = BatchNormalization <spatial=0> (x, a, a, a, v)", a=normal(4, 6, 6), v=1 + IMAGE[0] ** 2),
    case(8, "y = MeanVarianceNormalization <across_channels=1, normalize_variance=1> (x)"),
    case(
        8, "y = MeanVarianceNormalization <across_channels=0, normalize_variance=0> (x)", normal(2, 3, 4, 4)
    ),
    case(9, "y = Affine <alpha=2.0, beta=1.0> (x)  y2 = ImageScaler <scale=2.0, bias=[1.0,2.0,3.0,4.0]> (x)"),
    case(9, "y = ScaledTanh <alpha=2.0, beta=0.5> (x)  y2 = ParametricSoftplus <alpha=2.0, beta=0.5> (x)"),
    case(9, "y = Crop <border=[1,2,1,0]> (x)  y2 = Crop <border=[1,2,0,0], scale=[2,3]> (x)"),
    case(9, "y = DynamicSlice (x, a, b, c)", a=ints(1), b=ints(3), c=ints(2)),
    case(13, "y = ms.Trilu (x, k)  y2 = ms.GridSample (x, g)", k=ints(1), g=normal(1, 3, 3, 2)),
]


@pytest.mark.parametrize(("opset", "text", "x", "constants"), CASES)
def test_a_bent_file_agrees_with_onnx_runtime(tmp_path, opset, text, x, constants):
    model = write(tmp_path / "model.onnx", text, {"x": x}, constants, opset)
    assert_near(on_cpu(model, {"x": x}), reference(model, {"x": x}), 1e-5)


def test_a_cycle_is_refused(tmp_path):
    finished = attempt(
        "check", write(tmp_path / "model.onnx", "y = Add (x, r)  r = Relu (y)", {"x": IMAGE}, {})
    )
    assert finished.returncode != 0 and "is used before" in finished.stderr
