"""Training runs on real text, whose results transformers and PEFT must read as we do."""

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from command import anekit, shared

DATA = shared("data/tinyshakespeare.txt")
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The end of the data is held out from training.
HELD_OUT = DATA.read_text()[-4000:]


def train(folder, *flags):
    return anekit("train", "--data", DATA, "--out", folder, "--device", "cpu", *flags)


def score(scratch, *flags):
    text = scratch / "text.txt"
    text.write_text(HELD_OUT)
    return anekit("perplexity", text, "--max-tokens", 64, "--device", "cpu", *flags)


def logprobs(model, tokens):
    with torch.no_grad():
        logits = model(torch.tensor([tokens])).logits[0]
    return logits.log_softmax(-1)[range(len(tokens) - 1), tokens[1:]].numpy()


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return folder, train(folder, "--model", "tiny", "--steps", 300)


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    flags = ["--lora", 8, "--steps", 8, "--seq", 128, "--batch", 1, "--validation-batches", 4]
    return folder, train(folder, "--model", SMOLLM2, *flags)


@pytest.mark.training
def test_tiny_learns_with_the_default_settings(tiny, figure):
    _, result = tiny
    figure(f"validation loss {result['validation_loss']:.3f} nats per byte")
    assert result["validation_loss"] < 2.3


@pytest.mark.training
def test_tiny_learns_as_well_on_the_simulator(tiny, tmp_path, figure):
    flags = ["--model", "tiny", "--steps", 300, "--device", "sim"]
    loss = anekit("train", "--data", DATA, "--out", tmp_path, *flags)["validation_loss"]
    figure(f"validation loss {loss:.3f} nats per byte")
    assert loss < 2.3 and loss == pytest.approx(tiny[1]["validation_loss"], rel=0.03)


@pytest.mark.parametrize("chip", ["m1", "m4"])
def test_stories110m_trains_on_the_engine_with_few_programs(chip):
    plan = anekit(
        "train", "--model", "stories110m", "--seq", 256, "--dry-run", "--device", "sim", "--chip", chip
    )
    assert plan["engine_mac_fraction"] >= 0.99 and plan["compiles"] <= 20


def test_a_step_of_stories110m_keeps_its_weights_and_logits_on_the_engine():
    step = ["--seq", 256, "--accumulate", 10, "--chip", "m4"]
    plan = anekit("train", "--model", "stories110m", *step, "--dry-run", "--device", "sim")
    assert plan["host_bytes_per_step"] / 10 <= 60e6
    assert anekit("estimate", "stories110m", "--train", *step)["ms"] <= 910


def test_transformers_gets_our_perplexity(tmp_path):
    folder = tmp_path / "tiny"
    train(folder, "--model", "tiny", "--steps", 20)
    ours = score(tmp_path, "--model", folder)
    tokens = AutoTokenizer.from_pretrained(folder).encode(HELD_OUT)[:64]
    model, loading = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    assert ours["tokens"] == tokens
    assert ours["perplexity"] == pytest.approx(np.exp(-logprobs(model, tokens).mean()), rel=1e-3)


def test_lora_lowers_the_validation_loss(adapter, figure):
    _, result = adapter
    figure(f"validation loss {result['first_validation_loss']:.3f} to {result['validation_loss']:.3f}")
    assert result["validation_loss"] < result["first_validation_loss"] - 0.02


def test_peft_gets_our_log_probabilities(adapter, tmp_path, figure):
    folder, _ = adapter
    ours = score(tmp_path, "--model", SMOLLM2, "--adapter", folder)
    base = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    unadapted = logprobs(base, ours["tokens"])
    adapted = logprobs(PeftModel.from_pretrained(base, folder), ours["tokens"])
    error, effect = np.abs(ours["logprobs"] - adapted).mean(), np.abs(adapted - unadapted).mean()
    figure(f"mean log-probability error {error:.6f}, where the adapter changes them by {effect:.3f}")
    assert error < 0.001
    assert effect > 0.02
