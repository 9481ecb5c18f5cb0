"""Times a Stories110M training step on the CPU engine, taking turns with a peer.

Usage: python benchmarks/train.py [--peer "COMMAND"] [--threads N]

Build with `cargo build --release` first. The peer's command is run as it is given, so it must set its own
threads. It times one AdamW step on 256 tokens, and prints {"train": {"step_ms": ...}}.
"""

import statistics
import tempfile
from pathlib import Path

from measuring import Run, measure, parse_arguments, spread

STEPS, LONG_STEPS = 6, 30


def train(binary: Path, threads: int, steps: int) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder) / "data.txt"
        data.write_text(" ".join(str(number * number) for number in range(10_000)))
        settings = (
            f"--model stories110m --seq 256 --batch 1 --validation 0 --steps {steps} --threads {threads}"
        )
        paths = ["--data", str(data), "--out", str(Path(folder) / "run")]
        return measure([str(binary), "train", *settings.split(), *paths, "--device", "cpu", "--json"])


def main() -> None:
    arguments = parse_arguments(__doc__)
    ours, peers = [], []
    for _ in range(arguments.rounds):
        ours.append(train(arguments.anekit, arguments.threads, STEPS))
        if arguments.peer:
            peers.append(measure(arguments.peer).result["train"]["step_ms"])
    times = [run.result["step_ms"] for run in ours]
    print(f"Stories110M on cpu, {arguments.threads} threads: median (range) of {arguments.rounds} rounds")
    print(f"step: {spread(times, 0)} ms")
    if peers:
        print(f"peer: {spread(peers, 0)} ms; ratio {statistics.median(peers) / statistics.median(times):.2f}")
    longer = train(arguments.anekit, arguments.threads, LONG_STEPS)
    for steps, run in [(STEPS, ours[0]), (LONG_STEPS, longer)]:
        print(f"peak memory over {steps} steps: {run.peak_mb:.0f} MB")


if __name__ == "__main__":
    main()
