"""Times SmolLM2-135M-Instruct on the CPU engine, taking turns with a peer, and prints medians and ratios.

Usage: python benchmarks/llm.py [--peer "COMMAND"] [--threads N]

Build with `cargo build --release` first. The peer's command is run as it is given, so it must set its own
threads. It times a prompt of 256 tokens and 64 more after it, and prints
{"llm": {"prefill_tokens_per_s": ..., "decode_tokens_per_s": ...}}.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The size of its model.safetensors.
WEIGHT_BYTES = 269_060_552
MEMORY_LIMIT_MB = 2 * WEIGHT_BYTES / 1e6 + 200
FIRST_TOKEN_LIMIT_S = 1.0
PROMPT_TOKENS, DECODED_TOKENS = 256, 64
RATES = {"prefill": "prefill_tokens_per_s", "decode": "decode_tokens_per_s"}


@dataclass
class Run:
    result: Any
    seconds: float
    peak_mb: float


def measure(command: list[str]) -> Run:
    """Runs a command that prints JSON. Its stderr is shown only if it fails."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        try:
            process = subprocess.Popen(command, stdout=output, stderr=errors)
        except OSError as error:
            sys.exit(f"cannot start {command[0]}: {error.strerror}")
        # Unlike getrusage, wait4 gives the peak of this child alone.
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            sys.exit(f"{errors.read()}{command[0]} exited with {process.returncode}")
        unit = 1 if sys.platform == "darwin" else 1024
        return Run(json.load(output), seconds, usage.ru_maxrss * unit / 1e6)


def generate(binary: Path, threads: int, prompt: str, tokens: int, *flags: str) -> Run:
    settings = f"--model {MODEL} --device cpu --threads {threads} --max-tokens {tokens} --temperature 0"
    return measure([str(binary), "generate", prompt, *settings.split(), "--ignore-eos", "--json", *flags])


def throughput(binary: Path, threads: int) -> Run:
    # The first new token comes from the prefill.
    run = generate(binary, threads, " the" * PROMPT_TOKENS, DECODED_TOKENS + 1, "--raw")
    counts = len(run.result["prompt_tokens"]), len(run.result["tokens"]) - 1
    if counts != (PROMPT_TOKENS, DECODED_TOKENS):
        sys.exit(f"timed {counts} tokens in place of {(PROMPT_TOKENS, DECODED_TOKENS)}")
    return run


def spread(values: list[float], digits: int) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def report(ours: list[Run], peers: list[Run], starts: list[Run]) -> None:
    for label, key in RATES.items():
        our_rates = [run.result[key] for run in ours]
        line = f"{label}: {spread(our_rates, 1)} tokens/s"
        if peer_rates := [run.result["llm"][key] for run in peers]:
            ratio = statistics.median(our_rates) / statistics.median(peer_rates)
            line += f"; peer {spread(peer_rates, 1)}; ratio {ratio:.2f}"
        print(line)
    peak = max(run.peak_mb for run in ours)
    print(f"peak memory: {peak:.0f} MB; limit {MEMORY_LIMIT_MB:.0f}; ratio {peak / MEMORY_LIMIT_MB:.2f}")
    seconds = spread([run.seconds for run in starts], 2)
    print(f"warm start to first token and exit: {seconds} s; limit {FIRST_TOKEN_LIMIT_S:.2f}")


def main() -> None:
    release = Path(__file__).resolve().parents[1] / "target" / "release" / "anekit"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peer", metavar="COMMAND", type=shlex.split, help="the command that times the peer")
    parser.add_argument("--threads", type=int, default=os.cpu_count() or 1, help="default: all cores")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each side; default: 5")
    parser.add_argument("--anekit", type=Path, default=release, help="default: the release build")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    # Downloads the model if need be, and brings it into the page cache.
    throughput(arguments.anekit, arguments.threads)
    ours, peers, starts = [], [], []
    # A shared machine's speed drifts, so the two sides alternate.
    for _ in range(arguments.rounds):
        starts.append(generate(arguments.anekit, arguments.threads, "Why is the sky blue?", 1))
        ours.append(throughput(arguments.anekit, arguments.threads))
        if arguments.peer:
            peers.append(measure(arguments.peer))
    print(f"{MODEL} on cpu, {arguments.threads} threads: median (range) of {arguments.rounds} rounds")
    report(ours, peers, starts)


if __name__ == "__main__":
    main()
