"""What a call costs from Python, beside the same call from Rust.

Usage: benchmarks/python_call.py    with the anekit package installed
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import anekit
import numpy as np

CALLS = 20_000


def main() -> None:
    graph, x = anekit.Graph(), np.ones((1, 256), np.float32)
    graph.output("y", (graph.input("x", x.shape) @ np.ones((256, 16)) + 1).relu())
    with tempfile.TemporaryDirectory() as folder:
        program, array = Path(folder, "model.mil"), Path(folder, "x.npy")
        program.write_text(graph.to_mil())
        np.save(array, x)
        # The package's own command is the same build of the library.
        command = [
            "run",
            str(program),
            f"--input=x={array}",
            "--device=cpu",
            "--threads=1",
            f"--repeat={CALLS}",
            "--json",
        ]
        rust = (
            json.loads(subprocess.check_output([sys.executable, "-m", "anekit", *command]))["median_ms"] * 1e3
        )
        model = anekit.load(program, device="cpu", threads=1)
    times = []
    for _ in range(CALLS):
        started = time.perf_counter()
        model(x)
        times.append((time.perf_counter() - started) * 1e6)
    python = statistics.median(times)
    print(f"Rust {rust:.1f}, Python {python:.1f}: {python - rust:.1f} microseconds more for each call")


if __name__ == "__main__":
    main()
