"""Writes the tiny random checkpoints in tests/fixtures/models, with transformers' answers for each,
and the adapters for them in tests/fixtures/adapters, with PEFT's.

Usage: python scripts/make_model_fixtures.py [NAME ...]

Needs torch, transformers 5 and peft. Without names, it writes them all.
"""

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
GPT2 = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 128}


@dataclass
class Fixture:
    model_type: str
    config: dict[str, Any] = field(default_factory=dict)
    dtype: torch.dtype = torch.bfloat16
    shard_size: str = "1GB"
    # Saved as transformers 4 and earlier would have.
    legacy: bool = False


def rope(kind: str, **parameters: float) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1000.0, **parameters}}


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
        elif name.endswith(("model.norm.weight", "ln_f.weight")):
            # With gains of one sign, a tied head would favour the token that it was just given.
            values = noise.sign() + 0.3 * noise
        elif parameter.ndim == 1:
            values = 1 + 0.3 * noise
        elif any(table in name for table in ("embed_tokens", "wte", "wpe", "lm_head")):
            values = 0.5 * noise
        else:
            inputs = parameter.shape[0 if fixture.model_type == "gpt2" else 1]
            values = noise / inputs**0.5
        parameter.copy_(values.to(fixture.dtype))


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
        if scaling["rope_type"] == "linear":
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


def write_fixture(folder: Path, fixture: Fixture) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    write_tokenizer(folder, fixture.legacy)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
    tokens, prompt = tokenizer.encode(TEXT), tokenizer.encode(PROMPT)

    sizes = GPT2 if fixture.model_type == "gpt2" else LLAMA_LIKE
    config = transformers.AutoConfig.for_model(fixture.model_type, **{**COMMON, **sizes, **fixture.config})
    model: Any = transformers.AutoModelForCausalLM.from_config(config).eval()
    for seed in itertools.count():
        randomise(model, fixture, seed)
        if len(clear_greedy_tokens(model, prompt)) == GREEDY_TOKENS:
            break
    model.to(fixture.dtype).save_pretrained(folder, max_shard_size=fixture.shard_size)
    if fixture.legacy:
        make_legacy(folder, fixture)

    # The answers come from the files as saved, read the way a user would read them.
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    logprobs = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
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
