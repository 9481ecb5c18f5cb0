"""Writes the tiny random checkpoints in tests/fixtures/models, with transformers' answers for each,
and the adapters for them in tests/fixtures/adapters, with PEFT's.

Usage: python scripts/make_model_fixtures.py [NAME ...]

Needs torch, transformers 5 and peft. Without names, it writes them all.
"""

import copy
import itertools
import json
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

ROOT = Path(__file__).resolve().parent.parent / "tests" / "fixtures" / "models"
ADAPTER_ROOT = ROOT.parent / "adapters"

TEXT = "The sky is blue because air scatters short waves of light far more than long ones, as Rayleigh found."
PROMPT = "Why is the sky blue?"
GREEDY_TOKENS = 32
# Each greedy choice leads by this much, so that 16-bit arithmetic makes the same one.
MARGIN = 0.1
# The most often that one token may be chosen: a model stuck in a loop would hide mistakes.
REPEATS = 4

SPECIAL_TOKENS = ["<|end|>", "<|start|>"]
MERGES = [("t", "h"), ("th", "e")]
END, START, VOCABULARY = 258, 259, 260
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ bos_token + message.role + '\\n' + message.content + eos_token + '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token + 'assistant\\n' }}{% endif %}"
)

COMMON = {"vocab_size": VOCABULARY, "bos_token_id": START, "eos_token_id": END}
LLAMA_LIKE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
# These norms store their gains less 1.
GAINS_FROM_ONE = ("Gemma3RMSNorm", "Qwen3_5RMSNorm")
GPT2 = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 128}


@dataclass
class Fixture:
    model_type: str
    config: dict[str, Any] = field(default_factory=dict)
    dtype: torch.dtype = torch.bfloat16
    shard_size: str = "1GB"
    # Saved as transformers 4 and earlier would have.
    legacy: bool = False
    # The keys of a model that also reads images, around `config`.
    wrapper: dict[str, Any] | None = None
    # Keys of the text model as published repositories spell them. None takes a key out.
    published: dict[str, Any] = field(default_factory=dict)
    # Multiplies the gains of the norms whose results join Gemma's residual stream.
    update_gain: float = 1.0


def rope(kind: str, **parameters: object) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1000.0, **parameters}}


GRANITE = {
    "embedding_multiplier": 1.25,
    "residual_multiplier": 1.5,
    "attention_multiplier": 0.45,
    "logits_scaling": 0.9,
}
GEMMA = {"head_dim": 16, "sliding_window": 12}
GEMMA_TABLE_DIVISOR = 4
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
VISION = {"hidden_size": 4, "intermediate_size": 4, "patch_size": 2}
VISION_LAYERS = {"num_hidden_layers": 1, "num_attention_heads": 1}

FIXTURES = {
    "llama": Fixture("llama", {"tie_word_embeddings": True}),
    "llama-sharded": Fixture(
        "llama",
        {"attention_bias": True, "mlp_bias": True}
        | rope(
            "llama3",
            factor=8.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=64,
        ),
        shard_size="30KB",
        legacy=True,
    ),
    "llama-yarn": Fixture(
        "llama",
        {"head_dim": 16} | rope("yarn", factor=4.0, original_max_position_embeddings=64, beta_fast=4.0),
        torch.float16,
    ),
    "llama-linear": Fixture(
        "llama",
        {"num_key_value_heads": 1, "tie_word_embeddings": True} | rope("linear", factor=2.0),
        torch.float32,
        legacy=True,
    ),
    "llama-dynamic": Fixture(
        "llama", {"num_key_value_heads": 4, "hidden_act": "relu"} | rope("dynamic", factor=2.0)
    ),
    "mistral": Fixture("mistral", {"sliding_window": 8, "rms_norm_eps": 0.05}),
    "qwen2": Fixture(
        "qwen2", {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1}, legacy=True
    ),
    "qwen3": Fixture(
        "qwen3",
        {
            "head_dim": 16,
            "tie_word_embeddings": True,
            "use_sliding_window": True,
            "sliding_window": 12,
            "layer_types": ["sliding_attention", "full_attention"],
        },
    ),
    "gpt2": Fixture("gpt2", {"n_inner": 32}, torch.float32),
    "gpt2-legacy": Fixture(
        "gpt2",
        {"activation_function": "gelu", "scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True},
        torch.float16,
        legacy=True,
    ),
    # As Phi-4-mini. The greedy text passes the original length halfway.
    "phi3": Fixture(
        "phi3",
        {"num_attention_heads": 2, "num_key_value_heads": 1, "original_max_position_embeddings": 36}
        | rope(
            "longrope",
            partial_rotary_factor=0.75,
            short_factor=[1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
            long_factor=[1.5, 2.0, 3.0, 4.0, 6.0, 8.0],
        ),
        legacy=True,
    ),
    "smollm3": Fixture(
        "smollm3", {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 12}
    ),
    "granite": Fixture("granite", GRANITE | {"tie_word_embeddings": True}),
    "granite4": Fixture(
        "granitemoehybrid",
        GRANITE
        | {
            "layer_types": [FULL, FULL],
            "num_local_experts": 0,
            "shared_intermediate_size": 40,
            "position_embedding_type": "rope",
            "mamba_n_heads": 4,
        },
        published={"layer_types": ["attention", "attention"]},
    ),
    "gemma3": Fixture(
        "gemma3",
        GEMMA
        | {
            "layer_types": [SLIDING, FULL],
            "query_pre_attn_scalar": 24,
            "rope_parameters": {
                FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1000.0},
                SLIDING: {"rope_type": "default", "rope_theta": 100.0},
            },
        },
        wrapper={"vision_config": VISION | VISION_LAYERS | {"image_size": 4}, "mm_tokens_per_image": 4},
        published={
            "layer_types": None,
            "rope_parameters": None,
            "sliding_window_pattern": 2,
            "rope_theta": 1000.0,
            "rope_local_base_freq": 100.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    # Its residual stream passes 65,504, as that of the real models does.
    "gemma3-overflow": Fixture("gemma3_text", GEMMA | {"layer_types": [SLIDING, FULL]}, update_gain=40_000.0),
    # As E2B.
    "gemma4": Fixture(
        "gemma4",
        GEMMA
        | {
            "num_hidden_layers": 5,
            "intermediate_size": 16,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "head_dim": 8,
            "global_head_dim": 16,
            "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "vocab_size_per_layer_input": VOCABULARY,
            "hidden_size_per_layer_input": 16,
            "final_logit_softcapping": 10.0,
        },
        wrapper={"vision_config": VISION | VISION_LAYERS | {"head_dim": 4, "position_embedding_size": 4}},
        published={"per_layer_config": None, "global_head_dim": 16},
    ),
    # As 31B.
    "gemma4-text": Fixture(
        "gemma4_text",
        GEMMA
        | {
            "head_dim": 8,
            "global_head_dim": 16,
            "num_global_key_value_heads": 1,
            "attention_k_eq_v": True,
            "layer_types": [SLIDING, FULL],
            "hidden_size_per_layer_input": 0,
        },
    ),
    "lfm2": Fixture(
        "lfm2",
        {"num_hidden_layers": 3, "full_attn_idxs": [1], "block_multiple_of": 20, "conv_bias": True},
        published={
            "layer_types": None,
            "intermediate_size": None,
            "block_ff_dim": 48,
            "block_use_swiglu": True,
        },
    ),
    "qwen3_5": Fixture(
        "qwen3_5",
        {
            "num_hidden_layers": 3,
            "layer_types": [LINEAR, FULL, LINEAR],
            "head_dim": 16,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 6,
        }
        | rope("default", partial_rotary_factor=0.5, mrope_section=[2, 1, 1], mrope_interleaved=True),
        wrapper={
            "vision_config": VISION
            | {"depth": 1, "num_heads": 1, "out_hidden_size": 32, "num_position_embeddings": 4}
        },
        published={"attn_output_gate": True, "mlp_only_layers": [], "mamba_ssm_dtype": "float32"},
    ),
}


@dataclass
class Adapter:
    base: str
    config: dict[str, Any]
    dtype: torch.dtype = torch.float32


ADAPTERS = {
    "llama-lora": Adapter("llama", {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"}),
    # The shape of the one above, with other values and another scale.
    "llama-rslora": Adapter(
        "llama", {"r": 4, "lora_alpha": 3, "target_modules": "all-linear", "use_rslora": True}, torch.bfloat16
    ),
    "qwen3-subset": Adapter(
        "qwen3", {"r": 2, "lora_alpha": 4, "target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1]}
    ),
    "gpt2-lora": Adapter(
        "gpt2", {"r": 3, "lora_alpha": 6, "target_modules": "all-linear", "fan_in_fan_out": True}
    ),
}


def write_json(path: Path, content: object, indent: int | None = None) -> None:
    path.write_text(json.dumps(content, indent=indent, ensure_ascii=False) + "\n", encoding="utf-8")


def write_tokenizer(folder: Path, legacy: bool) -> None:
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + [left + right for left, right in MERGES]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    write_json(folder / "tokenizer.json", json.loads(tokenizer.to_str()))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": tokenizer.id_to_token(END),
        "bos_token": tokenizer.id_to_token(START),
    }
    if legacy:
        config["chat_template"] = CHAT_TEMPLATE
    else:
        (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE, encoding="utf-8")
    write_json(folder / "tokenizer_config.json", config, indent=2)


def randomise(model: Any, fixture: Fixture, seed: int) -> None:
    """Keeps activations near 1, so that every parameter moves the logits."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("bias"):
            values = 0.2 * noise
        elif name.endswith("A_log"):
            # Some heads forget within a few tokens, and some hardly at all.
            values = 1.5 * noise - 2.5
        elif name.endswith(("model.norm.weight", "ln_f.weight", "embedding_norm.weight")):
            # With gains of one sign, a tied head would favour the token that it was just given.
            values = noise.sign() + 0.3 * noise
            # The logits have a deviation of about 3 at any width.
            values *= (32 / len(values)) ** 0.5
        elif parameter.ndim == 1:
            values = 1 + 0.3 * noise
        elif any(table in name for table in ("embed_tokens", "wte", "wpe", "lm_head")):
            values = 0.5 * noise
            if "embed_tokens" in name and "gemma" in fixture.model_type:
                # Gemma multiplies its embeddings, and its head is the same table.
                values /= GEMMA_TABLE_DIVISOR
        elif parameter.ndim == 3:
            values = noise / parameter.shape[2] ** 0.5
        else:
            inputs = parameter.shape[0 if fixture.model_type == "gpt2" else 1]
            values = noise / inputs**0.5
        if name.endswith(("post_attention_layernorm.weight", "post_feedforward_layernorm.weight")):
            values *= fixture.update_gain
        if name.endswith("model.norm.weight") and "gemma" in fixture.model_type:
            values *= GEMMA_TABLE_DIVISOR
        if name.endswith("k_norm.weight") and "gemma4" in fixture.model_type:
            # Gemma 4 does not scale its scores, so that is left to this gain.
            values /= len(values) ** 0.5
        if type(model.get_submodule(name.rpartition(".")[0])).__name__ in GAINS_FROM_ONE:
            values -= 1
        parameter.copy_(values.to(fixture.dtype))
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.copy_((0.5 + torch.rand(1, generator=generator)).to(fixture.dtype))


def clear_greedy_tokens(model: Any, prompt: list[int]) -> list[int]:
    """The greedy continuation, up to where a choice is close, or the text ends or repeats itself."""
    tokens: list[int] = []
    while len(tokens) < GREEDY_TOKENS:
        best = model(torch.tensor([prompt + tokens]), use_cache=False).logits[0, -1].topk(2)
        token = int(best.indices[0])
        if (
            best.values[0] - best.values[1] < MARGIN
            or token in (END, START)
            or tokens.count(token) == REPEATS
        ):
            break
        tokens.append(token)
    return tokens


def make_legacy(folder: Path, fixture: Fixture) -> None:
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    config["torch_dtype"] = config.pop("dtype")
    config.pop("layer_types", None)
    if scaling := config.pop("rope_parameters", None):
        config["rope_theta"] = scaling.pop("rope_theta")
        if "partial_rotary_factor" in scaling:
            config["partial_rotary_factor"] = scaling.pop("partial_rotary_factor")
        if scaling["rope_type"] in ("linear", "longrope"):
            scaling["type"] = scaling.pop("rope_type")
        config["rope_scaling"] = None if scaling.get("rope_type") == "default" else scaling
    write_json(folder / "config.json", config, indent=2)
    if fixture.model_type == "gpt2":
        path = folder / "model.safetensors"
        tensors = {
            name.removeprefix("transformer."): value.clone() for name, value in load_file(path).items()
        }
        for layer in range(config["n_layer"]):
            # Real masks span all positions; nothing reads them, so a corner keeps the file small.
            tensors[f"h.{layer}.attn.bias"] = torch.ones(1, 1, 8, 8, dtype=torch.bool).tril()
            tensors[f"h.{layer}.attn.masked_bias"] = torch.tensor(-1e4)
        save_file(tensors, path, metadata={"format": "pt"})


def respell(folder: Path, fixture: Fixture) -> None:
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    text = config.get("text_config", config)
    for key, value in fixture.published.items():
        if value is None:
            del text[key]
        else:
            text[key] = value
    write_json(folder / "config.json", config, indent=2)


def new_model(fixture: Fixture) -> Any:
    sizes = GPT2 if fixture.model_type == "gpt2" else LLAMA_LIKE
    # Some families' own padding token is outside this vocabulary.
    padding = {"pad_token_id": None} if fixture.model_type in ("phi3", "smollm3") else {}
    keys = copy.deepcopy(COMMON | padding | sizes | fixture.config)
    if fixture.wrapper is None:
        config = transformers.AutoConfig.for_model(fixture.model_type, **keys)
        return transformers.AutoModelForCausalLM.from_config(config).eval()
    config = transformers.AutoConfig.for_model(fixture.model_type, text_config=keys, **fixture.wrapper)
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


def save(model: Any, folder: Path, fixture: Fixture) -> Any:
    """Gives the model from the files as saved, read the way a user would read them."""
    copy.deepcopy(model).to(fixture.dtype).save_pretrained(folder, max_shard_size=fixture.shard_size)
    if fixture.legacy:
        make_legacy(folder, fixture)
    if fixture.published:
        respell(folder, fixture)
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


def write_fixture(folder: Path, fixture: Fixture) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    write_tokenizer(folder, fixture.legacy)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
    tokens, prompt = tokenizer.encode(TEXT), tokenizer.encode(PROMPT)

    model = new_model(fixture)
    for seed in itertools.count():
        randomise(model, fixture, seed)
        if len(clear_greedy_tokens(model, prompt)) == GREEDY_TOKENS:
            break
    model = save(model, folder, fixture)
    logprobs = model(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)
    greedy = clear_greedy_tokens(model, prompt)
    if len(greedy) < GREEDY_TOKENS:
        sys.exit(f"{folder.name}: the saved model differs from the one in memory")
    expected = {
        "text": TEXT,
        "tokens": tokens,
        "logprobs": [round(float(logprobs[row, token]), 6) for row, token in enumerate(tokens[1:])],
        "prompt": PROMPT,
        "prompt_tokens": prompt,
        "greedy": greedy,
    }
    write_json(folder / "expected.json", expected)
    print(f"{folder.name}: seed {seed}, {sum(path.stat().st_size for path in folder.iterdir())} bytes")


def write_adapter(folder: Path, adapter: Adapter) -> None:
    def base() -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(
            ROOT / adapter.base, dtype=torch.float32, attn_implementation="eager"
        )

    shutil.rmtree(folder, ignore_errors=True)
    model: Any = peft.get_peft_model(base(), peft.LoraConfig(task_type="CAUSAL_LM", **adapter.config))
    generator = torch.Generator().manual_seed(list(ADAPTERS).index(folder.name))
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.copy_(0.1 * torch.randn(parameter.shape, generator=generator))
    model.peft_config["default"].base_model_name_or_path = adapter.base
    model.to(adapter.dtype).save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink()

    tokens = json.loads((ROOT / adapter.base / "expected.json").read_text(encoding="utf-8"))["tokens"]
    model = peft.PeftModel.from_pretrained(base(), folder).eval()
    logprobs = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
    expected = {
        "base": adapter.base,
        "text": TEXT,
        "tokens": tokens,
        "logprobs": [round(float(logprobs[row, token]), 6) for row, token in enumerate(tokens[1:])],
    }
    write_json(folder / "expected.json", expected)
    print(f"{folder.name}: {sum(path.stat().st_size for path in folder.iterdir())} bytes")


def main() -> None:
    known = [*FIXTURES, *ADAPTERS]
    names = sys.argv[1:] or known
    if unknown := [name for name in names if name not in known]:
        sys.exit(f"no fixture is named {', '.join(unknown)}; choose from {', '.join(known)}")
    torch.set_num_threads(1)
    with torch.no_grad():
        for name in names:
            if name in FIXTURES:
                write_fixture(ROOT / name, FIXTURES[name])
            else:
                write_adapter(ADAPTER_ROOT / name, ADAPTERS[name])


if __name__ == "__main__":
    main()
