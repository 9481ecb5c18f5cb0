"""What drafts and batches gain on `cpu`, as ratios to one answer without them, taken in turn.

Build with `cargo build --release` first.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from measuring import measure, parse_arguments, spread

SMALL, MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ["135M", "360M", "1.7B"])
PARAGRAPH = (
    "The harbour town wakes before dawn. Fishermen check their nets under yellow lamps, while the baker on "
    "the corner pulls the first loaves from her oven. By seven the ferry has sounded its horn twice, and "
    "children run down the hill with their coats half buttoned. Nobody hurries after that, because the next "
    "boat does not leave until noon."
)
COPYING = {
    "repeat": f"Repeat this paragraph exactly:\n\n{PARAGRAPH}",
    "edit": f"Copy this paragraph, but replace the word 'baker' with 'cook':\n\n{PARAGRAPH}",
}
PROSE = [
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper.",
    "Explain how vaccines work.",
    "What should I see on a weekend in Lisbon?",
]
TOKENS = 128


def generate(arguments: argparse.Namespace, model: str, prompt: str, draft: str) -> Any:
    flags = f"--device cpu --threads {arguments.threads} --max-tokens {TOKENS} --temperature 0 --json"
    command = [str(arguments.anekit), "generate", prompt, "--model", model, "--draft", draft]
    return measure([*command, *flags.split()]).result


def compare_drafts(
    arguments: argparse.Namespace, label: str, model: str, prompts: list[str], draft: str
) -> None:
    ratios = []
    for _ in range(arguments.rounds):
        seconds = {"off": 0.0, draft: 0.0}
        tokens = passes = 0
        for prompt in prompts:
            results = {side: generate(arguments, model, prompt, side) for side in seconds}
            if results[draft]["tokens"] != results["off"]["tokens"]:
                sys.exit(f"the draft changed the answer to {prompt!r}")
            decoded = len(results[draft]["tokens"]) - 1
            tokens += decoded
            passes += results[draft]["decode_passes"]
            for side, result in results.items():
                seconds[side] += decoded / result["decode_tokens_per_s"]
        ratios.append(seconds["off"] / seconds[draft])
    print(f"{label}: {tokens / passes:.2f} tokens a pass, {spread(ratios, 2)} times as fast", flush=True)


def ask(url: str, prompt: str) -> tuple[str, int]:
    messages = [{"role": "user", "content": prompt}]
    body = {"messages": messages, "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
    with urllib.request.urlopen(f"{url}/v1/chat/completions", json.dumps(body).encode()) as response:
        answer = json.load(response)
    return answer["choices"][0]["message"]["content"], answer["usage"]["completion_tokens"]


def serve(arguments: argparse.Namespace, users: int) -> tuple[list[str], float]:
    """The answers of a new server, and its tokens a second, reading the prompts included."""
    flags = f"--port 0 --device cpu --threads {arguments.threads} --model {MEDIUM} --draft off --json"
    command = [arguments.anekit, "serve", *flags.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            assert server.stdout is not None
            url = json.loads(server.stdout.readline())["url"]
            started = time.perf_counter()
            with ThreadPoolExecutor(users) as pool:
                answers = list(pool.map(lambda prompt: ask(url, prompt), PROSE))
            seconds = time.perf_counter() - started
        finally:
            server.terminate()
    return [text for text, _ in answers], sum(tokens for _, tokens in answers) / seconds


def compare_users(arguments: argparse.Namespace) -> None:
    ratios, rates = [], []
    for _ in range(arguments.rounds):
        (alone, one), (together, four) = serve(arguments, 1), serve(arguments, len(PROSE))
        if alone != together:
            sys.exit("the users got other answers together than alone")
        ratios.append(four / one)
        rates.append(one)
    print(f"four users: {spread(ratios, 2)} times one user's {statistics.median(rates):.1f} tokens/s")


def main() -> None:
    arguments = parse_arguments(__doc__, lambda _: None)
    for label, prompt in COPYING.items():
        compare_drafts(arguments, f"360M, {label}", MEDIUM, [prompt], "lookup")
    compare_drafts(arguments, "360M, prose", MEDIUM, PROSE, "lookup")
    compare_drafts(arguments, "1.7B with the 135M, prose", LARGE, PROSE, SMALL)
    compare_users(arguments)


if __name__ == "__main__":
    main()
