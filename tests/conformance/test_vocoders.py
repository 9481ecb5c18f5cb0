"""The parts of speech synthesisers that fp16 cannot follow as they are written, against ONNX Runtime."""

import numpy as np
import pytest
from onnx_graphs import assert_near, on_engine, reference, write

from command import anekit

RANDOM = np.random.default_rng(0)


def normal(*shape, scale=1.0):
    return (scale * RANDOM.standard_normal(shape)).astype(np.float32)


def guarded(model, inputs):
    """The outputs of a call that has no warning, and the engine's share of it."""
    given, written = model.with_name("inputs.npz"), model.with_name("outputs.npz")
    np.savez(given, **inputs)
    report = anekit("run", model, "--input", given, "--output", written, "--device", "sim", "--no-cache")
    assert not report["warnings"]
    return np.load(written), report["engine_mac_fraction"]


def test_only_the_source_of_a_phase_goes_to_the_host(tmp_path):
    # The pitch is further before the sine than any remedy of a few steps reaches.
    layers = "  ".join(f"c{i} = Conv (p{i}, u)  p{i + 1} = Add (p{i}, c{i})" for i in range(12))
    text = f"""
        p0 = Conv (x, v)  {layers}  f = Mul (p12, speed)  phase = CumSum (f, last)  s = Sin (phase)
        a = Conv <pads=[3,3]> (x, w)  b = Add (a, s)  r = Relu (b)  y = Conv <pads=[3,3]> (r, w)
    """
    inputs = {"x": normal(1, 128, 1500)}
    constants = {
        "v": normal(1, 128, 1, scale=0.1),
        "u": np.float32([[[0.01]]]),
        "w": normal(128, 128, 7, scale=0.03),
    }
    model = write(
        tmp_path / "model.onnx", text, inputs, constants | {"speed": np.float32(40), "last": np.int64(2)}
    )
    outputs, share = guarded(model, inputs)
    assert share > 0.99
    assert_near(outputs, reference(model, inputs), 0.005)


@pytest.mark.parametrize(("early_width", "least_share"), [(1, 0.9), (5, 0.65)])
def test_the_host_takes_only_the_start_of_a_model_that_magnifies_rounding(tmp_path, early_width, least_share):
    # Each layer makes an error a little larger, so none is at fault and the first ones matter most.
    random = np.random.default_rng(0)
    widths = [early_width] * 14 + [11] * 16
    text = "  ".join(
        f"c{i} = Conv <pads=[{width // 2},{width // 2}]> (x{i}, w{i})  x{i + 1} = Tanh (c{i})"
        for i, width in enumerate(widths)
    )
    inputs = {"x0": random.standard_normal((1, 64, 512), np.float32)}
    constants = {
        f"w{i}": 2 / (64 * width) ** 0.5 * random.standard_normal((64, 64, width), np.float32)
        for i, width in enumerate(widths)
    }
    model = write(tmp_path / "model.onnx", f"{text}  y = Identity (x30)", inputs, constants)
    outputs, share = guarded(model, inputs)
    expected = reference(model, inputs)["y"]
    assert least_share < share < least_share + 0.05
    assert np.linalg.norm(outputs["y"] - expected) < 0.02 * np.linalg.norm(expected)


def test_a_tanh_of_ordinary_numbers_does_not_fall_short(tmp_path):
    inputs = {"x": RANDOM.uniform(0.3, 1.5, (64, 256)).astype(np.float32)}
    model = write(tmp_path / "model.onnx", "y = Tanh (x)", inputs, {})
    errors = on_engine(model, inputs)[0]["y"] - reference(model, inputs)["y"]
    # The engine's table is 0.0008 too low on average.
    assert abs(errors.mean()) < 0.0003 and np.abs(errors).max() < 0.002
