"""The server's routes, the fields that each accepts, and the fields of its replies."""

import contextlib
import http.client
import json
import subprocess
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from build import ENCODER, LANGUAGE_MODEL, Build, ProbeError
from json_fields import fields

KEY = "a-key"
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
EMBEDDINGS = "/v1/embeddings"
HELLO = {"role": "user", "content": "Hello"}

# A request that each route answers. The variations below change one field of it.
BODIES: dict[str, dict[str, Any]] = {
    CHAT: {"messages": [HELLO], "max_tokens": 3, "ignore_eos": True, "temperature": 0},
    COMPLETIONS: {"prompt": "Hello", "max_tokens": 3, "ignore_eos": True, "temperature": 0},
    EMBEDDINGS: {"input": "Hello"},
}

# A server cannot be asked which fields it takes, so a new field must be listed here to be recorded.
LABELS: dict[str, list[Any]] = {
    "user": ["someone"],
    "metadata": [{}],
    "store": [False],
    "service_tier": ["auto"],
    "safety_identifier": ["someone"],
    "prompt_cache_key": ["key"],
}
SAMPLING: dict[str, list[Any]] = {
    "model": [LANGUAGE_MODEL.name, None],
    "max_tokens": [1],
    "temperature": [0, 2.0],
    "top_p": [0.5, 1],
    "top_k": [0, 5],
    "seed": [1, -1],
    "stop": ["x", ["x", "y"]],
    "n": [2],
    "presence_penalty": [-2, 2],
    "frequency_penalty": [-2, 2],
    "ignore_eos": [False],
    "stream": [False, True],
    "stream_options": [{"include_usage": True}, {"include_obfuscation": False}],
    "logprobs": [False],
    "logit_bias": [{}],
}
VARIATIONS: dict[str, dict[str, list[Any]]] = {
    CHAT: {
        **LABELS,
        **SAMPLING,
        "messages": [
            [{"role": "system", "content": "Hush"}, HELLO],
            [{"role": "developer", "content": "Hush"}, HELLO],
            [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}],
            [HELLO, {"role": "assistant", "content": "Hi", "tool_calls": [], "annotations": []}, HELLO],
        ],
        "max_completion_tokens": [1],
        "tools": [[]],
        "tool_choice": ["none", "auto"],
        "parallel_tool_calls": [False, True],
        "response_format": [{"type": "text"}],
        "modalities": [["text"]],
        "top_logprobs": [0],
    },
    COMPLETIONS: {
        **LABELS,
        **SAMPLING,
        "prompt": ["Hello", ["Hello", "Hi"]],
        "max_tokens": [0, 1],
        "echo": [True],
        "best_of": [1],
        "suffix": [""],
    },
    EMBEDDINGS: {
        **LABELS,
        "model": [ENCODER.name, None],
        "input": ["Hello", ["Hello", "Hi"]],
        "encoding_format": ["float", "base64"],
        "dimensions": [json.loads((ENCODER / "config.json").read_text())["hidden_size"]],
    },
}


class Client:
    def __init__(self, announcement: dict[str, Any]) -> None:
        self.announcement = announcement

    def ask(self, path: str, body: Any = None, key: str = KEY) -> tuple[int, list[Any]]:
        """The status, and the reply's JSON: one object, or each event of a stream."""
        address = urlsplit(self.announcement["url"]).netloc
        headers = {"Authorization": f"Bearer {key}"}
        with contextlib.closing(http.client.HTTPConnection(address, timeout=120)) as connection:
            if body is None:
                connection.request("GET", path, headers=headers)
            else:
                connection.request("POST", path, json.dumps(body), headers)
            response = connection.getresponse()
            text = response.read().decode()
        if response.getheader("Content-Type") != "text/event-stream":
            return response.status, [json.loads(text)]
        events = text.removesuffix("data: [DONE]\n\n").split("\n\n")
        return response.status, [json.loads(event.removeprefix("data: ")) for event in events if event]

    def describe(self, label: str, path: str, body: Any = None, key: str = KEY) -> set[str]:
        status, replies = self.ask(path, body, key)
        found = {f"{label}: answers {status}"}
        for reply in replies:
            found |= fields(label, reply)
            if "error" in reply and reply["error"].get("code"):
                found.add(f"{label}: has the code {reply['error']['code']}")
        return found


@contextlib.contextmanager
def serve(build: Build) -> Iterator[Client]:
    models = ["--model", str(LANGUAGE_MODEL), "--embed", str(ENCODER), "--device", "cpu"]
    command = [str(build.binary), "serve", *models, "--port", "0", "--api-key", KEY, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            announcement = process.stdout.readline()
            if not announcement:
                raise ProbeError("`anekit serve` did not start")
            yield Client(json.loads(announcement))
        finally:
            process.kill()


def facts(build: Build) -> set[str]:
    with serve(build) as client:
        announced = fields("anekit serve --json", client.announcement)
        return announced | replies(client) | errors(client) | accepted_fields(client)


def replies(client: Client) -> set[str]:
    found = client.describe("GET /health", "/health", key="needs-none")
    found |= client.describe("GET /v1/models", "/v1/models")
    found |= client.describe("GET /v1/models/ID", f"/v1/models/{LANGUAGE_MODEL}")
    for route, body in BODIES.items():
        found |= client.describe(f"POST {route}", route, body)
    for route in (CHAT, COMPLETIONS):
        streamed = BODIES[route] | {"stream": True, "stream_options": {"include_usage": True}}
        found |= client.describe(f"POST {route} (streamed)", route, streamed)
    encoded = BODIES[EMBEDDINGS] | {"encoding_format": "base64"}
    return found | client.describe(f"POST {EMBEDDINGS} (base64)", EMBEDDINGS, encoded)


def errors(client: Client) -> set[str]:
    body = BODIES[COMPLETIONS]
    found = client.describe("a wrong key", COMPLETIONS, body, key="wrong")
    found |= client.describe("an unknown route", "/no-such-route")
    found |= client.describe("a wrong method", COMPLETIONS)
    found |= client.describe("an unknown model", COMPLETIONS, body | {"model": "no-such-model"})
    found |= client.describe("an unknown field", COMPLETIONS, body | {"no_such_field": 1})
    found |= client.describe("a long prompt", COMPLETIONS, body | {"prompt": "a b " * 5000})
    return found | client.describe("a large body", COMPLETIONS, body | {"prompt": "a" * (2 << 20)})


def accepted_fields(client: Client) -> set[str]:
    found = set()
    for route, variations in VARIATIONS.items():
        for field, values in variations.items():
            for value in values:
                status, _ = client.ask(route, BODIES[route] | {field: value})
                if status == http.client.OK:
                    found.add(f"POST {route}: accepts {field} = {json.dumps(value)}")
    return found
