"""The simulator against inputs and outputs published from real chips."""

import csv
import json

import numpy as np
import pytest
import torch

import oracle
from command import run, shared
from mil_writer import Program, Weight, tensor_type

# No known arithmetic reproduces these two.
UNMODELLED = {"N-CONV-M5", "N-REDUCE"}
# These were decoded, not run. Apple's tables and an M6's outputs give other values, which are tested below.
OVERRULED = {"gelu-zero", "silu-zero"}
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
    if probe["op"] == "log":
        # Apple's compiler refuses the op without one.
        attributes["epsilon"] = 0.0
    if probe["op"] == "crop":
        window = zip(attributes["begin"], attributes["size"], shape, strict=True)
        *_, height, width = ([begin, extent - begin - size] for begin, size, extent in window)
        return {"crop_height": height, "crop_width": width}
    return attributes


MODELLED = [probe for probe in PROBES if probe["rule"] not in UNMODELLED and probe["id"] not in OVERRULED]


@pytest.mark.parametrize("probe", MODELLED, ids=lambda probe: probe["id"])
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
        # Bits, so that the sign of zero counts.
        assert actual.tobytes() == values.tobytes(), f"{actual} is not {values}"


def table(name):
    with shared(f"evidence/{name}").open() as file:
        return list(csv.DictReader(file, delimiter="\t"))


def from_bits(words):
    return np.array([int(word, 16) for word in words.split()], np.uint16).view(np.float16)


def simulate(op, arguments, shape, folder, chip="m6"):
    program = Program().op(op, arguments, tensor_type(np.float16, shape))
    return run(program.save(folder), program.inputs, "--as-is", "--device", "sim", "--chip", chip)["out"]


def grouped(rows, *columns):
    groups = {}
    for row in rows:
        groups.setdefault(tuple(row[column] for column in columns), []).append(row)
    return groups


def assert_same_bits(actual, probes):
    words = [f"{bits:04x}" for bits in actual.ravel().view(np.uint16)]
    pairs = zip(words, probes, strict=True)
    assert [(word, probe) for word, probe in pairs if word != probe["device_output"]] == []


def test_conv_probes(tmp_path, figure):
    channels, probes = 256, table("conv-probes.tsv")
    for (chip, weight, bias), group in grouped(probes, "chip", "weight", "bias").items():
        x = np.zeros((1, channels, 1, len(group)), np.float16)
        for column, probe in enumerate(group):
            inputs = from_bits(probe["inputs"])
            x[0, : len(inputs), 0, column] = inputs
        weights = np.tile(from_bits(weight), (1, channels, 1, 1))
        arguments = {"x": x, "weight": Weight(weights), "bias": Weight(from_bits(bias))}
        assert_same_bits(simulate("conv", arguments, (1, 1, 1, len(group)), tmp_path, chip), group)
    figure(f"{len(probes)} probes, bit for bit")


def test_elementwise_probes(tmp_path, figure):
    probes = table("elementwise-probes.tsv")
    for (op,), group in grouped(probes, "op").items():
        operands = {name: from_bits(" ".join(probe[name] for probe in group)) for name in "xy"}
        assert_same_bits(simulate(op, operands, [len(group)], tmp_path), group)
    figure(f"{len(probes)} probes, bit for bit")


# Each measured function as an op, its other arguments, and its exact value.
MEASURED = {
    "sigmoid": ("sigmoid", {}, torch.sigmoid),
    "tanh": ("tanh", {}, torch.tanh),
    "gelu": ("gelu", {"mode": "EXACT"}, oracle.gelu),
    "gelu_tanh": ("gelu", {"mode": "TANH_APPROXIMATION"}, lambda x: oracle.gelu(x, "TANH_APPROXIMATION")),
    "silu": ("silu", {}, torch.nn.functional.silu),
    "exp": ("exp", {}, torch.exp),
    "log": ("log", {"epsilon": 0.0}, torch.log),
    "sqrt": ("sqrt", {}, torch.sqrt),
    "rsqrt": ("rsqrt", {"epsilon": 0.0}, torch.rsqrt),
    "inverse": ("inverse", {"epsilon": 1e-4}, torch.reciprocal),
}


@pytest.mark.parametrize("function", MEASURED)
def test_worst_error_is_that_of_an_m6(function, tmp_path, figure):
    (row,) = [row for row in table("activation-errors.tsv") if row["function"] == function]
    low, high = float(row["low"]), float(row["high"])
    if low > 0:
        every = np.arange(0x7C00, dtype=np.uint16).view(np.float16)
        x = every[(every >= low) & (every <= high)]
    else:
        x = np.unique(np.linspace(low, high, 524_288).astype(np.float16))
    assert len(x) == int(row["distinct_inputs"])
    op, arguments, exact = MEASURED[function]
    actual = simulate(op, {"x": x} | arguments, x.shape, tmp_path)
    worst = np.abs(actual - exact(torch.tensor(x, dtype=torch.float64)).numpy()).max()
    figure(f"{worst:.4g}, where the chip has {row['worst_abs']}")
    assert worst == pytest.approx(float(row["worst_abs"]), rel=0.02)
    # The study gives one output too, to three digits.
    (sample,) = actual[x == np.float16(row["worst_ulp_at"])]
    assert float(f"{float(sample):.3g}") == float(row["device_output_there"])


@pytest.mark.parametrize(
    ("function", "first", "last"), [("sigmoid", -8, 8), ("gelu", -4, 4), ("silu", -8, 8)]
)
def test_knots_are_apples(function, first, last, tmp_path):
    (row,) = [row for row in table("activation-tables.tsv") if row["function"] == function]
    knots = from_bits(row["first_43_fp16_words_hex_rest_are_zero"])[4:36]
    x = np.linspace(first, last, 32, endpoint=False).astype(np.float16)
    op, arguments, _ = MEASURED[function]
    np.testing.assert_array_equal(simulate(op, {"x": x} | arguments, x.shape, tmp_path, "m1"), knots)


def test_division_errs_as_the_reciprocal_table_does(tmp_path):
    divisors = np.arange(0x0400, 0x7400, dtype=np.uint16).view(np.float16)
    quotients = simulate("real_div", {"x": np.ones_like(divisors), "y": divisors}, divisors.shape, tmp_path)
    worst = np.abs(quotients.astype(float) * divisors - 1).max()
    assert worst == pytest.approx(0.00084, rel=0.02)
