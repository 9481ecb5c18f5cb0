"""Times the CPU engine and its peers in turn, and prints each ratio beside its target as a Markdown table.

Usage: python benchmarks/compare.py [--threads N] [--rounds N] [--before BINARY] [WORKLOAD ...]

Build with `cargo build --release` first, and install benchmarks/requirements.txt.
Every turn is a new process. With --before, an earlier build takes the place of the peers.
"""

import argparse
import math
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import llm
import sim
import train
import workloads
from measuring import measure, parse_arguments, spread


@dataclass(frozen=True)
class Row:
    work: str
    unit: str
    against: str = ""
    target: str = ""


# Our figure, and what it is held against.
Turn = dict[Row, tuple[float, float]]


@dataclass
class Bench:
    binary: Path
    threads: int
    runs_peers: bool = True

    def peer(self, name: str) -> dict[str, float]:
        if not self.runs_peers:
            return defaultdict(lambda: math.nan)
        script = Path(__file__).with_name("peers.py")
        return dict(measure([sys.executable, str(script), name, str(self.threads)]).result)

    def generate(self, prompt: int, *flags: str, threads: int | None = None) -> tuple[float, float]:
        """The rates of prefill and decode. The first new token comes from the prefill."""
        tokens = workloads.DECODED_TOKENS + 1
        context = ["--context", str(max(2048, prompt + tokens))]
        run = llm.generate(
            self.binary, threads or self.threads, " the" * prompt, tokens, "--raw", *context, *flags
        )
        counts = len(run.result["prompt_tokens"]), len(run.result["tokens"])
        if counts != (prompt, tokens):
            sys.exit(f"timed {counts} tokens in place of {(prompt, tokens)}")
        return run.result["prefill_tokens_per_s"], run.result["decode_tokens_per_s"]

    def run(self, graph: workloads.Graph) -> float:
        with tempfile.TemporaryDirectory() as folder:
            np.savez(f"{folder}/in.npz", **graph.inputs)
            files = [str(graph.path), "--input", f"{folder}/in.npz", "--output", f"{folder}/out.npz"]
            flags = f"--device cpu --threads {self.threads} --repeat {graph.repeats + 1}"
            return float(
                measure([str(self.binary), "run", *files, *flags.split(), "--json"]).result["median_ms"]
            )

    def llm(self) -> Turn:
        (prefill, decode), peer = self.generate(workloads.SHORT_PROMPT), self.peer("llm")
        streamed = decode * llm.WEIGHT_BYTES / 1e9, self.peer("bandwidth")["gb_per_s"]
        return {
            Row("SmolLM2-135M, prefill of 256", "tokens/s", "llama.cpp", "1.3"): (prefill, peer["prefill"]),
            Row("Decode of the next 64", "tokens/s", "llama.cpp", "1.2"): (decode, peer["decode"]),
            Row("Weights read in that decode", "GB/s", "memory bandwidth", "or 0.85"): streamed,
        }

    def long(self) -> Turn:
        (prefill, decode), peer = self.generate(workloads.LONG_PROMPT), self.peer("long")
        return {
            Row(f"Prefill of {workloads.LONG_PROMPT}", "tokens/s", "llama.cpp"): (prefill, peer["prefill"]),
            Row("Decode up to 2048", "tokens/s", "llama.cpp", "1.0"): (decode, peer["decode"]),
        }

    def scaling(self) -> Turn:
        many, one = (self.generate(workloads.SHORT_PROMPT, threads=count)[0] for count in (self.threads, 1))
        target = "1.7" if self.threads == 2 else ""
        return {Row(f"Prefill on {self.threads} threads", "tokens/s", "1 thread", target): (many, one)}

    def weights(self) -> Turn:
        fp16, int8, int4 = (self.generate(16, "--weights", form)[1] for form in ("fp16", "int8", "int4"))
        return {
            Row("Decode with int8 weights", "tokens/s", "fp16 weights", "1.5"): (int8, fp16),
            Row("Decode with int4 weights", "tokens/s", "fp16 weights"): (int4, fp16),
        }

    def graph(self, name: str, row: Row) -> Turn:
        return {row: (self.run(workloads.GRAPHS[name]()), self.peer(name)["ms"])}

    def train(self) -> Turn:
        ours = train.train(self.binary, self.threads, 4).result["step_ms"]
        return {Row("Stories110M, a training step", "ms", "PyTorch", "2.0"): (ours, self.peer("train")["ms"])}

    def sim(self) -> Turn:
        rates = {name: sim.billions_a_second(self.binary, self.threads, name) for name in sim.WORKLOADS}
        return {
            Row(f"`sim`, {name}", "billion products/s", "target", "1.0"): (rate, 15)
            for name, rate in rates.items()
        }


WORKLOADS: dict[str, Callable[[Bench], Turn]] = {
    "llm": Bench.llm,
    "minilm": lambda bench: bench.graph("minilm", Row("MiniLM, 128 tokens", "ms", "ONNX Runtime", "1.0")),
    "resnet": lambda bench: bench.graph("resnet", Row("ResNet-50", "ms", "ONNX Runtime", "0.9")),
    "train": Bench.train,
    "matmul": lambda bench: bench.graph("matmul", Row("2048-cubed matmul", "ms", "numpy's BLAS", "0.95")),
    "long": Bench.long,
    "scaling": Bench.scaling,
    "weights": Bench.weights,
    "sim": Bench.sim,
}


def beside_earlier(workload: Callable[[Bench], Turn], now: Path, before: Path, threads: int) -> Turn:
    earlier = workload(Bench(before, threads, runs_peers=False))
    ours = workload(Bench(now, threads, runs_peers=False))
    return {Row(row.work, row.unit, "before"): (ours[row][0], earlier[row][0]) for row in ours}


def show(row: Row, pairs: list[tuple[float, float]]) -> None:
    ours, theirs = (statistics.median(side) for side in zip(*pairs, strict=True))
    ratios = spread([other / own if row.unit == "ms" else own / other for own, other in pairs], 2)
    cells = [f"{row.work}, {row.unit}", f"{ours:.1f}", f"{row.against}: {theirs:.1f}", ratios, row.target]
    print(f"| {' | '.join(cells)} |", flush=True)


def add_workloads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--before", type=Path, metavar="BINARY", help="an earlier build to compare with")
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; default: all")


def main() -> None:
    arguments = parse_arguments(__doc__, add_workloads)
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        sys.exit(f"unknown workload {min(unknown)}; choose from {', '.join(WORKLOADS)}")
    for name in ("OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS", "OMP_NUM_THREADS"):
        os.environ[name] = str(arguments.threads)
    # Left to itself, OpenBLAS picks the best kernels for the processor.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    bench = Bench(arguments.anekit, arguments.threads)

    def take_turn(name: str) -> Turn:
        if arguments.before:
            return beside_earlier(WORKLOADS[name], arguments.anekit, arguments.before, arguments.threads)
        return WORKLOADS[name](bench)

    print(f"{arguments.threads} threads; medians of {arguments.rounds} rounds; above 1, anekit leads\n")
    print("| Work | anekit | Against | Ratio (range) | Target |\n|---|---|---|---|---|")
    for name in arguments.workloads or WORKLOADS:
        turns = [take_turn(name) for _ in range(arguments.rounds)]
        for row in turns[0]:
            show(row, [turn[row] for turn in turns])


if __name__ == "__main__":
    main()
