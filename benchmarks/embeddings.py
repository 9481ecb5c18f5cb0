"""Compares `anekit embed` with transformers on hub models, and watches its memory over 10,000 embeddings."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from measuring import measure

MODELS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "distilbert/distilbert-base-uncased",
    "FacebookAI/roberta-base",
]
TEXTS = [
    "The cat sleeps.",
    "",
    "Où est la bibliothèque ? 図書館はどこですか",
    "Tokens, tokens and more tokens. " * 7,
]


def mean_pooled(name: str) -> Any:
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
    with torch.no_grad():
        hiddens = [model(**tokenizer([text], return_tensors="pt")).last_hidden_state[0] for text in TEXTS]
    return np.stack([hidden.mean(0).numpy() for hidden in hiddens])


def least_cosine(left: Any, right: Any) -> float:
    lengths = np.linalg.norm(left, axis=1) * np.linalg.norm(right, axis=1)
    return float(((left * right).sum(1) / lengths).min())


def peak_megabytes(anekit: Path, device: str, count: int) -> float:
    """With a tiny model, so that anything kept for each embedding shows."""
    model = Path(__file__).resolve().parents[1] / "tests" / "fixtures" / "encoders" / "bert"
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "texts.txt").write_text("".join(f"{'a' * (line % 38)}\n" for line in range(count)))
        flags = ["--file", f"{scratch}/texts.txt", "--output", f"{scratch}/out.npz", "--placement", "engine"]
        return measure(
            [str(anekit), "embed", "--model", str(model), "--device", device, *flags, "--json"]
        ).peak_mb


def main() -> None:
    release = Path(__file__).resolve().parents[1] / "target" / "release" / "anekit"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="models that pool by the mean")
    parser.add_argument("--anekit", type=Path, default=release, help="default: the release build")
    arguments = parser.parse_args()
    # Before torch is imported, since a child starts with its parent's peak.
    for device in ("cpu", "sim"):
        peaks = {count: round(peak_megabytes(arguments.anekit, device, count), 1) for count in (1000, 10000)}
        print(f"peak MB on {device}, by embeddings: {json.dumps(peaks)}", flush=True)
    for name in arguments.models:
        expected, command = (
            mean_pooled(name),
            [str(arguments.anekit), "embed", *TEXTS, "--model", name, "--json"],
        )
        results = [
            measure([*command, "--device", device, "--placement", "engine"]).result
            for device in ("cpu", "sim")
        ]
        cosines = [least_cosine(expected, np.array(result["embeddings"])) for result in results]
        print(f"| `{name}` | {cosines[0]:.6f} | {cosines[1]:.6f} |", flush=True)


if __name__ == "__main__":
    main()
