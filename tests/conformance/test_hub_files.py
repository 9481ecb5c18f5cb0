"""Tokenizers, generation settings and adapters, against the libraries whose files they are."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from command import FIXTURES, anekit, attempt

TEXT = "the cat sat on the mat</s>and the é hen<s> ran"
MESSAGES = [{"role": "system", "content": "the"}, {"role": "user", "content": "a cat"}]
TEMPLATE = (
    "{% for m in messages %}{{ '<|' + m.role + '|>\\n' + m.content + eos_token }}\n\n{% endfor %}"
    "{% if tools is iterable and tools | length %}tools{% endif %}<|assistant|>"
)


def copy(tmp_path, family="llama"):
    return shutil.copytree(FIXTURES / "models" / family, tmp_path / "model")


def edit(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def logprobs(model, tokens):
    with torch.no_grad():
        rows = model.eval()(torch.tensor([tokens])).logits[0].log_softmax(-1)
    return rows[range(len(tokens) - 1), tokens[1:]].numpy()


def score(folder, *flags):
    (text := folder.with_name("text.txt")).write_text(TEXT)
    return anekit("perplexity", text, "--model", folder, *flags)


def llama_2_tokenizer(normalized):
    """The parts of Llama 2's tokenizer.json, with a vocabulary that fits the fixtures."""
    merges = [["▁", "t"], ["h", "e"], ["▁t", "he"], ["▁", "a"], ["a", "t"]]
    special = ["<unk>", "<s>", "</s>"]
    pieces = [*special, *(f"<0x{byte:02X}>" for byte in range(0xC4)), *"▁thea", *map("".join, merges)]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "special": True}
    first = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": index, "content": token, "normalized": normalized, **flags}
            for index, token in enumerate(special)
        ],
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, spaces]},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": first,
            "pair": first,
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "byte_fallback": True,
            "vocab": {piece: index for index, piece in enumerate(pieces)},
            "merges": merges,
        },
    }


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"tokenizer_class": "LlamaTokenizer", "legacy": False}),
        ("llama", {"tokenizer_class": "LlamaTokenizerFast"}),
        ("llama", {"tokenizer_class": "LlamaTokenizer", "legacy": True}),
        ("llama", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False, "add_bos_token": False}),
        ("llama", {"tokenizer_class": "PreTrainedTokenizerFast"}),
        ("llama", {"tokenizer_class": "PreTrainedTokenizerFast", "split_special_tokens": True}),
        ("llama", {}),
        ("mistral", {"tokenizer_class": "LlamaTokenizer", "legacy": False}),
    ],
    ids=str,
)
def test_a_llama_2_tokenizer(tmp_path, family, settings, normalized):
    folder = copy(tmp_path, family)
    (folder / "tokenizer.json").write_text(json.dumps(llama_2_tokenizer(normalized)))
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(named | settings))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    tokenizer = AutoTokenizer.from_pretrained(folder)

    flags = ["--model", folder, "--max-tokens", 1, "--device", "cpu"]
    assert anekit("generate", "--raw", TEXT, *flags)["prompt_tokens"] == tokenizer(TEXT).input_ids
    chat = anekit("generate", MESSAGES[1]["content"], "--system", MESSAGES[0]["content"], *flags)
    assert chat["prompt_tokens"] == tokenizer.apply_chat_template(MESSAGES).input_ids


def test_a_schema_holds_with_sentencepiece_s_spaces_and_bytes(tmp_path):
    folder = copy(tmp_path)
    (folder / "tokenizer.json").write_text(json.dumps(llama_2_tokenizer(False)))
    settings = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "generation_config.json").write_text('{"eos_token_id": 2}')
    expected = {"the a": ["at the é", "</s>"]}
    (schema := tmp_path / "schema.json").write_text(json.dumps({"const": expected}))
    for seed in range(4):
        flags = ["--model", folder, "--schema", schema, "--seed", seed, "--temperature", 1, "--device", "cpu"]
        assert json.loads(anekit("generate", "--raw", "the", *flags)["text"]) == expected


def test_a_prefix_space_that_only_the_config_asks_for(tmp_path):
    folder = copy(tmp_path, "gpt2")
    edit(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer", add_prefix_space=True)
    assert score(folder, "--device", "cpu")["tokens"] == AutoTokenizer.from_pretrained(folder)(TEXT).input_ids


def test_suppressed_tokens_and_stop_strings(tmp_path):
    folder = copy(tmp_path)
    expected = json.loads((folder / "expected.json").read_text())
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def both(**settings):
        edit(folder / "generation_config.json", **settings)
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        prompt = torch.tensor([expected["prompt_tokens"]])
        theirs = model.generate(prompt, max_new_tokens=24, tokenizer=tokenizer)[0, prompt.shape[1] :]
        flags = ["--model", folder, "--max-tokens", 24, "--device", "cpu"]
        assert anekit("generate", "--raw", expected["prompt"], *flags)["tokens"] == theirs.tolist()
        return theirs.tolist()

    greedy = expected["greedy"]
    tokens = both(suppress_tokens=[greedy[1], 99999], begin_suppress_tokens=greedy[:1])
    assert tokens[0] != greedy[0]
    letter = next(text for token in tokens[2:] if (text := tokenizer.decode(token)).isalnum())
    assert len(both(stop_strings=[letter])) < len(tokens)


def test_a_key_of_yarn_that_transformers_ignores(tmp_path):
    folder = copy(tmp_path, "llama-yarn")
    config = json.loads((folder / "config.json").read_text())
    key = next(key for key in ("rope_scaling", "rope_parameters") if config.get(key))
    edit(folder / "config.json", **{key: config[key] | {"attn_factor": 0.5}})
    ours = score(folder, "--device", "cpu")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    np.testing.assert_allclose(ours["logprobs"], logprobs(model, ours["tokens"]), atol=1e-3)
    assert "attn_factor" in attempt("check", folder).stderr


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("changed", [False, True])
@pytest.mark.parametrize(("family", "layer"), [("llama", "q_proj"), ("qwen3", "q_proj"), ("gpt2", "c_attn")])
def test_an_adapter_that_covers_the_head(tmp_path, family, layer, changed):
    folder, adapter = copy(tmp_path, family), tmp_path / "adapter"
    torch.manual_seed(0)

    def base():
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    model = peft.get_peft_model(base(), peft.LoraConfig(r=2, target_modules=[layer, "lm_head"]))
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(adapter)
    tensors = load_file(adapter / "adapter_model.safetensors")
    tensors["base_model.model.lm_head.base_layer.weight"] *= 0.5 if changed else 1
    save_file(tensors, adapter / "adapter_model.safetensors")

    for device, tolerance in [("cpu", 1e-3), ("sim", 0.1)]:
        ours = score(folder, "--adapter", adapter, "--device", device)
        theirs = logprobs(peft.PeftModel.from_pretrained(base(), adapter), ours["tokens"])
        np.testing.assert_allclose(ours["logprobs"], theirs, atol=tolerance)
