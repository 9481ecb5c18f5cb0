"""Every rung of the ladder of contexts on `sim`, against transformers."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from command import anekit, shared

MODELS = Path(__file__).parents[1] / "fixtures/models"
CONTEXT = 8192
TEXT = shared("data/tinyshakespeare.txt").read_text()[:20000]


@pytest.fixture(scope="module", params=["llama", "qwen2", "qwen3"])
def model(request, tmp_path_factory):
    """A small random model that is allowed a long context. The Qwens have a layer with a window."""
    folder = tmp_path_factory.mktemp("long") / request.param
    shutil.copytree(MODELS / request.param, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": CONTEXT}))
    (folder / "text.txt").write_text(TEXT)
    return folder, AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def logprobs(reference, tokens):
    with torch.no_grad():
        return reference(torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1).numpy()


# The last eight tokens of each length are a pass of decoding.
@pytest.mark.parametrize(("first", "count"), [(0, 265), (512, 777), (2048, 2569)])
def test_scores_on_each_rung(model, first, count, figure):
    folder, reference = model
    flags = ["--model", folder, "--context", CONTEXT, "--device", "sim", "--max-tokens", count]
    score = anekit("perplexity", folder / "text.txt", *flags)
    tokens = score["tokens"]
    errors = np.abs(score["logprobs"] - logprobs(reference, tokens)[range(count - 1), tokens[1:]])
    prefill, decode = errors[first:-8].mean(), errors[-8:].mean()
    figure(f"mean log-probability error: prefill {prefill:.4f}, decode {decode:.4f}")
    assert max(prefill, decode) < 0.03
    assert not score["warnings"]


@pytest.mark.parametrize("edge", [512, 2048])
def test_generation_climbs_a_step(model, edge):
    folder, reference = model
    flags = ["--model", folder, "--device", "sim", "--temperature", 0, "--max-tokens", 48, "--ignore-eos"]
    result = anekit("generate", "7" * (edge - 24), "--raw", *flags)
    assert len(result["prompt_tokens"]) < edge < len(result["prompt_tokens"] + result["tokens"])
    rows = logprobs(reference, result["prompt_tokens"] + result["tokens"])[-48:]
    # Each token is the likeliest, or ties with it within the error that is allowed on either.
    assert (rows.max(-1) - rows[range(48), result["tokens"]]).max() < 0.06
