"""Lengths that vary, sizes that depend on data, and random ops, against ONNX Runtime."""

import logging
import shutil

import anekit
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper, parser
from onnx_graphs import assert_near, reference

import command

WIDTH = 64
RANDOM = np.random.default_rng(0)


def normal(*shape, scale=1.0):
    return (scale * RANDOM.standard_normal(shape)).astype(np.float32)


def save(path, text, **constants):
    """A whole graph in ONNX's text syntax, ports and all."""
    graph = parser.parse_graph(text)
    graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), path)
    return path


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ANEKIT_CACHE_DIR", str(tmp_path / "cache"))


def cached(kind):
    return [entry for entry in command.anekit("cache")["entries"] if entry["kind"] == kind]


def engine_took(path, calls, tolerance=0.02, **options):
    """Runs each call on `sim`, checks it, and says whether the engine took it, which its rounding shows."""
    on_engine, on_cpu = (anekit.load(path, device=device, **options) for device in ("sim", "cpu"))
    taken = []
    for inputs in calls:
        expected, actual, exact = reference(path, inputs), on_engine.run(inputs), on_cpu.run(inputs)
        filled = {name: array for name, array in expected.items() if array.size}
        assert [array.shape for array in actual.values()] == [array.shape for array in expected.values()]
        assert_near(exact, filled, 1e-4)
        assert_near(actual, filled, tolerance)
        taken.append(any(not np.allclose(actual[name], exact[name], 0, 2e-5) for name in filled))
    return taken


ATTENTION = """
    q = MatMul(x, w)
    k = Transpose<perm = [0, 2, 1]>(x)
    scores = MatMul(q, k)
    {masking}
    weights = Softmax(masked)
    y = MatMul(weights, x)
"""
ADDITIVE = "floats = Cast<to = 1>(mask) hidden = Sub(floats, one) bias = Mul(hidden, large)"
FLAGS = "flags = Cast<to = 9>(mask) row = Unsqueeze(flags, second)"
MASKINGS = {
    "added": f"{ADDITIVE} row = Unsqueeze(bias, second) masked = Add(scores, row)",
    "filled": f"{FLAGS} masked = Where(row, scores, least)",
    "inverted": f"{FLAGS} masked = Where(row, least, scores)",
    "none": "masked = Identity(scores)",
}


def encoder(path, masking, depth=WIDTH):
    rows = f"float[batch, length, {depth}]"
    body = ATTENTION.format(masking=MASKINGS[masking])
    text = f"g ({rows} x, int64[batch, length] mask) => ({rows} y) {{ {body} }}"
    numbers = {"one": np.float32(1), "large": np.float32(1e4), "least": np.float32(-3e38), "second": [1]}
    return save(path, text, w=normal(depth, depth, scale=1 / depth), **numbers)


def sentence(length, batch=1, kept=1, depth=WIDTH):
    mask = np.full((batch, length), kept)
    mask[0, -1] = 1 - kept
    return {"x": normal(batch, length, depth), "mask": mask}


@pytest.mark.parametrize(("masking", "kept"), [("added", 1), ("filled", 1), ("inverted", 0)])
def test_lengths_under_a_mask_share_the_plans_of_a_few_buckets(tmp_path, masking, kept):
    calls = [sentence(length, kept=kept) for length in range(3, 128, 9)]
    assert all(engine_took(encoder(tmp_path / "m.onnx", masking), calls))
    assert len(cached("plan")) == 2


def test_a_batch_is_padded_where_a_length_may_not_be(tmp_path):
    calls = [sentence(10, batch) for batch in range(5, 17)]
    assert all(engine_took(encoder(tmp_path / "m.onnx", "none"), calls))
    assert len(cached("plan")) == 2


def test_a_mask_that_hides_everything_keeps_its_length(tmp_path):
    calls = [sentence(9), {"x": normal(1, 9, WIDTH), "mask": np.zeros((1, 9), np.int64)}]
    engine_took(encoder(tmp_path / "m.onnx", "filled"), calls)
    assert len(cached("plan")) > 1


def test_rare_shapes_run_on_the_cpu_until_they_recur(tmp_path, caplog):
    lengths = [*range(10, 30), 25, 25, 25, 11]
    with caplog.at_level(logging.INFO):
        taken = engine_took(encoder(tmp_path / "m.onnx", "none"), map(sentence, lengths))
    assert taken == [True] * 4 + [False] * 17 + [True] * 3
    assert caplog.text.count("shapes that are rare") == 1


def test_the_plans_of_all_lengths_store_their_weights_once(tmp_path):
    depth = 1024
    path = encoder(tmp_path / "m.onnx", "added", depth)
    calls = [sentence(length, depth=depth) for length in (20, 100, 200)]
    for _ in range(2):
        assert all(engine_took(path, calls))
        assert len(cached("plan")) == 3
        assert sum(entry["bytes"] for entry in cached("plan") + cached("weights")) < 1.25 * 2 * depth**2
    # A plan whose weights have gone is made again.
    [weights] = cached("weights")
    shutil.move(weights["path"], tmp_path)
    assert all(engine_took(path, calls))


LAYER = """
    new{n} = MatMul(h{n}, w{n})
    present{n} = Concat<axis = 1>(past{n}, new{n})
    keys{n} = Transpose<perm = [0, 2, 1]>(present{n})
    scores{n} = MatMul(h{n}, keys{n})
    masked{n} = Add(scores{n}, bias)
    weights{n} = Softmax(masked{n})
    mixed{n} = MatMul(weights{n}, present{n})
    h{next} = Tanh(mixed{n})
"""
LAYERS = range(4)
BY_MASK = f"{ADDITIVE} h0 = Identity(x)"
BY_LENGTH = """
    length = Shape<start = 1, end = 2>(past0)
    position = Gather(table, length)
    h0 = Add(x, position)
    bias = Sub(one, one)
"""


def decoder(path, start, is_merged=False):
    body = start + "".join(LAYER.format(n=n, next=n + 1) for n in LAYERS) + f"y = Identity(h{len(LAYERS)})"
    pasts = ", ".join(f"float[1, past, {WIDTH}] past{n}" for n in LAYERS)
    names = ["y", *(f"present{n}" for n in LAYERS)]
    outputs = ", ".join(f"float[1, ?, {WIDTH}] {name}" for name in names)
    if is_merged:
        others = " ".join(f"{name} = Neg(x)" for name in names)
        later = f"then_branch = later () => ({outputs}) {{ {body} }}"
        first = f"else_branch = first () => ({outputs}) {{ {others} }}"
        body = f"{', '.join(f'out_{name}' for name in names)} = If<{later}, {first}>(has_past)"
        outputs = outputs.replace("] ", "] out_")
    inputs = f"float[1, 1, {WIDTH}] x, int64[1, total] mask, bool[1] has_past, {pasts}"
    weights = {f"w{n}": normal(WIDTH, WIDTH, scale=0.1) for n in LAYERS}
    numbers = {"one": np.float32(1), "large": np.float32(1e4), "table": normal(100, WIDTH)}
    return save(path, f"g ({inputs}) => ({outputs}) {{ {body} }}", **weights, **numbers)


def step(past, has_past=True):
    mask = np.ones((1, past + 1), np.int64)
    mask[0, 1] = 0
    pasts = {f"past{n}": normal(1, past, WIDTH, scale=0.5) for n in LAYERS}
    return {"x": normal(1, 1, WIDTH, scale=0.5), "mask": mask, "has_past": np.array([has_past]), **pasts}


@pytest.mark.parametrize("is_merged", [False, True])
def test_a_past_under_a_mask_is_padded(tmp_path, is_merged):
    assert all(engine_took(decoder(tmp_path / "m.onnx", BY_MASK, is_merged), map(step, range(2, 90, 3))))
    assert len(cached("plan")) <= 4


@pytest.mark.parametrize("is_merged", [False, True])
def test_a_past_whose_length_is_read_goes_to_the_cpu(tmp_path, is_merged):
    calls = [*map(step, range(2, 30)), step(30, has_past=False), step(31)]
    taken = engine_took(decoder(tmp_path / "m.onnx", BY_LENGTH, is_merged), calls)
    assert taken == [True] * 4 + [False] * 26


COUNTING = "above = Greater(score, limit) ones = Cast<to = 7>(above) count = ReduceSum<keepdims = 0>(ones)"
SELECTIONS = {
    "threshold": "above = Greater(score, limit) found = NonZero(above) kept = Squeeze(found, first)",
    "suppression": """
        boxes = Unsqueeze(corners, first)
        scores = Unsqueeze(score, both)
        found = NonMaxSuppression(boxes, scores, most, overlap, limit)
        kept = Gather<axis = 1>(found, third)
    """,
    "duration": f"{COUNTING} kept = Range(zero, count, unit)",
    "loop": f"""{COUNTING}
        more = Add(count, unit)
        go = Greater(more, zero)
        kept = Loop<
            body = each (int64 i, bool c) => (bool d, int64 j) {{ d = Identity(c) j = Identity(i) }}
        >(more, go)
    """,
}
ROWS = 100


def selector(path, selection):
    """A product, a choice of rows by a column that rounding cannot change, and another product."""
    text = f"""g (float[{ROWS}, {WIDTH}] x) => (float[?, {WIDTH}] y) {{
        h = MatMul(x, before)
        score = Gather<axis = 1>(h, zero)
        {SELECTIONS[selection]}
        rows = Gather(h, kept)
        y = MatMul(rows, after)
    }}"""
    before = normal(WIDTH, WIDTH, scale=0.1)
    before[:, 0] = np.arange(WIDTH) == 0
    corners = np.arange(ROWS, dtype=np.float32)[:, None] + np.float32([0, 0, 4, 4])
    whole = {"first": [0], "both": [0, 1], "most": [50], "third": 2, "zero": 0, "unit": 1}
    numbers = {"limit": np.float32(0.55), "overlap": np.float32(0.3)}
    return save(
        path, text, before=before, after=normal(WIDTH, WIDTH, scale=0.1), corners=corners, **whole, **numbers
    )


def rows(chosen):
    x = normal(ROWS, WIDTH)
    x[:, 0] = RANDOM.permutation(np.where(np.arange(ROWS) < chosen, 1 + np.arange(ROWS) / 16, 0))
    return {"x": x}


@pytest.mark.parametrize("selection", SELECTIONS)
def test_the_engine_runs_what_is_before_and_after_a_size_that_depends_on_data(tmp_path, selection):
    path = selector(tmp_path / "m.onnx", selection)
    taken = engine_took(path, map(rows, [20, 0, 7, 20, 33]))
    assert all(taken[:1] + taken[2:])
    model = anekit.load(path, device="sim")
    model.run(rows(12))
    assert (model.plan.dispatches, model.plan.engine_mac_fraction) == (2, 1)


def test_any_number_of_detections_is_a_batch(tmp_path):
    path = selector(tmp_path / "m.onnx", "suppression")
    model = anekit.load(path, device="sim")
    for chosen in range(10, 40):
        model.run(rows(chosen))
        assert model.plan.dispatches == 2
    assert len(cached("plan")) <= 6


@pytest.mark.parametrize("has_sample", [True, False])
def test_a_graph_in_stages_is_compiled_and_its_folder_takes_any_data(tmp_path, has_sample):
    path, folder, sample = (
        selector(tmp_path / "m.onnx", "suppression"),
        tmp_path / "out",
        tmp_path / "sample.npz",
    )
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights")
    calls = [rows(20), rows(3)]
    np.savez(sample, **calls[0])
    flags = ["--input", sample] if has_sample else []
    entries = command.anekit("compile", path, "-o", folder, *flags)["entries"]
    assert (list(entries), entries["main"]["dispatches"]) == (["main"], 1 + has_sample)
    for tool in ("check", "estimate", "verify"):
        command.anekit(tool, path, *flags)
        command.anekit(tool, folder, *flags)
    expected = [reference(path, inputs) for inputs in calls]
    (tmp_path / "weights").unlink()
    for device in ("cpu", "sim"):
        model = anekit.load(folder, device=device)
        for index, (inputs, wanted) in enumerate(zip(calls, expected, strict=True)):
            assert_near(model.run(inputs), wanted, 0.02)
            # The folder's own stages are not lowered again.
            assert len(cached("plan")) == (device == "sim") * (index + (not has_sample))


def test_a_graph_with_no_work_for_the_engine_compiles_all_the_same(tmp_path):
    text = "g (float[8400] x) => (int64[1, ?] y) { above = Greater(x, limit) y = NonZero(above) }"
    path, inputs = save(tmp_path / "m.onnx", text, limit=np.float32(2)), {"x": normal(8400)}
    [plan] = anekit.compile(path, tmp_path / "out", inputs=inputs)
    assert plan.dispatches == 0
    with pytest.raises(anekit.InputError, match="no stage of this graph has work"):
        anekit.verify(path)
    np.testing.assert_array_equal(
        anekit.load(tmp_path / "out", device="sim")(**inputs), reference(path, inputs)["y"]
    )


def test_a_folder_holds_several_shapes_and_their_weights_once(tmp_path):
    path, folder = encoder(tmp_path / "m.onnx", "added", 256), tmp_path / "out"
    [single] = anekit.compile(path, folder, shapes={"x": [1, 8, 256]})
    plans = anekit.compile(path, folder, shapes={"x": [[1, 8, 256], [2, 70, 256], [1, 128, 256]]})
    assert [plan.name for plan in plans] == ["main", "main_2", "main_3"]
    assert plans[0].resident_weight_bytes < 1.1 * single.resident_weight_bytes
    for device in ("cpu", "sim"):
        model = anekit.load(folder, device=device)
        assert model.inputs[0].shape == (None, None, 256)
        for inputs in (sentence(70, 2, depth=256), sentence(8, depth=256), sentence(128, depth=256)):
            assert_near(model.run(inputs), reference(path, inputs), 0.02)
        with pytest.raises(
            anekit.InputError, match=r"compiled for x=1x8x256, mask=1x8 and for .*not for x=1x9x256"
        ):
            model.run(sentence(9, depth=256))
    assert model.plan.engine_mac_fraction == 1 and not cached("plan")
    with pytest.raises(anekit.InputError, match="give each input one shape or 3"):
        anekit.compile(path, folder, shapes={"x": [[1, n, 256] for n in (1, 2, 3)], "mask": [[1, 1], [1, 2]]})


def test_an_axis_that_is_named_as_a_sum_gets_the_sum(tmp_path):
    text = """g (float[past] a, float[new] b, float["past + new"] c) => (float[?] y) {
        joined = Concat<axis = 0>(a, b)
        y = Add(joined, c)
    }"""
    anekit.compile(save(tmp_path / "m.onnx", text), tmp_path / "out", shapes={"a": [20], "b": [5]})
    assert anekit.load(tmp_path / "out").inputs[2].shape == (25,)


COUNT = 40_000
DRAWS = {
    "RandomNormalLike<mean = 2.0, scale = 3.0>(x)": (2, 3),
    f"RandomNormal<shape = [{COUNT}], seed = 5.0>()": (0, 1),
    "RandomUniformLike<low = 1.0, high = 4.0>(x)": (2.5, 3 / 12**0.5),
    f"RandomUniform<shape = [{COUNT}]>()": (0.5, 1 / 12**0.5),
    "Bernoulli(x)": (0.2, 0.4),
    f"Multinomial<sample_size = {COUNT}>(odds)": (1.25, 0.6875**0.5),
}


@pytest.mark.parametrize("op", DRAWS)
def test_random_ops_follow_their_distributions_and_their_seed(tmp_path, op):
    text = f"""g (float[{COUNT}] x) => (float[] y, float[] other) {{
        a = {op} y = Cast<to = 1>(a)
        b = {op} other = Cast<to = 1>(b)
    }}"""
    path = save(tmp_path / "m.onnx", text, odds=np.log(np.float32([[1, 1, 2]])))
    x = np.full(COUNT, 0.2, np.float32)
    model = anekit.load(path, seed=7)
    first, other = (draws.ravel() for draws in model(x))
    assert (first.mean(), first.std()) == pytest.approx(DRAWS[op], abs=0.025 * DRAWS[op][1])
    next_call, next_seed = model(x)[0], anekit.load(path, seed=8)(x)[0]
    for unrelated in (other, next_call, next_seed):
        assert abs(np.corrcoef(first, unrelated.ravel())[0, 1]) < 0.025
    model.reset()
    np.testing.assert_array_equal(model(x)[0].ravel(), first)
    np.testing.assert_array_equal(
        command.run(path, {"x": x}, "--seed", 7, "--device", "sim")["y"].ravel(), first
    )


def test_noise_goes_through_the_engine(tmp_path):
    text = f"""g (float[8, {WIDTH}] x) => (float[] y) {{
        mean = MatMul(x, w) noise = RandomNormalLike(mean) z = Add(mean, noise) y = MatMul(z, w)
    }}"""
    path, x = save(tmp_path / "m.onnx", text, w=normal(WIDTH, WIDTH, scale=0.1)), normal(8, WIDTH)
    anekit.compile(path, tmp_path / "out", inputs={"x": x})
    on_cpu, *on_engine = (
        anekit.load(path),
        anekit.load(path, device="sim"),
        anekit.load(tmp_path / "out", device="sim"),
    )
    for _ in range(8):
        expected = on_cpu.run({"x": x})
        for model in on_engine:
            assert_near(model.run({"x": x}), expected, 0.01)
            assert (model.plan.dispatches, model.plan.engine_mac_fraction) == (2, 1)


def test_a_real_bin_has_torchs_phase_in_the_form_that_it_exports(tmp_path):
    text = """g (float[1, 40] x) => (float[] y) {
        bins = STFT(x, hop, , size)
        real = Gather<axis = 3>(bins, zero)
        imaginary = Gather<axis = 3>(bins, unit)
        ratio = Div(imaginary, real)
        angle = Atan(ratio)
        is_above = Greater(imaginary, nought)
        is_left = Less(real, nought)
        up = Add(angle, pi)
        down = Sub(angle, pi)
        turned = Where(is_above, up, down)
        y = Where(is_left, turned, angle)
    }"""
    numbers = {"hop": 5, "size": 20, "zero": 0, "unit": 1, "nought": np.float32(0), "pi": np.float32(np.pi)}
    x = normal(1, 40)
    expected = np.angle(np.fft.rfft(np.lib.stride_tricks.sliding_window_view(x, 20, 1)[:, ::5]))
    assert (expected == expected.dtype.type(np.pi)).any()
    model = anekit.load(save(tmp_path / "m.onnx", text, **numbers))
    np.testing.assert_allclose(model(x=x), expected, atol=1e-4)
    assert np.isfinite(model(x=0 * x)).all() and np.isfinite(model(x=0 * x + 1)).all()


def test_an_array_may_be_changed_in_place_between_calls(tmp_path):
    text = "g (float[?] x) => (int64[1, ?] y, float[?] same) { y = NonZero(x) same = Identity(x) }"
    path = save(tmp_path / "m.onnx", text)
    model, x = anekit.load(path, device="cpu"), np.zeros(50_000, np.float32)
    _, before = model(x)
    for place in range(3):
        x[place] = 1
        assert model(x)[0].tolist() == [list(range(place + 1))]
    assert not before.any()


def test_rounding_that_a_later_stage_magnifies_is_told(tmp_path):
    # The second stage is exact on what it is given, which is the little by which two products differ.
    text = f"""g (float[8, {WIDTH}] x) => (float[] y) {{
        one = MatMul(x, w)
        other = MatMul(x, nearly)
        noise = RandomUniformLike(one)
        nought = Floor(noise)
        same = Add(one, nought)
        y = Sub(same, other)
    }}"""
    w = normal(WIDTH, WIDTH, scale=0.1)
    model = anekit.load(save(tmp_path / "m.onnx", text, w=w, nearly=1.001 * w), device="sim")
    for _ in range(2):
        with pytest.warns(anekit.AccuracyWarning, match="each stage is right, but the output is"):
            model(normal(8, WIDTH))
