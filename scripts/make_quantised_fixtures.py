"""Writes tests/fixtures/gguf and tests/fixtures/mlx, with the tools that people make such files with.

Usage: python scripts/make_quantised_fixtures.py LLAMA_CPP_SOURCE

Needs torch, transformers 5, gguf, llama-cpp-python, sentencepiece and mlx-lm.
"""

import ctypes
import io
import json
import runpy
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import mlx.core as mx
import mlx_lm
import numpy as np
import sentencepiece
import torch
import transformers

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures"
GGUF, MLX, MODELS = FIXTURES / "gguf", FIXTURES / "mlx", FIXTURES / "models"

NO_WINDOW = {"use_sliding_window": False, "sliding_window": None, "layer_types": None}
# The fixture that each file is made from. If GGUF cannot say a setting, that is changed, with new weights.
CONVERTED: dict[str, dict[str, Any]] = {
    "llama-sharded": {},
    "qwen2": NO_WINDOW,
    "qwen3": NO_WINDOW,
    "phi3": {},
    "smollm3": NO_WINDOW,
    "granite": {},
    "granite4": {"num_experts_per_tok": 0, "time_step_limit": None},
    "gemma3": {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 6,
        "layer_types": None,
        "sliding_window_pattern": 6,
        "query_pre_attn_scalar": 16,
    },
    "gemma4": {},
    "lfm2": {},
    "qwen3_5": {},
}
FLAGS = {"qwen2": ["--fuse-qkv"], "qwen3_5": ["--no-mtp"]}
# The fixtures are narrower than MLX's usual group.
WIDE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
# Where a block has its fp16 numbers.
FORMS = {
    "Q4_0": [0],
    "Q4_1": [0, 2],
    "Q5_0": [0],
    "Q5_1": [0, 2],
    "Q8_0": [0],
    "Q2_K": [80, 82],
    "Q3_K": [108],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
    "IQ4_NL": [0],
    "IQ4_XS": [0],
}
TEXT = json.loads((MODELS / "llama" / "expected.json").read_text())["text"]
HARD_TEXTS = [TEXT, "  two spaces,\ttab\n\n    and 12345 isn't", "naïve 東京 🙂", "a<s>b </s> c"]


def finish(writer: Any) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_forms() -> None:
    """Random blocks of each form, and beside each what the gguf package makes of them."""
    random = np.random.default_rng(0)
    writer = gguf.GGUFWriter(GGUF / "forms.gguf", "none")
    for name, halves in FORMS.items():
        form = gguf.GGMLQuantizationType[name]
        weights, size = gguf.GGML_QUANT_SIZES[form]
        blocks = random.integers(0, 256, (512 // weights, size), np.uint8)
        for at in halves:
            blocks[:, at : at + 2] = random.uniform(-1, 1, (len(blocks), 1)).astype(np.float16).view(np.uint8)
        rows = blocks.reshape(2, -1)
        writer.add_tensor(name, rows, raw_dtype=form)
        writer.add_tensor(f"{name}.expected", gguf.dequantize(rows, form))
    finish(writer)


def write_sentence_piece() -> None:
    """A vocabulary alone, with the tokens that SentencePiece itself gives."""
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*HARD_TEXTS[:2], __doc__]),
        model_writer=trained,
        model_type="bpe",
        vocab_size=420,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
    )
    pieces = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    ids = range(pieces.vocab_size())
    kinds = gguf.TokenType
    tests = {kinds.UNKNOWN: pieces.is_unknown, kinds.CONTROL: pieces.is_control, kinds.BYTE: pieces.is_byte}
    writer = gguf.GGUFWriter(GGUF / "sentencepiece.gguf", "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list([pieces.id_to_piece(id) for id in ids])
    writer.add_token_scores([pieces.get_score(id) for id in ids])
    writer.add_token_types(
        [next((kind for kind, has in tests.items() if has(id)), kinds.NORMAL) for id in ids]
    )
    writer.add_bos_token_id(pieces.bos_id())
    writer.add_eos_token_id(pieces.eos_id())
    finish(writer)
    expected = {text: pieces.encode(text, add_bos=True) for text in HARD_TEXTS[:3]}
    (GGUF / "sentencepiece.json").write_text(json.dumps(expected) + "\n")


def adapt_converter() -> None:
    """llama.cpp's converter only knows the tokenizers of published models, and no LFM2 with biases."""
    import conversion
    from conversion.lfm2 import LFM2Model

    conversion.load_all_models()
    # A family's own class would add its tokens to the fixture's.
    transformers.AutoTokenizer.from_pretrained = transformers.PreTrainedTokenizerFast.from_pretrained
    classes = [conversion.TextModel]
    for model in classes:
        classes += model.__subclasses__()
        model.set_vocab = conversion.TextModel._set_vocab_gpt2
        model.get_vocab_base_pre = lambda *_: "gpt-2"
    modify = LFM2Model.modify_tensors

    def with_bias(model: Any, tensor: Any, name: str, layer: int) -> Any:
        return modify(model, tensor.unsqueeze(1) if name.endswith("conv.conv.bias") else tensor, name, layer)

    LFM2Model.modify_tensors = with_bias


def convert(source: Path, folder: Path, target: Path) -> None:
    sys.argv = ["convert", str(folder), "--outfile", str(target), "--outtype", "bf16"]
    sys.argv += FLAGS.get(target.stem, [])
    runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")


def changed(name: str, changes: dict[str, Any], folder: Path) -> Path:
    """A new random text model, with a fixture's tokenizer."""
    shutil.copytree(MODELS / name, folder, ignore=shutil.ignore_patterns("expected.json", "model*"))
    keys = json.loads((folder / "config.json").read_text())
    config = transformers.AutoConfig.for_model(**keys.get("text_config", keys) | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    model.bfloat16().save_pretrained(folder)
    if name == "granite4":
        # The converter knows only the published name for its type of layer.
        saved = folder / "config.json"
        saved.write_text(saved.read_text().replace("full_attention", "attention"))
    return folder


def write_converted(source: Path, name: str, scratch: Path) -> None:
    folder = changed(name, CONVERTED[name], scratch / name) if CONVERTED[name] else MODELS / name
    convert(source, folder, GGUF / f"{name}.gguf")
    tokens = json.loads((MODELS / name / "expected.json").read_text())["tokens"]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    write_expected(GGUF / f"{name}.json", tokens, model(torch.tensor([tokens])).logits[0].detach())


def write_expected(path: Path, tokens: list[int], logits: Any) -> None:
    logprobs = torch.tensor(np.array(logits)).log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]
    path.write_text(json.dumps({"text": TEXT, "tokens": tokens, "logprobs": logprobs.tolist()}) + "\n")


def write_quantised_gguf(source: Path, folder: Path) -> None:
    whole, target = folder / "whole.gguf", GGUF / "wide-Q4_K_M.gguf"
    convert(source, folder, whole)
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M
    if llama_cpp.llama_model_quantize(bytes(whole), bytes(target), ctypes.byref(settings)):
        sys.exit("llama.cpp could not quantise the model")
    model = llama_cpp.Llama(str(target), n_ctx=256, logits_all=True)
    tokens = model.tokenize(TEXT.encode())
    model.eval(tokens)
    write_expected(target.with_suffix(".json"), tokens, model.scores[: len(tokens)])


def mixed_widths(path: str, _: Any) -> Any:
    """Each projection has another width of code, or of group."""
    bits = {"q_proj": 2, "k_proj": 3, "v_proj": 5, "o_proj": 6, "gate_proj": 8}
    groups = {"up_proj": 32, "down_proj": 128}
    name = path.split(".")[-1]
    return name not in bits | groups or {"bits": bits.get(name, 4), "group_size": groups.get(name, 64)}


def write_mlx(folder: Path, target: Path, **settings: Any) -> None:
    shutil.rmtree(target, ignore_errors=True)
    mlx_lm.convert(str(folder), str(target), quantize=True, **settings)
    (target / "README.md").unlink(missing_ok=True)
    # mlx-lm saves the tokenizer of the family's class, which is not the fixture's.
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(folder / name, target)
    model = mlx_lm.load(str(target))[0]
    model.set_dtype(mx.float32)
    tokens = transformers.PreTrainedTokenizerFast.from_pretrained(folder).encode(TEXT)
    write_expected(target / "expected.json", tokens, model(mx.array([tokens]))[0])


def wrapped_delta_net(folder: Path) -> Path:
    """mlx-lm knows Qwen3.5 only as it is published, with a `text_config`."""
    layers = {"layer_types": None, "full_attention_interval": 2}
    changed(
        "qwen3_5",
        layers | {"num_hidden_layers": 2, "linear_key_head_dim": 32, "linear_value_head_dim": 32},
        folder,
    )
    text = json.loads((folder / "config.json").read_text()) | {"full_attention_interval": 2}
    wrapper = {
        "model_type": "qwen3_5",
        "text_config": text,
        "tie_word_embeddings": text["tie_word_embeddings"],
    }
    (folder / "config.json").write_text(json.dumps(wrapper))
    return folder


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    source = Path(sys.argv[1])
    sys.path.insert(0, str(source))
    GGUF.mkdir(exist_ok=True)
    write_forms()
    write_sentence_piece()
    with tempfile.TemporaryDirectory() as scratch:
        wide = changed("llama", WIDE, Path(scratch) / "wide")
        write_mlx(wide, MLX / "llama", quant_predicate=mixed_widths)
        write_mlx(wrapped_delta_net(Path(scratch) / "wrapped"), MLX / "qwen3_5", q_group_size=32)
        adapt_converter()
        write_quantised_gguf(source, wide)
        for name in CONVERTED:
            write_converted(source, name, Path(scratch))


if __name__ == "__main__":
    main()
