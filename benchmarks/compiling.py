"""The time and the memory that `anekit compile` takes on a language model, with an empty cache."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from measuring import Run, measure, parse_arguments, spread

FORMS = ["stored", "int8", "int4"]


def add_own(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a folder with config.json and safetensors files")
    parser.add_argument("--weights", nargs="+", choices=FORMS, default=FORMS, help="default: all three")


def compile_once(arguments: argparse.Namespace, form: str) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ANEKIT_CACHE_DIR"] = str(Path(folder, "cache"))
        command = [str(arguments.anekit), "compile", str(arguments.model), "-o", str(Path(folder, "out"))]
        weights = [] if form == "stored" else ["--weights", form]
        return measure([*command, *weights, "--threads", str(arguments.threads), "--json"], watch_memory=True)


def main() -> None:
    arguments = parse_arguments(__doc__, add_own)
    file_mb = sum(path.stat().st_size for path in arguments.model.glob("*.safetensors")) / 1e6
    if not file_mb:
        sys.exit(f"{arguments.model} has no safetensors file; name the folder that holds the model")
    print(f"The model's files take {file_mb:.0f} MB.\n")
    print("| Weights | Seconds | RSS less the files, MB | Anonymous, MB | Resident weights, MB |")
    print("|---|---|---|---|---|")
    for form in arguments.weights:
        runs = [compile_once(arguments, form) for _ in range(arguments.rounds)]
        anonymous = [run.peak_anonymous_mb for run in runs if run.peak_anonymous_mb is not None]
        cells = [
            form,
            spread([run.seconds for run in runs], 1),
            spread([run.peak_mb - file_mb for run in runs], 0),
            spread(anonymous, 0) if anonymous else "only on Linux",
            f"{runs[0].result['resident_weight_bytes'] / 1e6:.0f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
