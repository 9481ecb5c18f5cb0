"""Times SmolLM2-135M-Instruct on the CPU engine, taking turns with a peer, and prints medians and ratios.

Usage: python benchmarks/llm.py [--peer "COMMAND"] [--threads N]

Build with `cargo build --release` first. The peer's command is run as it is given, so it must set its own
threads. It times a prompt of 256 tokens and 64 more after it, and prints
{"llm": {"prefill_tokens_per_s": ..., "decode_tokens_per_s": ...}}.
"""

import statistics
import sys
from pathlib import Path

from measuring import Run, measure, parse_arguments, spread

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The size of its model.safetensors.
WEIGHT_BYTES = 269_060_552
MEMORY_LIMIT_MB = 2 * WEIGHT_BYTES / 1e6 + 200
FIRST_TOKEN_LIMIT_S = 1.0
PROMPT_TOKENS, DECODED_TOKENS = 256, 64
RATES = {"prefill": "prefill_tokens_per_s", "decode": "decode_tokens_per_s"}


def generate(binary: Path, threads: int, prompt: str, tokens: int, *flags: str) -> Run:
    settings = f"--model {MODEL} --device cpu --threads {threads} --max-tokens {tokens} --temperature 0"
    # A peer does not speculate.
    settings += " --draft off"
    return measure([str(binary), "generate", prompt, *settings.split(), "--ignore-eos", "--json", *flags])


def throughput(binary: Path, threads: int) -> Run:
    # The first new token comes from the prefill.
    run = generate(binary, threads, " the" * PROMPT_TOKENS, DECODED_TOKENS + 1, "--raw")
    counts = len(run.result["prompt_tokens"]), len(run.result["tokens"]) - 1
    if counts != (PROMPT_TOKENS, DECODED_TOKENS):
        sys.exit(f"timed {counts} tokens in place of {(PROMPT_TOKENS, DECODED_TOKENS)}")
    return run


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
    arguments = parse_arguments(__doc__)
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
