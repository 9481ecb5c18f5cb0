"""The models and inputs that anekit and its peers are both given. Files are made once and kept."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "anekit-benchmarks"
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DECODED_TOKENS = 64
SHORT_PROMPT, LONG_PROMPT = 256, 2048 - DECODED_TOKENS
STORIES_110M: dict[str, Any] = {
    "vocab_size": 32000,
    "hidden_size": 768,
    "intermediate_size": 2048,
    "num_attention_heads": 12,
    "num_hidden_layers": 12,
    "tie_word_embeddings": True,
}
SIDE = 2048


@dataclass
class Graph:
    path: Path
    inputs: dict[str, Any]
    repeats: int


def kept(name: str, write: Callable[[Path], None]) -> Path:
    path = FOLDER / name
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"partial-{name}")
        write(partial)
        partial.rename(path)
    return path


def noise(*shape: int, seed: int = 0) -> Any:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def write_gguf(path: Path) -> None:
    """The language model with fp16 matrices. It is only timed, so it needs no tokenizer."""
    import gguf
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    for key, number in {
        "vocab_size": config.vocab_size,
        "context_length": config.max_position_embeddings,
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
    }.items():
        writer.add_uint32(f"llama.{key}", number)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("none")
    renaming = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.requires_grad_(False).named_parameters():
        stored = parameter.half() if parameter.dim() > 1 else parameter.float()
        writer.add_tensor(f"{renaming[name.removesuffix('.weight')]}.weight", stored.numpy())
    for finish in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        finish()
    writer.close()


def gguf_file() -> Path:
    return kept("smollm2-fp16.gguf", write_gguf)


def minilm() -> Graph:
    import huggingface_hub

    path = Path(huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    numbers = {"input_ids": 1000, "attention_mask": 1, "token_type_ids": 0}
    return Graph(path, {name: np.full((1, 128), number, np.int64) for name, number in numbers.items()}, 30)


def resnet() -> Graph:
    inputs = {"image": noise(1, 3, 224, 224)}

    def export(path: Path) -> None:
        import torch
        import transformers

        model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
        torch.onnx.export(model, (torch.from_numpy(inputs["image"]),), path, input_names=list(inputs))

    return Graph(kept("resnet50.onnx", export), inputs, 30)


def matmul() -> Graph:
    def write(path: Path) -> None:
        import onnx

        x, y, z = (
            onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [SIDE] * 2) for name in "xyz"
        )
        graph = onnx.helper.make_graph(
            [onnx.helper.make_node("MatMul", ["x", "y"], ["z"])], "product", [x, y], [z]
        )
        onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)]), path)

    return Graph(kept("matmul.onnx", write), {"x": noise(SIDE, SIDE), "y": noise(SIDE, SIDE, seed=1)}, 7)


GRAPHS = {make.__name__: make for make in (minilm, resnet, matmul)}
