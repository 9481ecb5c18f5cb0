"""Times stock ONNX models on cpu and in ONNX Runtime, in turn, on one thread and on several.

Usage: python benchmarks/graphs.py FOLDER [--threads N] [--rounds N] [NAME ...]

Both sides read the same file and input, and ONNX Runtime optimises the graph fully, as it does by default.
Prints a Markdown table, and exits with 1 if the answers differ or a target is missed.
The models are kept in FOLDER. Build with `cargo build --release` first.
"""

import argparse
import statistics
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import stock_models

from measuring import measure, parse_arguments, spread
from peers import median_ms

TITLES = {
    "mobilenet-v3": "MobileNetV3-Large",
    "efficientnet-b0": "EfficientNet-B0, random weights",
    "deeplab-v3": "DeepLabV3 on MobileNetV3, random weights",
    "u-net": "U-Net, random weights",
    "rapidocr-detector": "RapidOCR's detector",
    "rapidocr-classifier": "RapidOCR's classifier",
    "rapidocr-recogniser": "RapidOCR's recogniser",
    "magika": "Magika",
    "minilm-quantised": "MiniLM, quantised",
    "resnet-50": "ResNet-50",
    "dinov2-small": "DINOv2-small",
    "distilbert": "DistilBERT",
}
LEAST_MEAN_RATIO = 1.1
LEAST_RATIO = 0.8
MOST_ERROR = 1e-3
# A last bit can send an activation to the next level, and the layers after it magnify that. ONNX Runtime's
# own answer moves by 4% when its optimisations are turned off.
MOST_QUANTISED_ERROR = 0.1
TURN_MS = 400
LEAST_CALLS = 7


@dataclass
class Case:
    model: Path
    inputs: Path
    anekit: Path
    written: Path

    def ours(self, threads: int, calls: int) -> float:
        files = [str(self.model), "--input", str(self.inputs), "--output", str(self.written)]
        flags = f"--device cpu --threads {threads} --repeat {calls + 1} --json"
        return float(measure([str(self.anekit), "run", *files, *flags.split()]).result["median_ms"])

    def session(self, threads: int) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        return onnxruntime.InferenceSession(self.model, options, providers=["CPUExecutionProvider"])

    def theirs(self, threads: int, calls: int) -> float:
        """The session ends with the turn, so that its threads do not spin during ours."""
        with np.load(self.inputs) as inputs:
            return median_ms(partial(self.session(threads).run, None, dict(inputs)), calls)["ms"]

    def turns(self, threads: int, rounds: int) -> list[tuple[float, float]]:
        calls = max(LEAST_CALLS, round(TURN_MS / self.theirs(threads, 2)))
        return [(self.ours(threads, calls), self.theirs(threads, calls)) for _ in range(rounds)]


def add_models(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(TITLES), help="any of stock_models.py's")


def main() -> None:
    arguments = parse_arguments(__doc__, add_models)
    if unknown := set(arguments.names) - set(stock_models.ALL_MODELS):
        sys.exit(f"unknown model {min(unknown)}; choose from {', '.join(stock_models.ALL_MODELS)}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    files = {name: stock_models.fetch(name, arguments.folder) for name in arguments.names}
    onnxruntime.set_default_logger_severity(3)
    ratios: dict[int, list[float]] = {threads: [] for threads in sorted({1, arguments.threads})}
    faults = []

    print(f"ONNX Runtime {onnxruntime.__version__}; medians of {arguments.rounds} rounds")
    print("Above 1, anekit leads\n")
    titles = [
        f"{threads} thread{'s' * (threads > 1)}, ms | ONNX Runtime | Ratio (range)" for threads in ratios
    ]
    print(f"| Model | {' | '.join(titles)} | Difference |\n|---|{'--:|--:|---|' * len(ratios)}--:|")
    with tempfile.TemporaryDirectory() as scratch:
        for name, (model, inputs) in files.items():
            case = Case(model, inputs, arguments.anekit, Path(scratch, "outputs.npz"))
            cells = [TITLES.get(name, name)]
            for threads, found in ratios.items():
                turns = case.turns(threads, arguments.rounds)
                each = [theirs / ours for ours, theirs in turns]
                found.append(statistics.median(each))
                cells += [f"{statistics.median(side):.2f}" for side in zip(*turns, strict=True)]
                cells.append(spread(each, 2))
                if found[-1] < LEAST_RATIO:
                    faults.append(f"{name} on {threads} is below {LEAST_RATIO}")
            error = stock_models.error(case.written, model, inputs)
            if not error <= (MOST_QUANTISED_ERROR if name.endswith("quantised") else MOST_ERROR):
                faults.append(f"{name} gives another answer")
            print(f"| {' | '.join(cells)} | {error:.0e} |", flush=True)

    means = {threads: statistics.geometric_mean(found) for threads, found in ratios.items()}
    print(f"| Geometric mean |{''.join(f' | | {mean:.2f} |' for mean in means.values())} |")
    faults += [
        f"the mean on {threads} is below {LEAST_MEAN_RATIO}"
        for threads, mean in means.items()
        if mean < LEAST_MEAN_RATIO
    ]
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
