"""The simulator against inputs and outputs published from real chips."""

import json

import numpy as np
import pytest

import oracle
from command import run, shared
from mil_writer import Program, Weight, tensor_type

# No known arithmetic reproduces these two.
UNMODELLED = {"N-CONV-M5", "N-REDUCE"}
PROBES = json.loads(shared("reference/numerics.json").read_text())["probes"]
PARTS = {"all": None, "first 256 rows": 256, "first batch item": 1}


def simulated_chip(probe):
    """The first chip that the probe was measured on."""
    name = probe["chips"][0].removesuffix(" family")
    return "m4" if name == "not stated" else name


def make(recipe, generator):
    """An operand, before it is rounded to fp16."""
    if "values" in recipe:
        return np.reshape([float(value) for value in recipe["values"]], recipe["shape"])
    if "fill" in recipe:
        array = np.full(recipe["shape"], float(recipe["fill"]))
        for change in recipe.get("set", []):
            array[tuple(change["index"])] = change["value"]
        return array
    array = generator.standard_normal(recipe["shape"]).astype(np.float32)
    precision = np.float64 if recipe.get("precision") == "f64" else np.float32
    if "divide_by_sqrt" in recipe:
        return array / precision(np.sqrt(recipe["divide_by_sqrt"]))
    if "times_sqrt_2_over" in recipe:
        return array * precision(np.sqrt(2 / recipe["times_sqrt_2_over"]))
    return array


def mil_attributes(probe, shape):
    attributes = {
        key: value for key, value in probe.get("attrs", {}).items() if key not in ("constant", "then")
    }
    if "pad" in attributes:
        attributes["pad_type"] = "custom"
    if probe["op"] == "crop":
        window = zip(attributes["begin"], attributes["size"], shape, strict=True)
        *_, height, width = ([begin, extent - begin - size] for begin, size, extent in window)
        return {"crop_height": height, "crop_width": width}
    return attributes


@pytest.mark.parametrize(
    "probe", [probe for probe in PROBES if probe["rule"] not in UNMODELLED], ids=lambda probe: probe["id"]
)
def test_probe(probe, tmp_path, figure):
    expected, settings = probe["expected"], probe.get("attrs", {})
    generator = np.random.default_rng(probe["inputs"].get("seed"))
    operands = {name: make(recipe, generator) for name, recipe in probe["inputs"].items() if name != "seed"}
    # Results do not depend on the batch, so only the part that was measured is computed.
    operands["x"] = operands["x"][: PARTS[expected.get("over", "all")]]
    attributes = mil_attributes(probe, operands["x"].shape)
    exact = oracle.evaluate(probe["op"], operands | attributes)
    if "then" in settings:
        exact = oracle.evaluate(settings["then"], {"x": exact})

    halves = {name: array.astype(np.float16) for name, array in operands.items()}
    if constant := settings.get("constant"):
        halves[constant] = Weight(halves[constant])
    result_type = tensor_type(np.float16, exact.shape)
    program = Program().op(probe["op"], halves | attributes, result_type, settings.get("then"))
    flags = ["--as-is", "--device", "sim", "--chip", simulated_chip(probe)]
    actual = run(program.save(tmp_path), program.inputs, *flags)["out"]

    if "rel_l2_error" in expected:
        error, published = oracle.relative_error(actual, exact), expected["rel_l2_error"]
        figure(f"error {error:.12g}, which is {abs(error / published - 1):.0e} from the chip's")
        assert error == pytest.approx(published, rel=expected["rel_tol"], abs=0)
    elif "all_finite" in expected:
        assert np.isfinite(actual).all() == expected["all_finite"]
    else:
        values = np.array([float(value) for value in expected["values"]], np.float16)
        if "abs_tol" in expected:
            np.testing.assert_allclose(actual.ravel().astype(float), values, rtol=0, atol=expected["abs_tol"])
        else:
            # Bits, so that the sign of zero counts.
            assert actual.tobytes() == values.tobytes(), f"{actual} is not {values}"
