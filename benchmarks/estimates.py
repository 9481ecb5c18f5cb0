"""Sets `anekit estimate` beside the times that ANEForge published for whole models on an M5 Pro.

An estimate goes by shapes and hardly by values, so the image models are exported with random weights.
"""

import argparse
import json
import subprocess
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np

# ANEForge's MiniLM benchmark embeds one sentence of this many tokens.
SENTENCE_TOKENS = 14
PUBLISHED_MS = {
    "ResNet-18": 0.25,
    "ResNet-34": 0.38,
    "ResNet-50": 0.46,
    "ViT-Ti/16": 0.61,
    "MiniLM-L6": 0.53,
    "ViT-B/16": 18.3,
}
BASIC_BLOCKS = {"layer_type": "basic", "hidden_sizes": [64, 128, 256, 512]}
# Where each model differs from the defaults of transformers, which are ResNet-50 and ViT-B/16.
SIZES: dict[str, dict[str, Any]] = {
    "ResNet-18": {**BASIC_BLOCKS, "depths": [2, 2, 2, 2]},
    "ResNet-34": {**BASIC_BLOCKS, "depths": [3, 4, 6, 3]},
    "ViT-Ti/16": {"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768},
}


def classifier(name: str) -> Any:
    import transformers as hf

    sizes = SIZES.get(name, {})
    if name.startswith("ResNet"):
        return hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000, **sizes))
    return hf.ViTForImageClassification(hf.ViTConfig(num_labels=1000, attn_implementation="eager", **sizes))


def model_arguments(name: str, folder: Path) -> list[str]:
    """The model's ONNX file, and the inputs that give its shapes and its scales."""
    given = folder / "inputs.npz"
    if name == "MiniLM-L6":
        from huggingface_hub import hf_hub_download

        ones = np.ones((1, SENTENCE_TOKENS), np.int64)
        np.savez(given, input_ids=2000 + 7 * ones.cumsum(1), attention_mask=ones, token_type_ids=0 * ones)
        return [hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), f"--input={given}"]
    np.savez(given, image=np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32))
    path = folder / f"{name.replace('/', '')}.onnx"
    if not path.exists():
        import torch

        image = torch.zeros(1, 3, 224, 224)
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            torch.onnx.export(
                classifier(name).eval(), (image,), path, input_names=["image"], dynamo=False, opset_version=17
            )
    return [str(path), f"--input={given}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--anekit", default="target/release/anekit")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the exported models")
    arguments = parser.parse_args()
    flags = ["--chip", "m5-pro", "--route", "e5rt", "--host-copy", "--json"]
    print("| Model | Published ms | Predicted ms | Interval | Bound |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for name, published in PUBLISHED_MS.items():
            model = model_arguments(name, arguments.keep or Path(scratch))
            found = json.loads(subprocess.check_output([arguments.anekit, "estimate", *model, *flags]))
            interval = f"{found['ms_low']:.2f} to {found['ms_high']:.2f}"
            print(f"| {name} | {published} | {found['ms']:.2f} | {interval} | {found['bound']} |")


if __name__ == "__main__":
    main()
