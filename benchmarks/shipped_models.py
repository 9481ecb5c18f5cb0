"""ONNX files whose lengths vary or whose sizes depend on data, as their users fetch or export them."""

import json
import warnings
from pathlib import Path
from typing import Any

import hub_models
import numpy as np

Arrays = dict[str, Any]

PIPER = ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
KOKORO = ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
QUANTISED_MINILM = ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
DISTILBERT = "distilbert/distilbert-base-uncased"
DECODERS = {
    "distilgpt2": "distilbert/distilgpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M",
    "whisper": "openai/whisper-tiny",
}
HEARD_FRAMES = 1500
# "The engine gives the right answer.", by espeak-ng.
PHONEMES = "ðɪ ˈɛndʒɪn ɡˈɪvz ðə ɹˈaɪt ˈænsɚ."  # noqa: RUF001


def published(repository: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, file))


def export(module: Any, inputs: Arrays, outputs: list[str], axes: dict[str, Any], path: Path) -> None:
    import torch

    partial = path.with_suffix(".partial")
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            partial,
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )
    partial.rename(path)


def decoder(name: str, folder: Path) -> Path:
    """One step of a decoder that takes and gives its past. Whisper's has no mask."""
    path = folder / f"{name}-step.onnx"
    if path.exists():
        return path
    import torch
    import transformers

    is_speech = name == "whisper"
    kind = transformers.WhisperForConditionalGeneration if is_speech else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(DECODERS[name], attn_implementation="eager", dtype=torch.float32)
    config = model.config
    layers = config.num_hidden_layers
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    head_size = config.hidden_size // config.num_attention_heads

    def cache(tensors: tuple[Any, ...]) -> Any:
        filled = transformers.DynamicCache()
        for layer in range(layers):
            filled.update(tensors[2 * layer], tensors[2 * layer + 1], layer)
        return filled

    class Step(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, tokens: Any, *rest: Any) -> Any:
            if is_speech:
                past = cache(rest)
                both = transformers.EncoderDecoderCache(past, cache(rest[2 * layers :]))
                heard = (torch.zeros(1, 1, config.hidden_size),)
                result = self.model(decoder_input_ids=tokens, encoder_outputs=heard, past_key_values=both)
            else:
                past = cache(rest[2:])
                result = self.model(
                    tokens, attention_mask=rest[0], position_ids=rest[1], past_key_values=past
                )
            return result.logits, *(tensor for layer in past.layers for tensor in (layer.keys, layer.values))

    parts = [f"{layer}.{part}" for layer in range(layers) for part in ("key", "value")]
    inputs = {"input_ids": torch.ones(1, 2, dtype=torch.int64)}
    axes: dict[str, Any] = {"input_ids": {1: "sequence_length"}}
    if not is_speech:
        inputs["attention_mask"] = torch.ones(1, 5, dtype=torch.int64)
        inputs["position_ids"] = torch.tensor([[3, 4]])
        axes["attention_mask"] = {1: "past_sequence_length + sequence_length"}
        axes["position_ids"] = {1: "sequence_length"}
    for part in parts:
        inputs[f"past.{part}"] = torch.randn(1, heads, 3, head_size)
        axes[f"past.{part}"] = {2: "past_sequence_length"}
    if is_speech:
        inputs |= {f"heard.{part}": torch.randn(1, heads, HEARD_FRAMES, head_size) for part in parts}
    export(Step(), inputs, ["logits", *(f"present.{part}" for part in parts)], axes, path)
    return path


def detector(folder: Path) -> Path:
    """A head like YOLOv8's on a small backbone, with its suppression. The weights are random."""
    path = folder / "yolo.onnx"
    if path.exists():
        return path
    import torch
    from torch import nn

    classes, bins, side = 80, 16, 320

    def block(before: int, after: int, stride: int = 1) -> Any:
        convolution = nn.Conv2d(before, after, 3, stride, 1)
        nn.init.kaiming_normal_(convolution.weight)
        return nn.Sequential(convolution, nn.SiLU())

    def branch(width: int, outputs: int) -> Any:
        return nn.Sequential(block(width, 64), block(64, 64), nn.Conv2d(64, outputs, 1))

    class Suppress(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(*_: Any) -> Any:
            return torch.zeros(3, 3, dtype=torch.int64)

        @staticmethod
        def setup_context(*_: Any) -> None:
            pass

        @staticmethod
        def symbolic(graph: Any, *operands: Any) -> Any:
            return graph.op("NonMaxSuppression", *operands)

    class Detector(nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.stem = nn.Sequential(block(3, 16, 2), block(16, 32, 2))
            self.levels = nn.ModuleList(block(width, 2 * width, 2) for width in (32, 64, 128))
            self.boxes = nn.ModuleList(branch(width, 4 * bins) for width in (64, 128, 256))
            self.scores = nn.ModuleList(branch(width, classes) for width in (64, 128, 256))

        def forward(self, images: Any) -> Any:
            x = self.stem(images)
            boxes, scores = [], []
            for level, stride in enumerate((8, 16, 32)):
                x = self.levels[level](x)
                shares = self.boxes[level](x).reshape(1, 4, bins, -1).softmax(2)
                reach = (shares * torch.arange(bins)[:, None]).sum(2)
                steps = torch.arange(side // stride) + 0.5
                centres = torch.stack(torch.meshgrid(steps, steps, indexing="xy")).reshape(1, 2, -1)
                boxes.append(stride * torch.cat([centres - reach[:, :2], centres + reach[:, 2:]], 1))
                scores.append((12 * self.scores[level](x).flatten(2) - 5).sigmoid())
            corners = torch.cat(boxes, 2).transpose(1, 2)
            best, labels = torch.cat(scores, 2).max(1)
            limits = torch.tensor([100]), torch.tensor([0.45]), torch.tensor([0.25])
            kept = Suppress.apply(corners, best[:, None], *limits)[:, 2]
            return corners[0, kept], best[0, kept], labels[0, kept]

    torch.manual_seed(0)
    inputs = {"images": torch.rand(1, 3, side, side)}
    axes = {name: {0: "detections"} for name in ("boxes", "scores", "labels")}
    export(Detector(), inputs, list(axes), axes, path)
    return path


def piper_inputs(phonemes: str = PHONEMES) -> Arrays:
    """Piper puts a blank after each phoneme. Without noise it is deterministic."""
    ids = json.loads(published(PIPER[0], f"{PIPER[1]}.json").read_text())["phoneme_id_map"]
    tokens = np.array([[ids[symbol][0] for symbol in "_".join(f"^{phonemes}$")]])
    return {
        "input": tokens,
        "input_lengths": np.array([tokens.size]),
        "scales": np.array([0, 1, 0], np.float32),
    }


def kokoro_inputs(phonemes: str = PHONEMES) -> Arrays:
    """The voice is made up."""
    ids = json.loads(published(KOKORO[0], "tokenizer.json").read_text())["model"]["vocab"]
    tokens = np.array([[0, *(ids[symbol] for symbol in phonemes), 0]])
    style = 0.1 * np.random.default_rng(0).standard_normal((1, 256), np.float32)
    return {"input_ids": tokens, "style": style, "speed": np.ones(1, np.float32)}


def cases(folder: Path) -> dict[str, tuple[Path, Arrays]]:
    picture = np.random.default_rng(0).random((1, 3, 320, 320), np.float32)
    sentence = sentences(12)[-1]
    return {
        "Piper": (published(*PIPER), piper_inputs()),
        "Kokoro": (published(*KOKORO), kokoro_inputs()),
        "YOLO head": (detector(folder), {"images": picture}),
        "Quantised MiniLM": (
            published(*QUANTISED_MINILM),
            sentence | {"token_type_ids": 0 * sentence["input_ids"]},
        ),
    }


def distilbert(folder: Path) -> Path:
    path = folder / "distilbert-any-length.onnx"
    if not path.exists():
        import torch
        from transformers import AutoModel

        inputs = {name: torch.from_numpy(array) for name, array in sentences(5)[-1].items()}
        case = hub_models.Case(AutoModel.from_pretrained(DISTILBERT), "last_hidden_state", inputs)
        axes = {name: {0: "batch_size", 1: "sequence_length"} for name in inputs}
        export(hub_models.positional(case), inputs, [case.output], axes, path)
    return path


def sentences(count: int) -> list[Arrays]:
    """Runs of this project's README in BERT's tokens, each a token longer than the last."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(DISTILBERT)
    words = tokenizer.encode((Path(__file__).parents[1] / "README.md").read_text(), add_special_tokens=False)
    runs = [words[3 * index : 4 * index + 1] for index in range(count)]
    rows = [np.array([[tokenizer.cls_token_id, *run, tokenizer.sep_token_id]]) for run in runs]
    return [{"input_ids": row, "attention_mask": np.ones_like(row)} for row in rows]


def first_step(model: Any, past: int) -> Arrays:
    """The inputs of a decoder's step after so many tokens, with made-up keys and values."""
    random = np.random.default_rng(0)
    known = {"input_ids": [[500]], "attention_mask": [[1] * (past + 1)], "position_ids": [[past]]}
    return {
        port.name: np.array(known[port.name])
        if port.name in known
        else 0.3 * random.standard_normal([extent or past for extent in port.shape], np.float32)
        for port in model.inputs
    }
