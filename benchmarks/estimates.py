"""Sets `anekit estimate` beside the times that ANEForge published for whole models on an M5 Pro.

Only shapes matter to an estimate, so each model is exported with random weights and nothing is downloaded.
"""

import argparse
import json
import subprocess
import tempfile
import warnings
from pathlib import Path
from typing import Any

# ANEForge's MiniLM benchmark embeds one sentence of this many tokens.
SENTENCE_TOKENS = 14
PUBLISHED_MS = {"ResNet-18": 0.33, "MiniLM-L6": 0.53, "ViT-B/16": 18.3}


def build(name: str) -> tuple[Any, Any]:
    """A model and its input."""
    import torch
    import transformers as hf

    image = torch.zeros(1, 3, 224, 224)
    if name == "ResNet-18":
        sizes = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
        return hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000, **sizes)), image
    if name == "ViT-B/16":
        return hf.ViTForImageClassification(hf.ViTConfig(num_labels=1000, attn_implementation="eager")), image
    config = hf.BertConfig(
        hidden_size=384, num_hidden_layers=6, intermediate_size=1536, attn_implementation="eager"
    )
    return hf.BertModel(config, add_pooling_layer=False), torch.ones(1, SENTENCE_TOKENS, dtype=torch.int32)


def export(name: str, folder: Path) -> Path:
    import torch

    path = folder / f"{name.replace('/', '')}.onnx"
    if not path.exists():
        model, example = build(name)
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            torch.onnx.export(model.eval(), (example,), path, dynamo=False, opset_version=17)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--anekit", default="target/release/anekit")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the exported models")
    arguments = parser.parse_args()
    flags = ["--chip", "m5-pro", "--route", "e5rt", "--host-copy", "--json"]
    print("| Model | Published ms | Predicted ms | Interval | Bound |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for name, published in PUBLISHED_MS.items():
            path = export(name, arguments.keep or Path(scratch))
            found = json.loads(subprocess.check_output([arguments.anekit, "estimate", path, *flags]))
            interval = f"{found['ms_low']:.2f} to {found['ms_high']:.2f}"
            print(f"| {name} | {published} | {found['ms']:.2f} | {interval} | {found['bound']} |")


if __name__ == "__main__":
    main()
