"""How much sooner a follow-up turn of a 1000-token conversation starts than its first turn.

Build with `cargo build --release` first.
"""

import json
import statistics
import subprocess
import time
import urllib.request

from measuring import parse_arguments


def turn(url: str, messages: list[dict[str, str]]) -> tuple[float, int]:
    """Adds the answer to `messages`, and gives the seconds to its first text and the prompt's tokens."""
    body = {"messages": messages, "max_tokens": 16, "stream": True, "stream_options": {"include_usage": True}}
    started = time.perf_counter()
    with urllib.request.urlopen(f"{url}/v1/chat/completions", json.dumps(body).encode()) as response:
        first = response.readline()
        seconds = time.perf_counter() - started
        *chunks, last = (json.loads(line[6:]) for line in [first, *response] if line.startswith(b"data: {"))
    text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
    messages.append({"role": "assistant", "content": text})
    return seconds, last["usage"]["prompt_tokens"]


def main() -> None:
    arguments = parse_arguments(__doc__, lambda _: None)
    command = [arguments.anekit, "serve", "--port", "0", "--threads", str(arguments.threads), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout is not None
            url = json.loads(server.stdout.readline())["url"]
            ratios = []
            for index in range(arguments.rounds):
                messages = [{"role": "user", "content": f"{index}. " + "Tell me about the sea. " * 162}]
                first, tokens = turn(url, messages)
                messages.append({"role": "user", "content": "And about the sky?"})
                second, _ = turn(url, messages)
                ratios.append(first / second)
                print(f"{tokens} tokens: first turn {first * 1e3:.0f} ms, follow-up {second * 1e3:.0f} ms")
            print(f"the follow-up starts {statistics.median(ratios):.1f} times sooner")
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
