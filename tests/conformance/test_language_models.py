"""Real language models against transformers in fp32."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from command import anekit, shared

# The instruction-tuned model gets its prompt through the chat template.
PROMPTS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "Why is the sky blue?",
    "openai-community/gpt2": "The capital of France is",
}
TEXT = shared("data/tinyshakespeare.txt").read_text()[:4000]
each_chip = pytest.mark.parametrize("chip", ["m1", "m4"])


@dataclass
class Reference:
    model: str
    prompt_tokens: list
    greedy: list
    text_file: Path
    text_tokens: list
    logprobs: np.ndarray

    def generate(self, count, *flags):
        limits = ["--temperature", 0, "--max-tokens", count, "--ignore-eos"]
        return anekit("generate", PROMPTS[self.model], "--model", self.model, *limits, *flags)

    def logprob_errors(self, count, *flags):
        score = anekit("perplexity", self.text_file, "--model", self.model, "--max-tokens", count, *flags)
        assert score["tokens"] == self.text_tokens[:count]
        return np.abs(score["logprobs"] - self.logprobs[: count - 1])


@pytest.fixture(scope="module", params=PROMPTS, ids=["smollm2", "gpt2"])
def reference(request, tmp_path_factory):
    name, prompt = request.param, PROMPTS[request.param]
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    prompt_tokens, text_tokens = tokenizer.encode(prompt), tokenizer.encode(TEXT)[:256]
    assert len(text_tokens) == 256
    with torch.no_grad():
        continued = model.generate(torch.tensor([prompt_tokens]), do_sample=False, max_new_tokens=32)
        logprobs = model(torch.tensor([text_tokens])).logits[0].log_softmax(-1)[range(255), text_tokens[1:]]
    text_file = tmp_path_factory.mktemp("text") / "text.txt"
    text_file.write_text(TEXT)
    greedy = continued[0, len(prompt_tokens) :].tolist()
    return Reference(name, prompt_tokens, greedy, text_file, text_tokens, logprobs.numpy())


def test_cpu_generates_the_same_32_tokens(reference):
    result = reference.generate(32, "--device", "cpu")
    assert result["prompt_tokens"] == reference.prompt_tokens
    assert result["tokens"] == reference.greedy


def test_cpu_scores_256_tokens(reference, figure):
    errors = reference.logprob_errors(256, "--device", "cpu")
    figure(f"log-probability error: mean {errors.mean():.6f}, worst {errors.max():.6f}")
    assert errors.mean() < 0.01


@each_chip
def test_sim_scores_128_tokens(reference, chip, figure):
    errors = reference.logprob_errors(128, "--device", "sim", "--chip", chip)
    figure(f"log-probability error: mean {errors.mean():.4f}, worst {errors.max():.4f}")
    assert errors.mean() < 0.03


@each_chip
def test_sim_generates_the_same_8_tokens(reference, chip):
    # The first test shows that these are the CPU engine's too.
    assert reference.generate(8, "--device", "sim", "--chip", chip)["tokens"] == reference.greedy[:8]
