"""Plans each model that hub_models.py exported, runs it on sim, and compares it with PyTorch's output."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from measuring import measure


def cosine(actual: np.ndarray, expected: np.ndarray) -> float:
    left, right = actual.astype(np.float64).ravel(), expected.astype(np.float64).ravel()
    return float(left @ right / np.linalg.norm(left) / np.linalg.norm(right))


def row(anekit: str, model: Path, chip: str, is_calibrated: bool) -> str:
    inputs, expected = (model.with_name(f"{model.stem}-{part}.npz") for part in ("inputs", "expected"))
    with tempfile.TemporaryDirectory() as scratch:
        compiled, outputs = f"{scratch}/compiled", f"{scratch}/outputs.npz"
        shapes = [f"--shape={name}={'x'.join(map(str, x.shape))}" for name, x in np.load(inputs).items()]
        flags = ["--calibrate", str(inputs)] if is_calibrated else shapes
        plan = measure([anekit, "compile", str(model), "-o", compiled, "--chip", chip, "--json", *flags])
        estimate = measure([anekit, "estimate", compiled, "--json"]).result
        measure([anekit, "run", compiled, "--device=sim", f"--input={inputs}", "-o", outputs, "--json"])
        worst = min(cosine(np.load(outputs)[name], x) for name, x in np.load(expected).items())
    entry = plan.result["entries"]["main"]
    share, dispatches = entry["engine_mac_fraction"], entry["dispatches"]
    return f"| {model.name} | {worst:.6f} | {share:.2%} | {dispatches} | {estimate['ms']:.2f} |"


def main() -> None:
    release = Path(__file__).resolve().parents[1] / "target" / "release" / "anekit"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", help="each beside its inputs and expected outputs")
    parser.add_argument("--chip", default="m4")
    parser.add_argument("--calibrate", action="store_true", help="calibrate on the inputs")
    parser.add_argument("--anekit", type=Path, default=release, help="default: the release build")
    arguments = parser.parse_args()
    print("| Model | Cosine | Multiply-adds on the engine | Dispatches | Estimated ms |\n" + "|---" * 5 + "|")
    for model in arguments.models:
        print(row(str(arguments.anekit), model, arguments.chip, arguments.calibrate), flush=True)


if __name__ == "__main__":
    main()
