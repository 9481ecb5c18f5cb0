"""Small random encoders and cross-encoders of every family, against transformers."""

import json
import string
from pathlib import Path
from typing import Any

import anekit as package
import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from command import anekit, attempt

Keys = dict[str, Any]

TOLERANCES = {"cpu": 1e-4, "sim": 0.03}
MAX_TOKENS = 64
QUERY = "why is the sky blue"
TEXTS = ["air scatters short waves", "a", "far more than long ones " * 5, *["one of a batch of texts"] * 9]
TOKENS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"]
TOKENS += [mark + letter for letter in string.ascii_lowercase for mark in ("", "##")]
COMMON = {"vocab_size": len(TOKENS), "pad_token_id": 1, "max_position_embeddings": 80}
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4, "num_attention_heads": 4}
MODERN = SIZES | {"local_attention": 8, "bos_token_id": 0, "eos_token_id": 2}
QWEN = SIZES | {"num_key_value_heads": 2, "head_dim": 32}
BIASES = {"norm_bias": True, "attention_bias": True, "mlp_bias": True, "classifier_bias": True}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0, "original_max_position_embeddings": 20}

ROTARY: dict[str, tuple[str, Keys]] = {
    "modernbert": ("modernbert", MODERN),
    "modernbert-biased": (
        "modernbert",
        MODERN | BIASES | {"classifier_pooling": "mean", "hidden_activation": "silu", "local_attention": 5},
    ),
    "nomic": ("nomic_bert", SIZES),
    "nomic-yarn": ("nomic_bert", SIZES | {"head_dim": 8, "hidden_act": "gelu", "rope_parameters": YARN}),
    "qwen3": ("qwen3", QWEN),
    "qwen3-sliding": (
        "qwen3",
        QWEN
        | {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 2, "attention_bias": True},
    ),
}
ALL = ROTARY | {
    "bert": ("bert", SIZES),
    "xlm-roberta": ("xlm-roberta", SIZES | {"type_vocab_size": 1}),
    "mpnet": ("mpnet", SIZES),
    "distilbert": ("distilbert", {"dim": 64, "hidden_dim": 96, "n_layers": 2, "n_heads": 4}),
}


def save(folder: Path, name: str, kind: Any = AutoModel, labels: int = 1, **saving: Any) -> Any:
    """Writes a random model with a tokenizer of letters, and gives the model."""
    model_type, keys = ALL[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **COMMON, **keys, num_labels=labels)
    model = kind.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.add_(0.1 * torch.randn(parameter.shape))
    model.save_pretrained(folder, **saving)

    vocabulary = {token: index for index, token in enumerate(TOKENS)}
    inner = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    inner.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    tokenizer = transformers.TokenizersBackend(tokenizer_object=inner, pad_token="[PAD]")
    if model_type in ("bert", "nomic_bert"):
        tokenizer = transformers.BertTokenizer(vocabulary)
    tokenizer.model_max_length = MAX_TOKENS
    tokenizer.save_pretrained(folder)
    return model


def edit(path: Path, without: tuple[str, ...] = (), **keys: Any) -> None:
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in without}
    path.write_text(json.dumps(kept | keys))


def tokenize(folder: Path, *texts: list[str]) -> Any:
    is_qwen = json.loads((folder / "config.json").read_text())["model_type"] == "qwen3"
    # For Qwen3, `AutoTokenizer` would put its own kind of tokenizer in the place of ours.
    kind = transformers.TokenizersBackend if is_qwen else AutoTokenizer
    return kind.from_pretrained(folder)(*texts, padding=True, truncation=True, return_tensors="pt")


def assert_embeds(folder: Path, model: Any, device: str = "cpu") -> float:
    inputs = tokenize(folder, TEXTS)
    mask = inputs.attention_mask[..., None]
    expected = (model(**inputs).last_hidden_state.detach() * mask).sum(1) / mask.sum(1)
    found = anekit("embed", *TEXTS, "--model", folder, "--device", device)
    error = float(np.abs(found["embeddings"] - expected.numpy()).max())
    assert error < TOLERANCES[device] and not found["warnings"]
    return error


def assert_scores(folder: Path, model: Any, query: str = QUERY, device: str = "cpu") -> float:
    inputs = tokenize(folder, [query] * len(TEXTS), TEXTS)
    found = anekit("rerank", query, *TEXTS, "--model", folder, "--device", device)
    assert found["tokens"] == inputs.attention_mask.sum(1).tolist()
    error = float(np.abs(found["scores"] - model(**inputs).logits[:, 0].detach().numpy()).max())
    assert error < TOLERANCES[device] and not found["warnings"]
    return error


@pytest.mark.parametrize("name", ROTARY)
def test_embeddings(name: str, tmp_path: Path, figure: Any) -> None:
    model = save(tmp_path, name)
    figure({device: f"{assert_embeds(tmp_path, model, device):.1e}" for device in TOLERANCES})


@pytest.mark.parametrize("name", ALL)
def test_scores(name: str, tmp_path: Path, figure: Any) -> None:
    model = save(tmp_path, name, AutoModelForSequenceClassification)
    figure({device: f"{assert_scores(tmp_path, model, device=device):.1e}" for device in TOLERANCES})


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("name", ALL)
def test_a_padded_batch_runs_on_the_engine(name: str, side: str, tmp_path: Path, figure: Any) -> None:
    folder = tmp_path / "model"
    model = save(folder, name, AutoModelForSequenceClassification)
    edit(folder / "tokenizer_config.json", padding_side=side)
    inputs = tokenize(folder, TEXTS[:3])
    np.savez(tmp_path / "in.npz", **{key: value.numpy() for key, value in inputs.items()})
    found = anekit("run", folder, "-i", tmp_path / "in.npz", "-o", tmp_path / "out.npz", "--device", "sim")
    assert found["engine_mac_fraction"] > 0.99 and not found["warnings"]
    expected = model.base_model(**inputs).last_hidden_state.numpy()
    with np.load(tmp_path / "out.npz") as outputs:
        assert sorted(outputs) == ["last_hidden_state", "sentence_embedding"]
        errors = np.abs(outputs["last_hidden_state"] - expected)[inputs.attention_mask.bool()]
    figure(f"{errors.max():.1e}, {found['engine_mac_fraction']:.4f} on the engine")
    assert errors.max() < TOLERANCES["sim"]


@pytest.mark.parametrize(
    "keys",
    [
        {"global_attn_every_n_layers": 2, "global_rope_theta": 50.0, "local_rope_theta": 7.0},
        {"rope_scaling": {"rope_type": "linear", "factor": 3.0}, "position_embedding_type": "sans_pos"},
        {"layer_types": ["sliding_attention"] * 3 + ["full_attention"], "sliding_window": 2},
        {"rope_parameters": {"full_attention": YARN}, "local_rope_theta": 7.0},
    ],
)
def test_modernbert_in_each_spelling(keys: Keys, tmp_path: Path) -> None:
    save(tmp_path, "modernbert", transformers.AutoModelForMaskedLM)
    edit(tmp_path / "config.json", ("layer_types", "rope_parameters"), **keys)
    assert_embeds(tmp_path, AutoModel.from_pretrained(tmp_path))


@pytest.mark.parametrize("has_original_names", [True, False])
def test_nomic_with_its_authors_config(has_original_names: bool, tmp_path: Path) -> None:
    model = save(tmp_path, "nomic", save_original_format=has_original_names)
    assert (b"emb_ln.weight" in (tmp_path / "model.safetensors").read_bytes()) == has_original_names
    config = {
        "model_type": "nomic_bert",
        "architectures": ["NomicBertModel"],
        "auto_map": {"AutoModel": "modeling_hf_nomic_bert.NomicBertModel"},
        "vocab_size": len(TOKENS),
        **{"n_embd": 64, "n_head": 4, "n_inner": 96, "n_layer": 4, "n_positions": 8192},
        **{"activation_function": "swiglu", "layer_norm_epsilon": 1e-12},
        **{"rotary_emb_base": 1000, "rotary_emb_fraction": 1.0, "rotary_scaling_factor": None},
        **dict.fromkeys(["causal", "prenorm", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"], False),
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_embeds(tmp_path, model)


def test_qwen3_embedding_names_a_language_model_and_has_no_head(tmp_path: Path) -> None:
    model = save(tmp_path, "qwen3")
    edit(tmp_path / "config.json", architectures=["Qwen3ForCausalLM"], tie_word_embeddings=True)
    assert_embeds(tmp_path, model)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("nomic", {"prenorm": True}),
        ("nomic", {"rotary_emb_fraction": 0.5}),
        ("nomic", {"moe_every_n_layers": 2}),
        ("nomic", {"activation_function": "gelu"}),
        ("modernbert", {"layer_types": ["chunked_attention"] * 4}),
        ("modernbert", {"hidden_activation": "mish"}),
        ("qwen3", {"is_causal": False}),
        ("qwen3", {"partial_rotary_factor": 0.5}),
    ],
)
def test_other_variants_are_refused_by_name(name: str, keys: Keys, tmp_path: Path) -> None:
    save(tmp_path, name)
    edit(tmp_path / "config.json", **keys)
    finished = attempt("embed", "a", "--model", tmp_path, "--device", "cpu")
    assert finished.returncode == 2 and f"`{next(iter(keys))}`" in finished.stderr


@pytest.mark.parametrize("side", ["right", "left"])
def test_the_longer_text_of_a_pair_is_cut_first(side: str, tmp_path: Path) -> None:
    model = save(tmp_path, "bert", AutoModelForSequenceClassification)
    edit(tmp_path / "tokenizer_config.json", truncation_side=side)
    for words in [6, 9, 14, 19, 30]:
        assert_scores(
            tmp_path, model, " ".join(["query", "is", "too", "lengthy", "here"] * words)[: 6 * words]
        )


@pytest.mark.parametrize(
    "keys",
    [
        {"tokenizer_class": "PreTrainedTokenizerFast"},
        {
            "tokenizer_class": "TokenizersBackend",
            "model_input_names": ["input_ids", "token_type_ids", "attention_mask"],
        },
        {"model_input_names": ["input_ids", "attention_mask"]},
        {},
    ],
)
def test_the_tokenizer_decides_on_token_types(keys: Keys, tmp_path: Path) -> None:
    model = save(tmp_path, "bert", AutoModelForSequenceClassification)
    edit(tmp_path / "tokenizer_config.json", ("tokenizer_class",), **keys)
    assert_scores(tmp_path, model)


def test_a_cross_encoder_that_sentence_transformers_saved(tmp_path: Path) -> None:
    model = save(tmp_path, "bert", AutoModelForSequenceClassification)
    (tmp_path / "modules.json").write_text(
        '[{"path": "", "type": "sentence_transformers.models.Transformer"}]'
    )
    (tmp_path / "sentence_bert_config.json").write_text('{"transformer_task": "sequence-classification"}')
    assert_scores(tmp_path, model)


def test_a_score_near_zero_stays_on_the_engine(tmp_path: Path) -> None:
    folder = tmp_path / "model"
    model = save(folder, "bert", AutoModelForSequenceClassification)
    inputs = tokenize(folder, [QUERY], TEXTS[:1])
    model.classifier.bias -= model(**inputs).logits[0] - 1e-4
    model.save_pretrained(folder)
    np.savez(tmp_path / "in.npz", **{key: value.numpy() for key, value in inputs.items()})
    shape = f"input_ids=1x{inputs.input_ids.shape[1]}"
    anekit("compile", folder, "-o", tmp_path / "compiled", "--shape", shape)
    found = anekit("run", tmp_path / "compiled", "-i", tmp_path / "in.npz", "--device", "sim")
    assert "logits" in str(found["outputs"])
    assert found["engine_mac_fraction"] > 0.99 and not found["warnings"]


def test_a_classifier_compiles_to_its_two_outputs(tmp_path: Path) -> None:
    save(tmp_path / "model", "bert", AutoModelForSequenceClassification, labels=3)
    anekit("compile", tmp_path / "model", "-o", tmp_path / "compiled", "--shape", "input_ids=1x8")
    outputs = package.Model(tmp_path / "compiled", device="cpu").outputs
    assert len(outputs) == 2


def test_several_labels_are_refused(tmp_path: Path) -> None:
    save(tmp_path, "bert", AutoModelForSequenceClassification, labels=3)
    with pytest.raises(package.InputError, match="has 3 labels"):
        package.Reranker(tmp_path, device="cpu")


def test_a_head_of_another_design_stops_only_reranking(tmp_path: Path) -> None:
    model = save(tmp_path, "bert", transformers.AutoModelForTokenClassification)
    edit(tmp_path / "config.json", architectures=["OwnForSequenceClassification"])
    assert_embeds(tmp_path, model.base_model)
    with pytest.raises(package.InputError, match=r"pooler\.dense"):
        package.Reranker(tmp_path, device="cpu")


def test_the_default_reranker(figure: Any) -> None:
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    query = "How many people live in Berlin?"
    texts = [
        "Berlin has 3,520,031 registered inhabitants.",
        "Berlin is known for its museums.",
        "Café 東京",
        "",
    ]
    inputs = AutoTokenizer.from_pretrained(name)([query] * 4, texts, padding=True, return_tensors="pt")
    expected = (
        AutoModelForSequenceClassification.from_pretrained(name)(**inputs).logits[:, 0].detach().numpy()
    )
    for device, tolerance in TOLERANCES.items():
        error = np.abs(package.Reranker(device=device).score(query, texts) - expected).max()
        figure(f"{device}: {error:.1e} of {np.abs(expected).max():.1f}")
        assert error < tolerance
