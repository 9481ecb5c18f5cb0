"""Exports four public models as ONNX and as Core ML, with inputs and PyTorch's outputs for them."""

import argparse
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MINILM_TOKENS = 128
FORMATS = ("onnx", "mlpackage")


@dataclass
class Case:
    """A module, the one output of it that we compare, and its inputs."""

    module: Any
    output: str
    inputs: dict[str, Any]
    # The names of the first axes of every input and the output, if ONNX is to leave their sizes open.
    flexible_axes: tuple[str, ...] = ()


def picture() -> Any:
    """Smooth shapes with a little noise, since white noise leaves most of a classifier idle."""
    import torch

    coarse = torch.randn(1, 3, 14, 14)
    return torch.nn.functional.interpolate(coarse, 224, mode="bicubic") + 0.1 * torch.randn(1, 3, 224, 224)


def classifier(name: str) -> Case:
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained(name, attn_implementation="eager")
    return Case(model, "logits", {"pixel_values": picture()})


def tokens(model: str) -> Any:
    from transformers import AutoTokenizer

    text = "The Neural Engine sits idle in most Macs, although it does much work for little power. " * 5
    tokenizer = AutoTokenizer.from_pretrained(model)
    return tokenizer(text, padding="max_length", max_length=MINILM_TOKENS, return_tensors="pt")


def minilm() -> Case:
    from transformers import AutoModel

    model = AutoModel.from_pretrained(MINILM, attn_implementation="eager")
    inputs = {name: value.int() for name, value in tokens(MINILM).items()}
    return Case(with_plain_mask(model), "last_hidden_state", inputs)


def with_plain_mask(bert: Any) -> Any:
    """BERT with an additive mask, since coremltools cannot convert the way transformers builds one."""
    import torch

    class PlainMask(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.bert = bert

        def forward(self, input_ids: Any, token_type_ids: Any, attention_mask: Any) -> Any:
            positions = torch.arange(MINILM_TOKENS)[None]
            hidden = self.bert.embeddings(input_ids, token_type_ids, positions)
            return self.bert.encoder(hidden, (1.0 - attention_mask[:, None, None].float()) * -1e4)

    return PlainMask()


def whisper() -> Case:
    from transformers import WhisperFeatureExtractor, WhisperModel

    name = "openai/whisper-tiny"
    seconds = np.arange(16000 * 20) / 16000
    sound = np.sin(2 * np.pi * (200 + 40 * seconds) * seconds) * np.sin(3 * seconds) ** 2
    sound += 0.02 * np.random.default_rng(0).standard_normal(sound.shape)
    features = WhisperFeatureExtractor.from_pretrained(name)(sound, sampling_rate=16000, return_tensors="pt")
    encoder = WhisperModel.from_pretrained(name, attn_implementation="eager").encoder
    return Case(encoder, "last_hidden_state", {"input_features": features.input_features})


CASES: dict[str, Callable[[], Case]] = {
    "resnet": lambda: classifier("microsoft/resnet-50"),
    "minilm": minilm,
    "whisper": whisper,
    "vit": lambda: classifier("google/vit-base-patch16-224"),
}


def positional(case: Case) -> Any:
    """The case as a module that takes its inputs in order and returns one tensor, as tracing needs."""
    import torch

    class Positional(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = case.module

        def forward(self, *inputs: Any) -> Any:
            return self.model(**dict(zip(case.inputs, inputs, strict=True)))[case.output]

    return Positional().eval()


def export(name: str, folder: Path, extensions: tuple[str, ...] = FORMATS) -> None:
    """Writes NAME.onnx, NAME.mlpackage, NAME-inputs.npz and NAME-expected.npz, unless they are there."""
    missing = [extension for extension in extensions if not (folder / f"{name}.{extension}").exists()]
    if not missing:
        return
    import torch

    torch.manual_seed(0)
    case = CASES[name]()
    module, example = positional(case), tuple(case.inputs.values())
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        np.savez(folder / f"{name}-inputs.npz", **{key: value.numpy() for key, value in case.inputs.items()})
        np.savez(folder / f"{name}-expected.npz", **{case.output: module(*example).numpy()})
        for extension in missing:
            partial = folder / f"partial.{extension}"
            (to_onnx if extension == "onnx" else to_core_ml)(case, module, partial)
            partial.rename(folder / f"{name}.{extension}")


def to_onnx(case: Case, module: Any, path: Path) -> None:
    import torch

    example = tuple(case.inputs.values())
    axes = {name: dict(enumerate(case.flexible_axes)) for name in [*case.inputs, case.output]}
    torch.onnx.export(
        module,
        example,
        path,
        input_names=list(case.inputs),
        output_names=[case.output],
        dynamic_axes=axes,
        dynamo=False,
    )


def to_core_ml(case: Case, module: Any, path: Path) -> None:
    import coremltools as ct
    import torch

    inputs = [
        ct.TensorType(name, value.shape, value.numpy().dtype.type) for name, value in case.inputs.items()
    ]
    ct.convert(
        torch.jit.trace(module, tuple(case.inputs.values()), check_trace=False),
        inputs=inputs,
        outputs=[ct.TensorType(case.output)],
        minimum_deployment_target=ct.target.macOS15,
        skip_model_load=True,
    ).save(str(path))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(CASES))
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names:
        export(name, arguments.folder)
