"""Adapters that PEFT writes, merged into models that transformers loads, and applied to encoders."""

import json

import anekit
import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from command import FIXTURES
from command import anekit as command
from serving import serve

TEXT = "The quick brown fox"


def adapted(model, folder, **settings):
    """Gives the model an adapter that is not zero, and saves that."""
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(r=2, lora_alpha=1, init_lora_weights=False, **settings)).eval()
    model.save_pretrained(folder)
    return model.requires_grad_(False)


def load_whole(kind, folder):
    model, loading = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values()), loading
    return model.requires_grad_(False)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "modules"),
    [
        ("llama", ["v_proj", "lm_head"]),
        ("gpt2", ["c_attn", "lm_head"]),
        ("phi3", "all-linear"),
        ("qwen3_5", "all-linear"),
    ],
)
def test_transformers_loads_a_merged_model(family, modules, tmp_path):
    """Among the bases are some in bf16, a tied head, fused layers, and a text model within a larger one."""
    base = FIXTURES / "models" / family
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(base)(TEXT, return_tensors="pt")["input_ids"]
    before = model(tokens).logits.log_softmax(-1)
    peft = adapted(model, tmp_path / "adapter", target_modules=modules, task_type="CAUSAL_LM")
    expected = peft(tokens).logits.log_softmax(-1)
    assert (expected - before).abs().max() > 0.1

    assert anekit.merge(base, tmp_path / "adapter", tmp_path / "merged") > 0
    merged = load_whole(AutoModelForCausalLM, tmp_path / "merged")
    assert (merged(tokens).logits.log_softmax(-1) - expected).abs().max() < 1e-3
    ours = anekit.LanguageModel(tmp_path / "merged", device="cpu").score(TEXT)
    np.testing.assert_allclose(
        ours.logprobs, expected[0, range(tokens.shape[1] - 1), tokens[0, 1:]], atol=1e-3
    )

    anekit.merge(base, tmp_path / "adapter", tmp_path / "merged", weights="fp16")
    half = load_whole(AutoModelForCausalLM, tmp_path / "merged")
    assert half.dtype == torch.float16
    assert (half.float()(tokens).logits.log_softmax(-1) - expected).abs().max() < 0.1


def encoder_inputs(folder, *texts):
    encoding = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(*texts)
    lists = {"input_ids": encoding.ids, "attention_mask": encoding.attention_mask}
    if json.loads((folder / "config.json").read_text())["model_type"] == "bert":
        lists["token_type_ids"] = encoding.type_ids
    return {name: torch.tensor([numbers]) for name, numbers in lists.items()}


@pytest.mark.parametrize("family", ["bert", "modernbert", "qwen3"])
def test_an_embedder_takes_an_adapter(family, tmp_path):
    base, adapter = FIXTURES / "encoders" / family, tmp_path / "adapter"
    inputs = encoder_inputs(base, TEXT)
    model = AutoModel.from_pretrained(base, dtype=torch.float32)
    peft = adapted(model, adapter, target_modules="all-linear", task_type="FEATURE_EXTRACTION")
    expected = peft(**inputs).last_hidden_state

    graph = anekit.load(base, adapter=adapter, device="cpu")
    outputs = graph(**{port.name: inputs[port.name].numpy() for port in graph.inputs})
    np.testing.assert_allclose(outputs[0], expected, atol=1e-4)
    command("merge", "--model", base, "--adapter", adapter, "-o", tmp_path / "merged")
    merged = AutoModel.from_pretrained(tmp_path / "merged").requires_grad_(False)
    np.testing.assert_allclose(merged(**inputs).last_hidden_state, expected, atol=1e-4)

    def embedding(*flags):
        return np.array(command("embed", TEXT, "--device", "cpu", "--model", *flags)["embeddings"])

    ours = embedding(base, "--adapter", adapter)
    np.testing.assert_allclose(embedding(tmp_path / "merged"), ours, atol=1e-5)
    assert np.abs(embedding(base) - ours).max() > 0.01
    with serve("--embed", base, "--embed-adapter", adapter) as server:
        _, reply = server.ask("/v1/embeddings", {"input": TEXT})
    np.testing.assert_allclose(reply["data"][0]["embedding"], ours[0], atol=1e-5)


@pytest.mark.parametrize("family", ["cross-encoder", "distilbert"])
def test_a_reranker_takes_an_adapter_and_its_head(family, tmp_path):
    """The second base has no head of its own."""
    base, adapter = FIXTURES / "encoders" / family, tmp_path / "adapter"
    inputs = encoder_inputs(base, "A fox?", TEXT)
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1, dtype=torch.float32)
    torch.nn.init.normal_(model.classifier.weight)
    modules = ["query", "value", "q_lin", "v_lin"]
    expected = adapted(model, adapter, target_modules=modules, task_type="SEQ_CLS")(**inputs).logits.item()
    assert "classifier" in json.loads((adapter / "adapter_config.json").read_text())["modules_to_save"]

    def score(*flags):
        return command("rerank", "A fox?", TEXT, "--model", *flags)["scores"][0]

    assert score(base, "--adapter", adapter, "--device", "cpu") == pytest.approx(expected, abs=1e-4)
    with serve("--rerank", base, "--rerank-adapter", adapter) as server:
        _, reply = server.ask("/v1/rerank", {"query": "A fox?", "documents": [TEXT]})
    assert reply["results"][0]["logit"] == pytest.approx(expected, abs=1e-4)
    anekit.merge(base, adapter, tmp_path / "merged")
    merged = load_whole(AutoModelForSequenceClassification, tmp_path / "merged")
    assert merged(**inputs).logits.item() == pytest.approx(expected, abs=1e-4)
    shapes = {"input_ids": (1, 48)}
    plans = anekit.compile(base, tmp_path / "compiled", adapter=adapter, shapes=shapes, placement="engine")
    assert plans[0].engine_mac_fraction > 0.99
    assert score(tmp_path / "compiled", "--device", "sim") == pytest.approx(expected, abs=0.05)
