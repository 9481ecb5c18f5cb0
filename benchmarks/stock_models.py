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


def mobilenet(folder: Path) -> hub_models.Case:
    import torch

    sys.path.append(str(packages(folder)))
    import timm

    class Named(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = timm.create_model("mobilenetv3_large_100.ra_in1k", pretrained=True)

        def forward(self, pixel_values: Any) -> Any:
            return {"logits": self.model(pixel_values)}

    return hub_models.Case(Named(), "logits", {"pixel_values": hub_models.picture()})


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


def fetch(name: str, folder: Path) -> tuple[Path, Path]:
    """The model's file and that of its inputs, which are made unless they are there."""
    model, inputs = folder / f"{name}.onnx", folder / f"{name}.npz"
    if not inputs.exists():
        np.savez(inputs, **MODELS[name](model))
    return model, inputs
