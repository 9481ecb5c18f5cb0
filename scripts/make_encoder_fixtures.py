"""Writes the tiny random encoders in tests/fixtures/encoders, with what transformers gives for them.

Usage: python scripts/make_encoder_fixtures.py

A fixture that exists is left as it is. Needs torch and transformers 5.
Pooling is done here, by the formulas of sentence-transformers.
"""

import json
import string
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

ROOT = Path(__file__).resolve().parent.parent / "tests" / "fixtures" / "encoders"
TEXTS = ["the sky is blue", "", "air scatters short waves of light", "far more than long ones " * 4, "a"]
MAX_TOKENS = 40
SPECIAL_TOKENS = ["<s>", "<pad>", "</s>", "<unk>"]
VOCABULARY = SPECIAL_TOKENS + [mark + letter for letter in string.ascii_lowercase for mark in ("", "##")]
COMMON = {"vocab_size": len(VOCABULARY), "pad_token_id": 1, "max_position_embeddings": 48}
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
MODERN_BERT_TOKENS = {"bos_token_id": 0, "cls_token_id": 0, "eos_token_id": 2, "sep_token_id": 2}
QUERY = "why is the sky blue"

# By model type: its sizes, its pooling modes, and the modules that follow.
FIXTURES: dict[str, tuple[dict[str, int], list[str], list[str]]] = {
    "bert": (SIZES, ["mean_tokens"], ["Normalize"]),
    "roberta": (SIZES | {"type_vocab_size": 1}, ["cls_token", "max_tokens", "lasttoken"], []),
    "mpnet": (SIZES, ["mean_sqrt_len_tokens", "weightedmean_tokens"], []),
    "distilbert": ({"dim": 16, "hidden_dim": 24, "n_layers": 2, "n_heads": 2}, ["mean_tokens"], ["Dense"]),
    "modernbert": (SIZES | {"local_attention": 8} | MODERN_BERT_TOKENS, ["mean_tokens"], []),
    "nomic_bert": (SIZES, ["mean_tokens"], ["Normalize"]),
    "qwen3": (SIZES | {"num_key_value_heads": 1, "head_dim": 16}, ["lasttoken"], ["Normalize"]),
}
# These checkpoints have a head, and so a prefix on their names.
KINDS = {"roberta": transformers.AutoModelForMaskedLM, "qwen3": transformers.AutoModelForCausalLM}


def write_json(path: Path, content: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content) + "\n", encoding="utf-8")


def make_tokenizer() -> Any:
    tokenizer = Tokenizer(
        models.WordPiece({token: i for i, token in enumerate(VOCABULARY)}, unk_token="<unk>")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    return tokenizer


def pooled(hidden: Any, mode: str) -> Any:
    ranks = torch.arange(1.0, len(hidden) + 1)
    return {
        "cls_token": hidden[0],
        "max_tokens": hidden.amax(0),
        "mean_tokens": hidden.mean(0),
        "mean_sqrt_len_tokens": hidden.sum(0) / len(hidden) ** 0.5,
        "weightedmean_tokens": ranks @ hidden / ranks.sum(),
        "lasttoken": hidden[-1],
    }[mode]


def write_model(folder: Path, kind: Any, model_type: str, sizes: dict[str, int]) -> Any:
    torch.manual_seed(0)
    model = kind.from_config(transformers.AutoConfig.for_model(model_type, **COMMON, **sizes)).eval()
    for parameter in model.parameters():
        parameter.add_(0.3 * torch.randn(parameter.shape))
    model.save_pretrained(folder)
    return model


def write_cross_encoder(folder: Path) -> None:
    model = write_model(
        folder, transformers.AutoModelForSequenceClassification, "bert", SIZES | {"num_labels": 1}
    )
    tokenizer = transformers.BertTokenizer(
        {token: index for index, token in enumerate(VOCABULARY)},
        cls_token="<s>",
        pad_token="<pad>",
        sep_token="</s>",
        unk_token="<unk>",
        mask_token="<unk>",
        model_max_length=MAX_TOKENS,
    )
    tokenizer.save_pretrained(folder)
    pairs = tokenizer([QUERY] * len(TEXTS), TEXTS, padding=True, truncation=True, return_tensors="pt")
    expected = {
        "query": QUERY,
        "texts": TEXTS,
        "tokens": pairs.attention_mask.sum(1).tolist(),
        "scores": [round(score, 6) for score in model(**pairs).logits[:, 0].tolist()],
    }
    write_json(folder / "expected.json", expected)


def write_fixture(model_type: str) -> None:
    sizes, modes, later = FIXTURES[model_type]
    folder = ROOT / model_type
    model = write_model(folder, KINDS.get(model_type, transformers.AutoModel), model_type, sizes)
    tokenizer = make_tokenizer()
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    tokenizer.enable_truncation(MAX_TOKENS)

    kinds = ["Transformer", "Pooling", *later]
    modules = [
        {"path": f"{index}_{kind}" if index else "", "type": f"sentence_transformers.models.{kind}"}
        for index, kind in enumerate(kinds)
    ]
    write_json(folder / "modules.json", modules)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": MAX_TOKENS})
    write_json(folder / "1_Pooling" / "config.json", {f"pooling_mode_{mode}": True for mode in modes})

    rows = [tokenizer.encode(text).ids for text in TEXTS]
    hiddens = [model.base_model(torch.tensor([row])).last_hidden_state[0] for row in rows]
    embeddings = torch.stack([torch.cat([pooled(hidden, mode) for mode in modes]) for hidden in hiddens])
    if "Dense" in later:
        dense = torch.nn.Linear(16, 8)
        write_json(folder / "2_Dense" / "config.json", {"in_features": 16, "out_features": 8, "bias": True})
        save_file(
            {"linear.weight": dense.weight, "linear.bias": dense.bias},
            folder / "2_Dense" / "model.safetensors",
        )
        embeddings = dense(embeddings).tanh()
    if "Normalize" in later:
        embeddings = torch.nn.functional.normalize(embeddings)
    expected = {
        "texts": TEXTS,
        "tokens": [len(row) for row in rows],
        "embeddings": [[round(number, 6) for number in vector] for vector in embeddings.tolist()],
    }
    write_json(folder / "expected.json", expected)


if __name__ == "__main__":
    with torch.no_grad():
        for name in FIXTURES:
            if not (ROOT / name).exists():
                write_fixture(name)
        if not (ROOT / "cross-encoder").exists():
            write_cross_encoder(ROOT / "cross-encoder")
