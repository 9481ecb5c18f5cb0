"""Fetches or exports public models as ONNX, each with inputs like those that its users give it."""

import io
import shutil
import subprocess
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hub_models
import numpy as np

Arrays = dict[str, Any]
# The first three ship their makers' own ONNX files. Nothing of theirs is imported.
PACKAGES = (
    "magika==1.0.3",
    "rapidocr-onnxruntime==1.4.4",
    "silero-vad==6.3",
    "torchvision==0.22.1",
    "timm==1.0.32",
)
LINES = ("The engine gives the right answer", "Invoice 2291, due on 14 March", "or else it says so.")
SAMPLE_RATE = 16000


def packages(folder: Path) -> Path:
    target = folder / "packages"
    if not target.exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(target)]
        subprocess.run([*install, *PACKAGES], check=True)
    return target


def page(width: int, height: int, lines: tuple[str, ...]) -> Any:
    """Black text on white, from -1 to 1, as RapidOCR prepares it."""
    from PIL import Image, ImageDraw, ImageFont

    image = Image.new("RGB", (width, height), "white")
    ImageDraw.Draw(image).multiline_text((6, 6), "\n\n".join(lines), "black", ImageFont.load_default(28))
    return (np.asarray(image, np.float32).transpose(2, 0, 1)[None] / 127.5 - 1).copy()


def voice(samples: int) -> Any:
    """A vowel whose pitch and loudness move as in speech, over a little noise."""
    seconds = np.arange(samples) / SAMPLE_RATE
    phase = 2 * np.pi * np.cumsum(130 + 25 * np.sin(5 * seconds)) / SAMPLE_RATE
    weights = [
        sum(np.exp(-(((130 * k - formant) / 150) ** 2)) for formant in (650, 1100, 2500))
        for k in range(1, 30)
    ]
    sound = sum(weight * np.sin(k * phase) for k, weight in enumerate(weights, 1)) * np.cos(7 * seconds) ** 2
    return (0.1 * sound + 0.003 * np.random.default_rng(0).standard_normal(samples)).astype(np.float32)[None]


def magika(path: Path) -> Arrays:
    shutil.copy(packages(path.parent) / "magika/models/standard_v3_3/model.onnx", path)
    source = Path(io.__file__).read_bytes().strip()
    return {"bytes": np.array([[*source[:1024], *source[-1024:]]], np.int32)}


def rapidocr(name: str, width: int, height: int, lines: tuple[str, ...]) -> Callable[[Path], Arrays]:
    def fetch(path: Path) -> Arrays:
        shutil.copy(packages(path.parent) / f"rapidocr_onnxruntime/models/{name}_infer.onnx", path)
        return {"x": page(width, height, lines)}

    return fetch


def silero(path: Path) -> Arrays:
    shutil.copy(packages(path.parent) / "silero_vad/data/silero_vad.onnx", path)
    return {"input": voice(576), "state": np.zeros((2, 1, 128), np.float32), "sr": np.array(SAMPLE_RATE)}


def exported(make: Callable[[Path], hub_models.Case]) -> Callable[[Path], Arrays]:
    def export(path: Path) -> Arrays:
        import torch

        torch.manual_seed(0)
        case = make(path.parent)
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            hub_models.to_onnx(case, hub_models.positional(case), path)
        return {name: value.numpy() for name, value in case.inputs.items()}

    return export


def flan_t5(_: Path) -> hub_models.Case:
    import torch
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    name = "google/flan-t5-small"
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSeq2SeqLM.from_pretrained(name, attn_implementation="eager", use_cache=False)
    inputs = dict(
        tokenizer("Translate to German: The house is wonderful, and so is its garden.", return_tensors="pt")
    )
    answer = torch.tensor([[0, *tokenizer("Das Haus ist wunderbar, und sein").input_ids[:-1]]])
    return hub_models.Case(model, "logits", {**inputs, "decoder_input_ids": answer})


def wav2vec2(_: Path) -> hub_models.Case:
    import torch
    from transformers import AutoModelForCTC

    model = AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h", attn_implementation="eager")
    sound = voice(3 * SAMPLE_RATE)
    return hub_models.Case(model, "logits", {"input_values": torch.from_numpy(sound / sound.std())})


def dinov2(_: Path) -> hub_models.Case:
    from transformers import AutoModel

    model = AutoModel.from_pretrained("facebook/dinov2-small", attn_implementation="eager")
    return hub_models.Case(model, "last_hidden_state", {"pixel_values": hub_models.picture()})


def of_pictures(model: Any, output: str, pixels: Any) -> hub_models.Case:
    """A model that takes one tensor, and returns another or a dictionary that holds it."""
    import torch

    class Named(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, pixel_values: Any) -> Any:
            result = self.model(pixel_values)
            return result if isinstance(result, dict) else {output: result}

    return hub_models.Case(Named(), output, {"pixel_values": pixels})


def untrained(model: Any, output: str) -> hub_models.Case:
    """Random weights, with batch norms fitted to the input so that values neither vanish nor explode."""
    import torch

    pixels = hub_models.picture()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            # Equal constants would be merged by the exporter, as those of a trained model never are.
            torch.nn.init.normal_(layer.bias, std=0.1)
    with torch.no_grad():
        model.train()(torch.cat([pixels, hub_models.picture()]))
    return of_pictures(model, output, pixels)


def mobilenet(folder: Path) -> hub_models.Case:
    sys.path.append(str(packages(folder)))
    import timm

    model = timm.create_model("mobilenetv3_large_100.ra_in1k", pretrained=True)
    return of_pictures(model, "logits", hub_models.picture())


def from_torchvision(name: str, output: str, **options: Any) -> Callable[[Path], hub_models.Case]:
    def make(folder: Path) -> hub_models.Case:
        sys.path.append(str(packages(folder)))
        import torchvision

        return untrained(torchvision.models.get_model(name, **options), output)

    return make


def unet(_: Path) -> hub_models.Case:
    """Ronneberger's four levels at a quarter of their width, with padding and batch norms."""
    import torch
    from torch import nn

    def block(inputs: int, outputs: int) -> Any:
        layers = []
        for width in (inputs, outputs):
            layers += [nn.Conv2d(width, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]
        return nn.Sequential(*layers)

    class Level(nn.Module):  # type: ignore[misc]
        def __init__(self, inputs: int, width: int, below: int) -> None:
            super().__init__()
            self.down = block(inputs, width)
            inner = Level(width, 2 * width, below - 1) if below > 1 else block(width, 2 * width)
            self.inner = nn.Sequential(nn.MaxPool2d(2), inner, nn.ConvTranspose2d(2 * width, width, 2, 2))
            self.up = block(2 * width, width)

        def forward(self, x: Any) -> Any:
            skipped = self.down(x)
            return self.up(torch.cat([skipped, self.inner(skipped)], 1))

    return untrained(nn.Sequential(Level(3, 16, 4), nn.Conv2d(16, 2, 1)), "logits")


def quantised_minilm(path: Path) -> Arrays:
    from huggingface_hub import hf_hub_download

    shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), path)
    return {name: value.long().numpy() for name, value in hub_models.tokens(hub_models.MINILM).items()}


def distilbert(_: Path) -> hub_models.Case:
    from transformers import AutoModel

    name = "distilbert/distilbert-base-uncased"
    tokens = hub_models.tokens(name)
    inputs = {key: tokens[key] for key in ("input_ids", "attention_mask")}
    model = AutoModel.from_pretrained(name, attn_implementation="eager")
    return hub_models.Case(model, "last_hidden_state", inputs, flexible_axes=("batch", "sequence"))


MODELS: dict[str, Callable[[Path], Arrays]] = {
    "magika": magika,
    "rapidocr-detector": rapidocr("ch_PP-OCRv4_det", 512, 256, LINES),
    "rapidocr-recogniser": rapidocr("ch_PP-OCRv4_rec", 480, 48, LINES[:1]),
    "rapidocr-classifier": rapidocr("ch_ppocr_mobile_v2.0_cls", 192, 48, LINES[1:2]),
    "silero-vad": silero,
    "flan-t5-small": exported(flan_t5),
    "wav2vec2": exported(wav2vec2),
    "dinov2-small": exported(dinov2),
    "resnet-50": exported(lambda _: hub_models.classifier("microsoft/resnet-50")),
    "mobilenet-v3": exported(mobilenet),
}
# With those that are only timed.
ALL_MODELS = MODELS | {
    "efficientnet-b0": exported(from_torchvision("efficientnet_b0", "logits")),
    "deeplab-v3": exported(from_torchvision("deeplabv3_mobilenet_v3_large", "out", weights_backbone=None)),
    "u-net": exported(unet),
    "minilm-quantised": quantised_minilm,
    "distilbert": exported(distilbert),
}


def fetch(name: str, folder: Path) -> tuple[Path, Path]:
    """The model's file and that of its inputs, which are made unless they are there."""
    model, inputs = folder / f"{name}.onnx", folder / f"{name}.npz"
    if not inputs.exists():
        np.savez(inputs, **ALL_MODELS[name](model))
    return model, inputs


def error(written: Path, model: Path, inputs: Path) -> float:
    """Of the worst output: the length of its difference from ONNX Runtime's, over the length of that."""
    import onnxruntime

    session = onnxruntime.InferenceSession(model)
    with np.load(inputs) as given, np.load(written) as actual:
        pairs = zip(session.get_outputs(), session.run(None, dict(given)), strict=True)
        errors = [np.linalg.norm(actual[port.name] - right) / np.linalg.norm(right) for port, right in pairs]
    return float(np.max(errors))
