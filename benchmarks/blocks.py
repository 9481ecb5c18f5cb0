"""Compares anekit with llama.cpp on the same GGUF files, and prints a Markdown table.

Usage: python benchmarks/blocks.py FILE... [--threads N] [--rounds N]
       python benchmarks/blocks.py FILE... --text TEXT [--tokens N] [--devices cpu sim]

The first form times both in turn, each turn in a new process. The second compares tokens and perplexity.
Build with `cargo build --release` first, and install benchmarks/requirements.txt.
"""

import argparse
import json
import math
import statistics
import sys
from pathlib import Path
from typing import Any

from measuring import measure, parse_arguments, spread

PROMPT_TOKENS, DECODED_TOKENS = 256, 64


def add_own(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--text", type=Path, help="the text to score")
    parser.add_argument("--tokens", type=int, default=1024, help="how much of it; default: 1024")
    parser.add_argument("--devices", nargs="+", default=["cpu"], help="where to score it; default: cpu")
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)


def peer_score(file: Path, arguments: argparse.Namespace) -> dict[str, Any]:
    import llama_cpp
    import numpy as np

    count, threads = arguments.tokens, arguments.threads
    model = llama_cpp.Llama(
        str(file), n_ctx=count, n_threads=threads, n_threads_batch=threads, logits_all=True
    )
    tokens = model.tokenize(arguments.text.read_bytes()[: 16 * count], special=True)[:count]
    model.eval(tokens)
    logprobs = model.logits_to_logprobs(model.scores[: len(tokens) - 1])
    return {
        "tokens": tokens,
        "perplexity": math.exp(-logprobs[np.arange(len(tokens) - 1), tokens[1:]].mean()),
    }


def run_peer(arguments: argparse.Namespace) -> None:
    import peers

    file = arguments.files[0]
    if arguments.text:
        print(json.dumps(peer_score(file, arguments)))
    else:
        print(json.dumps(peers.llama_cpp(PROMPT_TOKENS, arguments.threads, file)))


def peer(file: Path, arguments: argparse.Namespace) -> Any:
    flags = ["--threads", str(arguments.threads), "--tokens", str(arguments.tokens), "--as-peer"]
    text = ["--text", str(arguments.text)] if arguments.text else []
    return measure([sys.executable, __file__, str(file), *flags, *text]).result


def quality(file: Path, arguments: argparse.Namespace) -> list[str]:
    theirs = peer(file, arguments)
    cells = [f"{theirs['perplexity']:.3f}"]
    for device in arguments.devices:
        flags = f"--device {device} --threads {arguments.threads} --max-tokens {arguments.tokens} --json"
        command = [str(arguments.anekit), "perplexity", str(arguments.text), "--model", str(file)]
        ours = measure(command + flags.split()).result
        if ours["tokens"] != theirs["tokens"]:
            sys.exit(f"the tokens of {file} differ from llama.cpp's")
        cells.append(f"{ours['perplexity']:.3f} ({ours['perplexity'] / theirs['perplexity'] - 1:+.2%})")
    return cells


def speed(file: Path, arguments: argparse.Namespace) -> list[str]:
    # The first new token comes from the prefill.
    flags = (
        f"--raw --device cpu --threads {arguments.threads} --max-tokens {DECODED_TOKENS + 1} --context 512"
    )
    flags += " --temperature 0 --draft off --ignore-eos --json"
    command = [
        str(arguments.anekit),
        "generate",
        " the" * PROMPT_TOKENS,
        "--model",
        str(file),
        *flags.split(),
    ]
    turns = [(measure(command), peer(file, arguments)) for _ in range(arguments.rounds)]
    cells = []
    for stage in ("prefill", "decode"):
        pairs = [(ours.result[f"{stage}_tokens_per_s"], theirs[stage]) for ours, theirs in turns]
        cells += [f"{statistics.median(rates):.1f}" for rates in zip(*pairs, strict=True)]
        cells.append(spread([ours / theirs for ours, theirs in pairs], 2))
    return [*cells, f"{max(ours.peak_mb for ours, _ in turns):.0f}", f"{file.stat().st_size / 1e6:.0f}"]


def main() -> None:
    arguments = parse_arguments(__doc__, add_own)
    if arguments.as_peer:
        run_peer(arguments)
        return
    if arguments.text:
        titles = ["llama.cpp", *(f"`{device}`" for device in arguments.devices)]
    else:
        titles = ["Prefill", "llama.cpp", "Ratio", "Decode", "llama.cpp", "Ratio", "Peak MB", "File MB"]
    print(f"| File | {' | '.join(titles)} |\n|---|{'---|' * len(titles)}")
    for file in arguments.files:
        cells = quality(file, arguments) if arguments.text else speed(file, arguments)
        print(f"| {file.stem} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
