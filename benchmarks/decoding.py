"""What drafts and batches gain on `cpu`, as ratios to one answer without them, taken in turn.

Build with `cargo build --release` first.
"""

import argparse
import json
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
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


def ask(url: str, prompt: str, tokens: int) -> str:
    messages = [{"role": "user", "content": prompt}]
    body = {"messages": messages, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    with urllib.request.urlopen(f"{url}/v1/chat/completions", json.dumps(body).encode()) as response:
        return str(json.load(response)["choices"][0]["message"]["content"])


def serve(arguments: argparse.Namespace, users: int) -> tuple[list[str], float, float]:
    """A new server's answers, its seconds to read the prompts, and its seconds to answer them after that."""
    flags = f"--port 0 --device cpu --threads {arguments.threads} --model {MEDIUM} --draft off --json"
    command = [arguments.anekit, "serve", *flags.split()]
    seconds = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            assert server.stdout is not None
            url = json.loads(server.stdout.readline())["url"]
            for tokens in [1, TOKENS]:
                started = time.perf_counter()
                with ThreadPoolExecutor(users) as pool:
                    answers = list(pool.map(partial(ask, url, tokens=tokens), PROSE))
                seconds.append(time.perf_counter() - started)
        finally:
            server.terminate()
    return answers, seconds[0], seconds[1]


def compare_users(arguments: argparse.Namespace) -> None:
    decoding, overall = [], []
    for _ in range(arguments.rounds):
        alone, reading_alone, answering_alone = serve(arguments, 1)
        together, reading, answering = serve(arguments, len(PROSE))
        if alone != together:
            sys.exit("the users got other answers together than alone")
        decoding.append(answering_alone / answering)
        overall.append((reading_alone + answering_alone) / (reading + answering))
    print(f"four users: {spread(decoding, 2)} times one's tokens/s, {spread(overall, 2)} with the prompts")


def main() -> None:
    arguments = parse_arguments(__doc__, lambda _: None)
    for label, prompt in COPYING.items():
        compare_drafts(arguments, f"360M, {label}", MEDIUM, [prompt], "lookup")
    compare_drafts(arguments, "360M, prose", MEDIUM, PROSE, "lookup")
    compare_drafts(arguments, "1.7B with the 135M, prose", LARGE, PROSE, SMALL)
    compare_users(arguments)


if __name__ == "__main__":
    main()
