"""Random checkpoints of the newer families, in variants that no fixture has, against transformers."""

import numpy as np
import peft
import pytest
import torch

import make_model_fixtures as fixtures
from command import anekit
from make_model_fixtures import FULL, GRANITE, LINEAR, SLIDING, Fixture, rope

WIDE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "max_position_embeddings": 512}
DELTA = {"linear_num_key_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
GEMMA4 = {"head_dim": 16, "sliding_window": 16, "vocab_size_per_layer_input": fixtures.VOCABULARY}
LONGROPE = rope("longrope", short_factor=[1.0] * 8, long_factor=[1.0 + pair for pair in range(8)])

VARIANTS = {
    "phi3-window": Fixture("phi3", WIDE | {"num_key_value_heads": 4, "sliding_window": 20}),
    "phi3-short": Fixture("phi3", WIDE | LONGROPE | {"original_max_position_embeddings": 256}),
    "smollm3": Fixture("smollm3", WIDE | {"attention_bias": True, "mlp_bias": True}),
    "granite-nope": Fixture(
        "granitemoehybrid",
        WIDE | GRANITE | {"layer_types": [FULL] * 4, "num_local_experts": 0, "shared_intermediate_size": 96},
    ),
    "gemma3-capped": Fixture(
        "gemma3_text",
        WIDE
        | {"num_hidden_layers": 6, "head_dim": 32, "sliding_window": 16, "final_logit_softcapping": 30.0},
    ),
    "gemma4-shared": Fixture(
        "gemma4_text",
        WIDE
        | GEMMA4
        | {
            "global_head_dim": 32,
            "layer_types": [SLIDING, FULL] * 2,
            "num_kv_shared_layers": 2,
            "hidden_size_per_layer_input": 16,
            "final_logit_softcapping": 30.0,
        },
    ),
    "gemma4-overflow": Fixture(
        "gemma4_text",
        WIDE | GEMMA4 | {"num_hidden_layers": 2, "global_head_dim": 16, "hidden_size_per_layer_input": 8},
        update_gain=100_000.0,
    ),
    "lfm2": Fixture(
        "lfm2", WIDE | {"full_attn_idxs": [2], "conv_L_cache": 4, "block_auto_adjust_ff_dim": False}
    ),
    "lfm2-no-attention": Fixture("lfm2", WIDE | {"layer_types": ["conv"] * 4, "block_multiple_of": 32}),
    "qwen3_5": Fixture("qwen3_5_text", WIDE | DELTA | {"head_dim": 32, "linear_num_value_heads": 4}),
    "qwen3_5-tied": Fixture(
        "qwen3_5_text",
        WIDE
        | DELTA
        | {
            "head_dim": 16,
            "linear_num_value_heads": 2,
            "linear_conv_kernel_dim": 2,
            "layer_types": [FULL, LINEAR, LINEAR, LINEAR],
            "attention_bias": True,
            "tie_word_embeddings": True,
        },
    ),
}
TOLERANCES = {"cpu": 1e-3, "sim": 0.03}


def write(folder, fixture):
    """Saves a random model with a text to score, and gives the model as transformers loads it."""
    fixtures.write_tokenizer(folder, legacy=False)
    (folder / "text.txt").write_text(fixtures.TEXT * 2)
    model = fixtures.new_model(fixture)
    with torch.no_grad():
        fixtures.randomise(model, fixture, seed=0)
    return fixtures.save(model, folder, fixture)


def logprobs(reference, tokens):
    with torch.no_grad():
        return reference(torch.tensor([tokens[:-1]]), use_cache=False).logits[0].log_softmax(-1).numpy()


def score_errors(reference, folder, *flags):
    score = anekit("perplexity", folder / "text.txt", "--model", folder, *flags)
    assert not score["warnings"]
    tokens = score["tokens"]
    return np.abs(score["logprobs"] - logprobs(reference, tokens)[range(len(tokens) - 1), tokens[1:]])


@pytest.fixture(scope="module", params=VARIANTS)
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, write(folder, VARIANTS[request.param])


@pytest.mark.parametrize("device", TOLERANCES)
def test_prefill_and_decode(model, device, figure):
    folder, reference = model
    # The last eight tokens that are read make a pass of decoding on the engine.
    errors = score_errors(reference, folder, "--device", device, "--max-tokens", 137)
    figure(f"mean log-probability error: {errors.mean():.4f}, and in decoding {errors[-8:].mean():.4f}")
    assert errors.mean() < TOLERANCES[device]

    flags = ["--model", folder, "--device", device, "--temperature", 0, "--max-tokens", 24, "--ignore-eos"]
    result = anekit("generate", fixtures.TEXT, "--raw", *flags)
    rows = logprobs(reference, result["prompt_tokens"] + result["tokens"])[-24:]
    # Each token is the likeliest, or ties with it within the error that is allowed on either.
    assert (rows.max(-1) - rows[range(24), result["tokens"]]).max() < 2 * TOLERANCES[device]


def test_the_work_is_on_the_engine(model, tmp_path, figure):
    plan = anekit("compile", model[0], "--output", tmp_path / "compiled", "--chip", "m4")
    least = min(entry["engine_mac_fraction"] for entry in plan["entries"].values())
    figure(f"multiply-adds on the engine: {least:.1%}")
    assert least >= 0.95


@pytest.mark.parametrize("name", ["phi3", "granite4", "gemma3", "gemma4", "lfm2", "qwen3_5"])
def test_an_adapter_from_peft(name, tmp_path):
    reference = write(tmp_path, fixtures.FIXTURES[name])
    layers = [path for path, layer in reference.named_modules() if type(layer) is torch.nn.Linear]
    targets = [path for path in layers if "vision" not in path and path != "lm_head"]
    adapted = peft.get_peft_model(reference, peft.LoraConfig(r=2, target_modules=targets))
    generator = torch.Generator().manual_seed(0)
    for path, parameter in adapted.named_parameters():
        if "lora_" in path:
            parameter.data = 0.1 * torch.randn(parameter.shape, generator=generator)
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    errors = score_errors(adapted, tmp_path, "--device", "cpu", "--adapter", tmp_path / "adapter")
    assert errors.max() < 1e-3
