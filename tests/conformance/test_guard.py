"""Models on which plain fp16 is silently wrong, and verdicts on them, against ONNX Runtime and PyTorch."""

import json
import re
import shutil

import anekit as package
import coremltools as ct
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from command import FIXTURES, anekit, attempt
from serving import events, serve

SIM = ("--device", "sim")
ENGINE = (*SIM, "--placement", "engine")


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


class Graph:
    """An ONNX model in its text format, with a file of inputs and the right answer to them."""

    def __init__(self, folder, body, inputs, constants=None):
        self.path, self.inputs = folder / "model.onnx", folder / "inputs.npz"
        kinds = {"float32": "float", "int64": "int64"}
        ports = ", ".join(
            f"{kinds[array.dtype.name]}{list(array.shape)} {name}" for name, array in inputs.items()
        )
        model = onnx.parser.parse_model(
            f'<ir_version: 9, opset_import: ["" : 20]> g ({ports}) => (y) {{ {body} }}'
        )
        model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        for name, value in (constants or {}).items():
            array = np.asarray(value)
            array = array.astype(np.float32) if array.dtype == np.float64 else array
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        onnx.save(model, self.path)
        np.savez(self.inputs, **inputs)
        (self.right,) = onnxruntime.InferenceSession(self.path).run(None, inputs)

    def run(self, *flags, model=None):
        """The answer, and what the command printed."""
        written = self.path.with_name("outputs.npz")
        result = anekit("run", model or self.path, "--input", self.inputs, "--output", written, *flags)
        with np.load(written) as outputs:
            return outputs["y"], result

    def error(self, answer):
        return np.nan_to_num(np.linalg.norm(answer - self.right) / np.linalg.norm(self.right), nan=np.inf)

    def verify(self, *flags, model=None):
        finished = attempt("verify", model or self.path, "--input", self.inputs, "--json", *flags)
        found = json.loads(finished.stdout)
        assert finished.returncode == (0 if found["ok"] else 1), finished.stderr
        return found


VARIANCE = """mean = ReduceMean(x, last)  squares = Mul(x, x)  total = ReduceSum(squares, last)
    second = Mul(total, share)  mean_squared = Mul(mean, mean)  variance = Sub(second, mean_squared)
    deviation = Sqrt(variance)  centred = Sub(x, mean)  y = Div(centred, deviation)"""
SPECTRUM = "bins = MatMul(x, w)  power = Mul(bins, bins)  floored = Max(power, least)  y = Log(floored)"
SPECTRUM_CONSTANTS = {"w": noise(128, 48, seed=1), "least": 1e-10}
MENDED_BY_SCALING = {
    "spelt norm": (VARIANCE, {"x": 20 * noise(1, 32, 384)}, {"last": [2], "share": 1 / 384}),
    "quiet spectrum": (SPECTRUM, {"x": 1e-5 * noise(32, 128)}, SPECTRUM_CONSTANTS),
    "loud spectrum": (SPECTRUM, {"x": 2000 * noise(32, 128)}, SPECTRUM_CONSTANTS),
    "response norm": ("y = LRN<size = 3>(x)", {"x": 300 + noise(1, 4, 2, 2)}, {}),
    "small norm": (
        "y = LayerNormalization<epsilon = 1e-6>(x, gain)",
        {"x": 3e-4 + 1e-4 * noise(2, 4096)},
        {"gain": np.ones(4096)},
    ),
    "cube": (
        "cubed = Pow(x, three)  y = Mul(cubed, small)",
        {"x": 90 * noise(8, 64)},
        {"three": 3.0, "small": 1e-6},
    ),
}


@pytest.mark.parametrize("chip", ["m1", "m4"])
@pytest.mark.parametrize("name", MENDED_BY_SCALING)
def test_what_scaling_mends_stays_on_the_engine(name, chip, tmp_path):
    graph = Graph(tmp_path, *MENDED_BY_SCALING[name])
    assert graph.error(graph.run(*ENGINE, "--chip", chip, "--guard", "off")[0]) > 0.05
    for flags in (SIM, ENGINE):
        answer, result = graph.run(*flags, "--chip", chip)
        assert graph.error(answer) < 0.005 and result["warnings"] == []
    assert result["engine_mac_fraction"] == 1
    assert graph.verify("--chip", chip)["ok"] and not graph.verify("--chip", chip, "--guard", "off")["ok"]


def test_a_nan_is_kept_from_the_engine(tmp_path):
    inputs = {"x": np.float32([4, np.nan, -2])}
    graph = Graph(tmp_path, "bad = IsNaN(x)  y = Where(bad, zero, x)", inputs, {"zero": 0.0})
    for flags in (SIM, ENGINE):
        assert graph.run(*flags)[0].tolist() == [4, 0, -2]


@pytest.mark.parametrize("axis", [1, 2])
def test_ruined_scores_beside_large_boxes_are_mended_or_reported(axis, tmp_path):
    body = f"""raised = Add(logits, offset)  back = Sub(raised, offset)  scores = Sigmoid(back)
        boxes = MatMul(corners, w)  joined = Concat<axis = 1>(boxes, scores)
        y = Transpose<perm = {[0, 1, 2] if axis == 1 else [0, 2, 1]}>(joined)"""
    inputs = {"corners": noise(1, 4, 512), "logits": 3 * noise(1, 20, 512), "offset": np.float32([30000])}
    graph = Graph(tmp_path, body, inputs, {"w": 20 * noise(512, 512)})
    answer, result = graph.run(*ENGINE)
    assert graph.error(answer) < 0.01, "the whole tensor looks right"
    (warning,) = result["warnings"]
    assert f"20 small channels along axis {axis}" in warning and "at sub `back`" in warning
    assert graph.verify(*ENGINE)["first_divergence"]["name"] == "back"
    assert not graph.verify("--guard", "off")["ok"]
    (finding,) = [
        one
        for one in anekit("check", graph.path, "-i", graph.inputs, *ENGINE)["findings"]
        if one["rule"] == "WRONG"
    ]
    assert finding["message"] == warning

    answer, result = graph.run(*SIM)
    assert np.abs(answer - graph.right).take(range(4, 24), axis).max() < 0.01
    assert result["warnings"] == [] and result["engine_mac_fraction"] == 1
    found = graph.verify()
    assert found["ok"] and {"raised", "back"} <= {op["name"] for op in found["host_ops"]}


def test_a_model_that_only_the_host_gets_right_diverges(tmp_path):
    inputs = {"x": noise(64), "offset": np.float32([30000])}
    graph = Graph(tmp_path, "up = Add(x, offset)  y = Sub(up, offset)", inputs)
    assert graph.error(graph.run(*SIM)[0]) == 0
    found = graph.verify()
    assert (found["first_divergence"]["name"], found["dispatches"]) == ("y", 0)
    assert "every op on the host" in found["first_divergence"]["fix"]


def test_an_overflow_inside_a_sigmoid_is_no_alarm(tmp_path):
    x = np.repeat(np.float32([9, -50]), 2048).reshape(64, 64)
    x[0, 0] = 0.49
    graph = Graph(
        tmp_path, "up = Add(x, o)  down = Sub(up, o)  y = Sigmoid(down)", {"x": x, "o": x * 0 + 1500}
    )
    for flags in (SIM, ENGINE, ("--guard", "off")):
        found = graph.verify(*flags)
        assert found["ok"] and found["dispatches"] == 1


def test_verify_compares_with_the_weights_as_they_are_stored(tmp_path):
    sizes = np.where(np.arange(256) < 8, 300, 1).astype(np.float32)
    graph = Graph(
        tmp_path, "y = MatMul(x, w)", {"x": noise(64, 256) / sizes}, {"w": noise(256, 256) * sizes[:, None]}
    )
    found = graph.verify("--weights", "int4")
    assert found["first_divergence"]["cause"] == "compressed weights"
    assert found["outputs"][0]["error"] == pytest.approx(
        graph.error(graph.run(*SIM, "--weights", "int4")[0]), 0.01
    )


def test_verify_is_never_ok_with_nothing_compared(tmp_path):
    graph = Graph(tmp_path, "root = Sqrt(x)  y = Add(root, x)", {"x": -1 - np.abs(noise(4, 64))})
    for flags in (SIM, ("--guard", "off")):
        assert graph.verify(*flags)["first_divergence"]["name"] == "root"


def test_verify_shows_a_calibrated_folders_own_layers(tmp_path):
    graph = Graph(tmp_path, *MENDED_BY_SCALING["spelt norm"])
    anekit("compile", graph.path, "-o", tmp_path / "plan", "--input", graph.inputs)
    found = graph.verify(model=tmp_path / "plan")
    layers = {layer["name"]: layer for layer in found["layers"]}
    assert found["ok"] and max(layer["error"] for layer in layers.values()) < 0.01
    assert layers["total"]["largest"] > 65504 and layers["total"]["headroom"] > 16


@pytest.mark.parametrize("is_fused", [True, False])
def test_a_mask_is_not_taken_for_data(is_fused, tmp_path):
    # Returning the weights keeps the attention in separate ops.
    ending = "y = MatMul(mixed, w)" if is_fused else "y = Concat<axis = 2>(mixed, weights)"
    body = f"""hidden = Sub(one, keep)  mask = Mul(hidden, low)  q = MatMul(x, w)
        k = Transpose<perm = [0, 2, 1]>(q)  scores = MatMul(q, k)  masked = Add(scores, mask)
        weights = Softmax(masked)  mixed = MatMul(weights, q)
        {ending}"""
    inputs = {"x": noise(1, 64, 512), "keep": np.float32(np.arange(64) < 40)[None, None]}
    graph = Graph(
        tmp_path, body, inputs, {"w": noise(512, 512) / 100, "one": 1.0, "low": np.finfo(np.float32).min}
    )
    entry = anekit("compile", graph.path, "-o", tmp_path / "plan", "--calibrate", graph.inputs)["entries"][
        "main"
    ]
    assert (entry["dispatches"], entry["engine_mac_fraction"]) == (1, 1)
    assert graph.error(graph.run(*SIM, model=tmp_path / "plan")[0]) < 0.005


def test_a_product_of_constants_is_not_left_for_the_host(tmp_path):
    constants = {"queries": noise(100, 256), "w": noise(256, 256) / 16}
    graph = Graph(
        tmp_path, "projected = MatMul(queries, w)  y = MatMul(x, projected)", {"x": noise(64, 100)}, constants
    )
    (plan,) = anekit("check", graph.path)["plans"]
    assert (plan["host_ops"], plan["dispatches"]) == (0, 1)
    assert graph.error(graph.run(*SIM)[0]) < 0.005


def test_input_gives_shapes_and_ranges_to_check_estimate_and_compile(tmp_path):
    inputs = {"x": 1000 * noise(64, 64), "shape": np.array([32, 128])}
    graph = Graph(tmp_path, "r = Reshape(x, shape)  s = Mul(r, r)  y = Sqrt(s)", inputs)
    for command in (["check"], ["estimate"], ["compile", "-o", tmp_path / "plan"]):
        refused = attempt(*command, graph.path)
        assert refused.returncode == 2 and "`shape`" in refused.stderr and "--input" in refused.stderr
        assert attempt(*command, graph.path, "--input", graph.inputs).returncode == 0
    assert graph.error(graph.run(*SIM, model=tmp_path / "plan")[0]) < 0.005
    assert anekit("check", graph.path, "--input", graph.inputs)["ranges_judged"]
    assert not anekit("check", tmp_path / "plan")["ranges_judged"]
    assert "ranges were not judged" in attempt("check", tmp_path / "plan").stdout
    assert package.check(graph.path, inputs=inputs).fields["ranges_judged"]
    assert package.estimate(graph.path, inputs=[inputs, inputs]).ms > 0
    assert package.compile(graph.path, tmp_path / "plan", inputs=inputs)[0].dispatches == 1


def test_a_residual_network_needs_no_op_for_its_scales(tmp_path):
    blocks, constants = ["r0 = Relu(x)"], {"bias": noise(64) / 100}
    for n in range(12):
        constants |= {f"v{n}": noise(64, 64, 3, 3, seed=n) / 40, f"w{n}": noise(64, 64, 1, 1, seed=n) / 20}
        blocks += [f"a{n} = Conv<pads = [1, 1, 1, 1]>(r{n}, v{n}, bias)  b{n} = Relu(a{n})"]
        blocks += [f"c{n} = Conv(b{n}, w{n}, bias)  d{n} = Add(c{n}, r{n})  r{n + 1} = Relu(d{n})"]
    blocks[0] = "r0 = Conv(x, w0)"
    graph = Graph(
        tmp_path, "\n".join([*blocks, "y = Conv(r12, w1)"]), {"x": noise(1, 64, 28, 28) / 10}, constants
    )
    counts, times = [], []
    for guard in ("off", "on"):
        anekit("compile", graph.path, "-o", tmp_path / "plan", "--input", graph.inputs, "--guard", guard)
        text = (tmp_path / "plan/programs/000/model.mil").read_text()
        counts.append(
            {kind: len(re.findall(f"= {kind}\\(", text)) for kind in ("conv", "add", "mul", "reduce_max")}
        )
        times.append(anekit("estimate", graph.path, "--input", graph.inputs, "--guard", guard)["ms"])
    assert counts[0] == {"conv": 26, "add": 12, "mul": 1, "reduce_max": 0}
    assert counts[1]["reduce_max"] > 0 and times[0] < times[1] <= 1.05 * times[0]
    assert graph.error(graph.run(*SIM, model=tmp_path / "plan")[0]) < 0.005


def test_a_check_is_paid_for_once(tmp_path, monkeypatch):
    monkeypatch.setenv("ANEKIT_CACHE_DIR", str(tmp_path / "cache"))
    graph = Graph(tmp_path, *MENDED_BY_SCALING["spelt norm"])
    first, _ = graph.run(*SIM)
    files = {path: path.stat().st_ino for path in (tmp_path / "cache").iterdir()}
    assert sorted(path.name.split("-")[0] for path in files) == ["plan", "ranges"]
    assert (graph.run(*SIM)[0] == first).all()
    assert {path: path.stat().st_ino for path in (tmp_path / "cache").iterdir()} == files


@pytest.mark.parametrize("device", [("--device", "cpu"), SIM, ENGINE])
def test_a_mask_that_conversion_made_infinite(device, tmp_path):
    class Attention(torch.nn.Module):
        def forward(self, x, keep):
            mask = (1 - keep) * torch.finfo(torch.float32).min
            return torch.softmax(x @ x.transpose(1, 2) / 8 + mask, -1) @ x

    inputs = {"x": noise(1, 16, 32), "keep": np.float32(np.arange(16) < 9)[None, None]}
    tensors = tuple(map(torch.from_numpy, inputs.values()))
    converted = ct.convert(
        torch.jit.trace(Attention().eval(), tensors),
        inputs=[ct.TensorType(name, array.shape) for name, array in inputs.items()],
        outputs=[ct.TensorType("y")],
        minimum_deployment_target=ct.target.iOS18,
        skip_model_load=True,
    )
    converted.save(str(tmp_path / "model.mlpackage"))
    np.savez(tmp_path / "inputs.npz", **inputs)
    result = anekit("run", tmp_path / "model.mlpackage", "--input", tmp_path / "inputs.npz", *device)
    np.testing.assert_allclose(result["outputs"]["y"]["values"], Attention()(*tensors).flatten(), atol=0.01)


def changed_copy(name, folder, change):
    shutil.copytree(FIXTURES / name, folder)
    weights = load_file(folder / "model.safetensors")
    for key, tensor in weights.items():
        change(key, tensor)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def loud_llama(tmp_path_factory):
    """Its residual stream is far past fp16."""
    factors = {"down_proj": 300, "up_proj": 1000}
    folder = tmp_path_factory.mktemp("loud") / "llama"
    return changed_copy(
        "models/llama", folder, lambda key, tensor: tensor.mul_(factors.get(key.split(".")[-2], 1))
    )


GREEDY = ("generate", "Long ago", "--raw", "--temperature", 0, "--ignore-eos", "--max-tokens", 12)


def test_a_language_model_is_fitted_to_built_in_text(loud_llama, tmp_path):
    anekit("compile", loud_llama, "-o", tmp_path / "plan", "--placement", "engine")
    results = [anekit(*GREEDY, "-m", model, *ENGINE) for model in (loud_llama, tmp_path / "plan")]
    prompt = torch.tensor([results[0]["prompt_tokens"]])
    reference = transformers.AutoModelForCausalLM.from_pretrained(loud_llama, dtype=torch.float32)
    text = reference.generate(prompt, do_sample=False, max_new_tokens=12, eos_token_id=None)
    right = text[0, -12:].tolist()
    best, second = reference(text).logits[0, -13:-1].topk(2).values.T
    assert (best - second).min() > 0.1, "fp16 may break a near tie either way; choose another prompt"
    assert [(result["tokens"], result["warnings"]) for result in results] == [(right, [])] * 2
    assert anekit(*GREEDY, "-m", loud_llama, *ENGINE, "--guard", "off")["tokens"] != right
    plans = anekit("check", loud_llama, "--input", "Some words", "--placement", "engine")["plans"]
    assert [plan["engine_mac_fraction"] for plan in plans] == [1, 1]


def test_every_front_end_warns_of_a_language_model_that_is_wrong(loud_llama, tmp_path):
    folder = tmp_path / "plan"
    anekit("compile", loud_llama, "-o", folder, "--placement", "engine", "--guard", "off")
    finished = attempt(*GREEDY, "-m", folder, *SIM, "--json")
    warning = json.loads(finished.stdout)["warnings"][0]
    assert (
        "goes wrong at" in warning
        and "model.layers.0" in warning
        and f"warning: {warning}" in finished.stderr
    )
    (tmp_path / "text.txt").write_text("Once upon a time")
    assert anekit("perplexity", tmp_path / "text.txt", "-m", folder, *SIM)["warnings"]
    with pytest.warns(package.AccuracyWarning, match="model.layers.0"):
        assert package.LanguageModel(folder, device="sim").generate("Once", raw=True, max_tokens=2).warnings
    with serve("--model", folder, *SIM) as server:
        request = {"prompt": "Once", "max_tokens": 2}
        assert server.ask("/v1/completions", request)[1]["warnings"]
        assert events(server.start("/v1/completions", request | {"stream": True}).getresponse())[-1][
            "warnings"
        ]


def test_an_encoder_is_fitted_to_built_in_text_or_else_warned_of(tmp_path):
    def amplify(key, tensor):
        if key.endswith("dense.weight") and "attention" not in key and "pooler" not in key:
            tensor.mul_(1000)

    model = changed_copy("encoders/bert", tmp_path / "bert", amplify)
    right = anekit("embed", "The harbour", "-m", model, "--device", "cpu")["embeddings"]
    result = anekit("embed", "The harbour", "-m", model, *ENGINE)
    np.testing.assert_allclose(result["embeddings"], right, atol=0.01)
    assert result["warnings"] == []
    anekit("compile", model, "-o", tmp_path / "plan", "--placement", "engine", "--guard", "off")
    assert anekit("embed", "The harbour", "-m", tmp_path / "plan", *SIM)["warnings"]
    with pytest.warns(package.AccuracyWarning, match="goes wrong at"):
        package.Embedder(tmp_path / "plan", device="sim").embed("The harbour")
    with serve("--embed", tmp_path / "plan", *SIM) as server:
        assert server.ask("/v1/embeddings", {"input": "The harbour"})[1]["warnings"]


def test_python_warns_of_a_graph(tmp_path):
    inputs = {"x": noise(64), "offset": np.float32([30000])}
    graph = Graph(tmp_path, "up = Add(x, offset)  y = Sub(up, offset)", inputs)
    with pytest.warns(package.AccuracyWarning, match='goes wrong at sub `y`; drop `placement="engine"`'):
        package.load(graph.path, device="sim", placement="engine")(**inputs)


@pytest.mark.parametrize("number", [float("nan"), float("inf")])
@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_a_weight_that_is_not_finite_is_named(number, device, tmp_path):
    (tmp_path / "text.txt").write_text("Once upon a time")
    for name, tensor, commands in [
        (
            "models/llama",
            "layers.1.mlp.up_proj.weight",
            [("generate", "Hi"), ("perplexity", tmp_path / "text.txt")],
        ),
        ("encoders/bert", "layer.0.intermediate.dense.weight", [("embed", "Hi")]),
    ]:

        def spoil(key, weight, tensor=tensor):
            if key.endswith(tensor):
                weight[3, 5] = number

        model = changed_copy(name, tmp_path / name, spoil)
        for command in commands:
            finished = attempt(*command, "-m", model, "--device", device)
            assert finished.returncode == 2 and f"{tensor}` holds a NaN or an infinity" in finished.stderr
