"""The parts of speech synthesisers that fp16 cannot follow as they are written, against ONNX Runtime."""

import numpy as np
from onnx_graphs import assert_near, on_engine, reference, write

from command import anekit

RANDOM = np.random.default_rng(0)


def normal(*shape, scale=1.0):
    return (scale * RANDOM.standard_normal(shape)).astype(np.float32)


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
    np.savez(tmp_path / "inputs.npz", **inputs)
    files = ["--input", tmp_path / "inputs.npz", "--output", tmp_path / "outputs.npz"]
    report = anekit("run", model, *files, "--device", "sim", "--no-cache")
    assert report["engine_mac_fraction"] > 0.99 and not report["warnings"]
    assert_near(np.load(tmp_path / "outputs.npz"), reference(model, inputs), 0.005)


def test_a_tanh_of_ordinary_numbers_does_not_fall_short(tmp_path):
    inputs = {"x": RANDOM.uniform(0.3, 1.5, (64, 256)).astype(np.float32)}
    model = write(tmp_path / "model.onnx", "y = Tanh (x)", inputs, {})
    errors = on_engine(model, inputs)[0]["y"] - reference(model, inputs)["y"]
    # The engine's table is 0.0008 too low on average.
    assert abs(errors.mean()) < 0.0003 and np.abs(errors).max() < 0.002
