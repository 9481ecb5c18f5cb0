"""The Python package, against numpy, PyTorch and the command line."""

import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import anekit
import numpy as np
import pydantic
import pytest
import torch
from torch import nn

import command
from command import FIXTURES, with_long_context

LLAMA = FIXTURES / "models/llama"
CPU, SIM = {"device": "cpu"}, {"device": "sim", "placement": "engine"}
RANDOM = np.random.default_rng(0)
WEIGHT, X = RANDOM.standard_normal((2, 4, 4), np.float32)


def affine(dtype=np.float32):
    graph = anekit.Graph()
    graph.output("y", graph.input("x", (4, 4), dtype) @ WEIGHT + 1)
    return graph


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: (2 - x) * x / 3 + WEIGHT @ x,
        lambda x: 1 / (abs(-x) + 1) ** 2,
        lambda x: x.T[1:, ::-2].reshape(2, 3),
        lambda x: x[-1] - x.mean(0),
        lambda x: x.sum(),
        lambda x: (x * 4).astype(np.int32),
    ],
)
def test_operators_mean_what_they_do_in_numpy(formula):
    graph = anekit.Graph()
    graph.output("y", formula(graph.input("x", X.shape)))
    np.testing.assert_allclose(anekit.load(graph, **CPU)(X), formula(X), rtol=1e-5, atol=1e-6, strict=True)


def test_any_layout_or_faithful_type_is_taken():
    model, whole = anekit.load(affine(), **CPU), np.arange(16).reshape(4, 4)
    strided = np.arange(64).reshape(8, 8)[::2, ::-2]
    for x in (
        whole,
        whole.T,
        strided,
        whole.astype(">f4"),
        whole.astype(np.float16),
        whole.tolist(),
        torch.ones(4, 4),
    ):
        np.testing.assert_allclose(model(x=x), np.asarray(x) @ WEIGHT + 1, rtol=1e-4)
    assert model.run({"x": X})["y"].flags.writeable and model.inputs == [("x", np.float32, (4, 4))]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda model: model(X[:3]), r"cannot have the shape \[3, 4\]"),
        (lambda model: model(X.astype(complex)), "holds complex128"),
        (lambda model: model([["a"]]), "holds <U1"),
        (lambda model: model(np.full((4, 4), 1e300)), "cannot represent"),
        (lambda model: model(z=X), "no input `z`"),
        (lambda model: model(), "is missing"),
        (lambda model: model(X, X), "takes 1 inputs"),
        (lambda _: anekit.load("missing.onnx", **CPU), "missing.onnx"),
        (lambda _: anekit.load(affine(), device="gpu"), "unknown device"),
        (lambda _: anekit.load(affine(), threads=-1), "`threads`"),
        (lambda _: anekit.load(nn.ReLU()), "from_torch"),
        (lambda _: anekit.Graph().input("x", (2, 3)) @ WEIGHT, "inner sizes"),
    ],
)
def test_mistakes_are_input_errors(call, words):
    with pytest.raises(anekit.InputError, match=words):
        call(anekit.load(affine(), **CPU))


@pytest.mark.skipif(sys.platform == "darwin", reason="a Mac may have an engine")
def test_a_missing_engine_is_a_device_error_or_a_note(caplog):
    with pytest.raises(anekit.DeviceError, match="Apple silicon"):
        anekit.load(affine(), device="ane")
    assert anekit.load(affine()).device == "cpu" and "using cpu" in caplog.text


DEFAULT_SHAPE = """[FlexibleShapeInformation = tuple<tuple<string, dict<string, tensor<int32, [?]>>>>(
    (("DefaultShapes", {{"x", [3]}})))]"""


def flexible(folder, attributes=""):
    path = folder / "flexible.mil"
    head = f"func main<ios18>(tensor<fp16, [?]> x) {attributes}"
    path.write_text("program(1.3) { " + head + " { tensor<fp16, [?]> y = relu(x = x); } -> (y); }")
    return path


def train_briefly(folder, **keywords):
    config, text = FIXTURES / "checkpoints/config.json", FIXTURES / "checkpoints/data.txt"
    return anekit.train(config, text, folder, **{"steps": 1, "seq": 16, "batch": 1} | CPU | keywords)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda _: anekit.load(affine(), layers_per_program=0), "`layers_per_program` must be"),
        (lambda _: anekit.verify(affine(), **CPU), 'use `device="sim"` or `device="ane"`'),
        (lambda _: anekit.verify(affine(), text="Hi", device="sim"), "with `inputs`"),
        (lambda _: anekit.LanguageModel(LLAMA, shapes={"x": [1]}, **CPU), "`shapes` does not apply"),
        (lambda _: anekit.LanguageModel(LLAMA, **CPU).generate("Hi", top_p=2), "`top_p` must be"),
        (lambda folder: anekit.estimate(flexible(folder)), 'with `shapes={"x": ...}`'),
        (lambda folder: train_briefly(folder, lr=-1), "`lr` must be"),
        (lambda folder: train_briefly(folder, context=8), "`context` does not apply to training; use `seq`"),
        (lambda folder: [train_briefly(folder), train_briefly(folder, resume=True, seq=8)], "with `seq=16`"),
    ],
)
def test_errors_name_keywords(call, words, tmp_path):
    with pytest.raises(anekit.InputError) as raised:
        call(tmp_path)
    assert words in str(raised.value) and "--" not in str(raised.value)


def test_notes_and_reports_name_keywords(caplog, tmp_path):
    anekit.estimate(flexible(tmp_path, DEFAULT_SHAPE))
    assert "which `shapes` changes" in caplog.text
    on_host = anekit.Graph()
    on_host.output("y", on_host.input("x", (4,), np.int32) + 1)
    assert '`placement="engine"` tries the engine' in repr(anekit.verify(on_host, device="sim"))
    assert "`.fields` and `.to_html()` have all" in repr(anekit.verify(LLAMA, text="Hi", device="sim"))


def test_threads_share_a_model():
    model = anekit.load(affine(), **CPU)
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda scale: model(X * scale), range(400)))
    np.testing.assert_allclose(
        results, [X * scale @ WEIGHT + 1 for scale in range(400)], rtol=1e-3, atol=1e-3
    )


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.main = nn.Sequential(
            *(nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()),
            *(nn.Conv2d(outputs, outputs, 3, 1, 1, groups=outputs), nn.BatchNorm2d(outputs)),
        )
        self.skip = nn.Conv2d(inputs, outputs, 1, 2)

    def forward(self, x):
        return torch.relu(self.main(x) + self.skip(x))


def cnn():
    stem = (nn.Conv2d(3, 16, 7, 2, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(64, 10))
    module, images = nn.Sequential(*stem, Block(16, 32), Block(32, 64), *head), torch.randn(2, 3, 64, 64)
    # This gives the batch norms statistics of their own.
    module(3 * images + 1)
    return module, (images,)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(100, 64)
        layer = nn.TransformerEncoderLayer(64, 4, 128, activation="gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, tokens, unused, padding):
        return self.encoder(self.embedding(tokens), src_key_padding_mask=padding)


def transformer():
    return Transformer(), (torch.randint(100, (2, 12)), torch.zeros(1), torch.arange(12).expand(2, 12) > 8)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:ONNX Preprocess")
@pytest.mark.parametrize("make", [cnn, transformer])
@pytest.mark.parametrize(("options", "tolerance"), [(CPU, 1e-5), (SIM, 1e-2)], ids=["cpu", "sim"])
def test_from_torch_matches_pytorch(make, options, tolerance, figure):
    torch.manual_seed(0)
    module, inputs = make()
    model = anekit.from_torch(module, inputs, **options)
    assert module.training
    expected = module.eval()(*inputs).detach().numpy()
    error = np.linalg.norm(model(*inputs) - expected) / np.linalg.norm(expected)
    figure(f"relative error {error:.1e}")
    assert error < tolerance
    assert options is CPU or (model.plan.engine_mac_fraction > 0.99 and anekit.check(model).ok)


def test_reports_agree_with_the_command_line_and_display(tmp_path):
    graph = anekit.Graph()
    x = graph.input("x", (1, 1, 1, 64), np.float16)
    graph.output("y", graph.op("sin", x=x * x))
    path = tmp_path / "a <b>.mil"
    path.write_text(graph.to_mil())
    check = anekit.check(path, ["m1", "m4"], as_is=True)
    assert not check.ok and ("R-TRIG", "m1") in [(finding.rule, finding.chip) for finding in check.findings]
    verification = anekit.verify(graph, {"x": np.full(x.shape, 300)}, as_is=True, device="sim")
    assert not verification.ok and verification.first_divergence.op == "mul"
    estimate = anekit.estimate(path, chip="m4", placement="engine")
    assert estimate.fields == command.anekit("estimate", path, "--chip", "m4", "--placement", "engine")
    for report in (check, verification, estimate):
        assert (
            report._repr_html_().count("<") == 2
            and "<b>.mil" not in report.to_html()
            and "\n" in repr(report)
        )


def test_text_streams_as_transformers_gives_it():
    expected, model = json.loads((LLAMA / "expected.json").read_text()), anekit.LanguageModel(LLAMA, **CPU)
    stream = model.stream(expected["prompt"], raw=True, temperature=0, max_tokens=32)
    assert "".join(stream) == stream.result.text and stream.result.tokens == expected["greedy"]
    chat = model.generate([{"role": "user", "content": "Hi"}], seed=1, max_tokens=4)
    assert (
        chat.tokens
        == command.anekit("generate", "Hi", "--model", LLAMA, "--seed", 1, "--max-tokens", 4)["tokens"]
    )
    assert len(model.score(expected["text"], 9).logprobs) == 8


def test_schemas_tools_and_log_probabilities(tmp_path):
    class Order(pydantic.BaseModel, extra="forbid"):
        size: Literal["small", "large"]

    model = anekit.LanguageModel(with_long_context(tmp_path), **CPU)
    for schema in (Order, Order.model_json_schema(), json.dumps(Order.model_json_schema())):
        Order.model_validate_json(model.generate("Tea?", schema=schema).text)

    tools = [{"type": "function", "function": {"name": "order", "parameters": Order.model_json_schema()}}]
    messages = [{"role": "user", "content": "Tea?"}]
    answer = model.generate(messages, tools=tools, tool_choice="order")
    [call] = answer.tool_calls
    assert (call.name, list(call.arguments)) == ("order", ["size"])
    messages += [answer.message(), {"role": "tool", "tool_call_id": call.id, "content": "Done"}]
    assert len(model.generate(messages, tools=tools, max_tokens=0).prompt_tokens) > len(answer.prompt_tokens)

    expected = json.loads((LLAMA / "expected.json").read_text())
    bias = {expected["tokens"][5]: 100.0}
    [ours] = model.generate(expected["tokens"][:5], max_tokens=1, logit_bias=bias, logprobs=2).logprobs
    assert (ours.token, len(ours.top)) == (expected["tokens"][5], 2)
    assert ours.logprob == pytest.approx(expected["logprobs"][4], abs=1e-3)

    for prompt, settings, words in [
        ("Hi", {"schema": {"enum": {1}}}, "cannot be written as JSON"),
        ("Hi", {"schema": {"uniqueItems": True}}, "cannot be enforced"),
        ("Hi", {"tools": [{"name": "order"}]}, "must have the form"),
        ([{"role": "user", "text": "Hi"}], {}, "has the key 'text'"),
        ([{"role": "user", "content": ["Hi"]}], {}, "must be a string"),
    ]:
        with pytest.raises(anekit.InputError, match=words):
            model.generate(prompt, **settings)


def test_embeddings_equal_the_command_line():
    folder = FIXTURES / "encoders/bert"
    expected = np.float32(command.anekit("embed", "one", "two words", "--model", folder)["embeddings"])
    np.testing.assert_array_equal(anekit.Embedder(folder, **CPU).embed(["one", "two words"]), expected)


def test_a_trainer_finds_a_weight():
    graph = anekit.Graph()
    error = graph.input("x", X.shape) @ graph.parameter("w", 0 * WEIGHT) - graph.input("y", X.shape)
    trainer = anekit.Trainer((error * error).mean(), lr=0.05, weight_decay=0, decay_steps=400, **CPU)
    for x in RANDOM.standard_normal((400, 4, 4)):
        trainer.step({"x": x, "y": x @ WEIGHT})
    np.testing.assert_allclose(trainer.parameters()["w"], WEIGHT, atol=0.02)


def test_ctrl_c_from_another_thread_ends_training_with_a_checkpoint(tmp_path):
    config, data = FIXTURES / "checkpoints/config.json", FIXTURES / "checkpoints/data.txt"
    interrupt = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        anekit.train(
            config,
            data,
            tmp_path,
            steps=10**7,
            seq=16,
            on_step=lambda step: step.step == 1 and interrupt.start(),
            **CPU,
        )
    done = len((tmp_path / "metrics.jsonl").read_text().splitlines())
    assert anekit.train(config, data, tmp_path, steps=done + 2, resume=True, **CPU).steps == done + 2


def test_ctrl_c_interrupts_one_long_call():
    program = """
import os, signal, threading, anekit, numpy as np
graph = anekit.Graph()
x = graph.input("x", (2048, 2048))
for _ in range(2000):
    x = x @ x
graph.output("y", x)
model = anekit.load(graph, device="cpu", threads=1)
threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
model(np.eye(2048))
"""
    finished = python("-c", program)
    assert finished.returncode == -signal.SIGINT and finished.stderr.endswith("KeyboardInterrupt\n")


def python(*arguments):
    environment = os.environ | {"PYTHONPATH": os.path.dirname(anekit.__path__[0])}
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, env=environment, timeout=60
    )


def test_the_package_holds_the_command():
    finished = python("-m", "anekit", "doctor", "--device", "sim", "--only", "port-order")
    assert finished.returncode == 0 and "passed  port-order" in finished.stdout
    assert python("-m", "anekit", "run", "missing.mil").returncode == 2


def test_the_stubs_match_the_module():
    finished = python("-m", "mypy.stubtest", "anekit._native")
    assert finished.returncode == 0, finished.stdout
