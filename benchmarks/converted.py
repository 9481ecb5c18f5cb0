"""Runs four hub models, each as ONNX and as Core ML, on cpu and sim, and compares them with PyTorch.

It also counts the forms without a witness in their plans for every chip. Prints a Markdown table,
and exits with 1 if a model misses a target. The exports are kept in FOLDER.
"""

import sys
import tempfile
from pathlib import Path

import hub_models
import numpy as np

from measuring import measure, model_arguments

LEAST_COSINE = {"cpu": 0.9999, "sim": 0.999}
LEAST_ENGINE_SHARE = 0.99
MOST_DISPATCHES = 4
CHIPS = "m1,m2,m3,m4,m5,m6"


def cosine(anekit: Path, model: Path, device: str, scratch: Path) -> float:
    given, written = model.with_name(f"{model.stem}-inputs.npz"), scratch / "outputs.npz"
    flags = ["--input", str(given), "--output", str(written), "--device", device, "--placement", "engine"]
    measure([str(anekit), "run", str(model), *flags, "--chip", "m4", "--no-cache", "--json"])
    with np.load(model.with_name(f"{model.stem}-expected.npz")) as expected, np.load(written) as actual:
        (name,) = expected
        left, right = (arrays[name].astype(np.float64).ravel() for arrays in (expected, actual))
    return float(left @ right / np.linalg.norm(left) / np.linalg.norm(right))


def unwitnessed(anekit: Path, model: Path) -> int:
    findings = measure([str(anekit), "check", str(model), "--chip", CHIPS, "--json"]).result["findings"]
    return sum(finding["rule"] == "UNWITNESSED" for finding in findings)


def report(anekit: Path, model: Path) -> bool:
    """Prints a model's row, and tells whether it meets every target."""
    with tempfile.TemporaryDirectory() as scratch:
        cosines = {device: cosine(anekit, model, device, Path(scratch)) for device in LEAST_COSINE}
        flags = ["-o", f"{scratch}/plan", "--placement", "engine", "--chip", "m4", "--json"]
        entry = measure([str(anekit), "compile", str(model), *flags]).result["entries"]["main"]
    share, dispatches = entry["engine_mac_fraction"], entry["dispatches"]
    doubts = unwitnessed(anekit, model)
    accuracy = f"{cosines['cpu']:.6f} | {cosines['sim']:.6f}"
    print(f"| {model.name} | {accuracy} | {share:.2%} | {dispatches} | {doubts} |", flush=True)
    is_close = all(cosines[device] >= least for device, least in LEAST_COSINE.items())
    return bool(is_close and share >= LEAST_ENGINE_SHARE and dispatches <= MOST_DISPATCHES and doubts == 0)


def main() -> None:
    arguments = model_arguments(__doc__, list(hub_models.CASES))
    for name in arguments.names:
        hub_models.export(name, arguments.folder)
    print("| Model | Cosine on `cpu` | Cosine on `sim` | Work on the engine | Dispatches | Unwitnessed |")
    print("|---|--:|--:|--:|--:|--:|")
    models = [
        arguments.folder / f"{name}.{ending}" for name in arguments.names for ending in hub_models.FORMATS
    ]
    verdicts = [report(arguments.anekit, model) for model in models]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
