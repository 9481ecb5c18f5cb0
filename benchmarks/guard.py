"""Runs stock models on sim with no flag, and compares them with ONNX Runtime. Then counts what --input saves.

Prints Markdown tables, and exits with 1 if a model misses a target. The models are kept in FOLDER.
"""

import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import onnxruntime
import stock_models

from measuring import measure, model_arguments

CHIPS = ("m1", "m4")
MOST_ERROR = 0.02
LEAST_ENGINE_SHARE = 0.95
# A recurrent cell of this size is too small to repay its dispatches.
EXEMPT_FROM_SHARE = ("silero-vad",)
MOST_OPS = {"resnet-50": 160, "mobilenet-v3": 372}
MOST_WATCH_SHARE = 0.05


def call(anekit: Path, *arguments: object) -> Any:
    return measure([str(anekit), *map(str, arguments), "--no-cache", "--json"]).result


def report_answer(anekit: Path, name: str, folder: Path, scratch: Path) -> bool:
    model, inputs = stock_models.fetch(name, folder)
    written = scratch / "outputs.npz"

    def run(*flags: str) -> tuple[float, Any]:
        result = call(anekit, "run", model, "--input", inputs, "--output", written, "--device", "sim", *flags)
        return stock_models.error(written, model, inputs), result

    unguarded, _ = run("--guard", "off")
    cells, is_met = [f"{unguarded:.2%}"], True
    for chip in CHIPS:
        off, result = run("--chip", chip)
        share = result["engine_mac_fraction"]
        cells += [f"{off:.2%}", f"{share:.1%}"]
        is_on_engine = share >= LEAST_ENGINE_SHARE or name in EXEMPT_FROM_SHARE
        is_met &= off <= MOST_ERROR and is_on_engine and not result["warnings"]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return is_met


def ops(folder: Path) -> int:
    """Those of all the programs, besides constants."""
    programs = (path.read_text() for path in folder.glob("programs/*/model.mil"))
    return sum(kind != "const" for text in programs for kind in re.findall(r"> \w+ = (\w+)\(", text))


def report_leanness(anekit: Path, name: str, folder: Path, scratch: Path) -> bool:
    model, inputs = stock_models.fetch(name, folder)
    counts, times = [], []
    for flags in (["--guard", "off"], ["--input", inputs], ["--input", inputs, "--guard", "off"]):
        call(anekit, "compile", model, "--output", scratch / "plan", *flags)
        counts.append(ops(scratch / "plan"))
        times.append(call(anekit, "estimate", model, "--chip", "m5-pro", *flags)["ms"])
    blind_ms, lean_ms, unwatched_ms = times
    watch = lean_ms / unwatched_ms - 1
    print(
        f"| {name} | {counts[0]} | {counts[1]} | {blind_ms:.2f} | {lean_ms:.2f} | {watch:.1%} |", flush=True
    )
    return bool(counts[1] <= MOST_OPS[name] and watch <= MOST_WATCH_SHARE)


def main() -> None:
    arguments = model_arguments(__doc__, list(stock_models.MODELS))
    anekit, folder = arguments.anekit, arguments.folder
    onnxruntime.set_default_logger_severity(3)
    with tempfile.TemporaryDirectory() as scratch:
        print(
            "| Model | Error with `--guard off` | Error on M1 | On the engine | Error on M4 | On the engine |"
        )
        print("|---|--:|--:|--:|--:|--:|")
        verdicts = [report_answer(anekit, name, folder, Path(scratch)) for name in arguments.names]
        print()
        print("| Model | Ops without data | With `--input` | Estimated ms without | With | The watch |")
        print("|---|--:|--:|--:|--:|--:|")
        counted = [name for name in arguments.names if name in MOST_OPS]
        verdicts += [report_leanness(anekit, name, folder, Path(scratch)) for name in counted]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
