"""Seeded answers of a real model, against an independent validator."""

import importlib.util
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from serving import serve

CHAT = "/v1/chat/completions"


def benchmark():
    """Its folder cannot be on the path, since some of its modules have the names of ours."""
    spec = importlib.util.spec_from_file_location(
        "schemas", Path(__file__).parents[2] / "benchmarks/schemas.py"
    )
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="module")
def server():
    with serve("--model", "HuggingFaceTB/SmolLM2-135M-Instruct") as running:
        yield running


def asking(text, schema):
    response_format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    return {"messages": [{"role": "user", "content": text}], "response_format": response_format}


def test_200_answers_are_valid_unless_they_are_cut(server, figure):
    schemas = benchmark()

    def is_whole(case):
        subject, seed = case
        schema = schemas.SCHEMAS[subject]
        body = asking(f"Give {subject}, as JSON.", schema) | {
            "seed": seed,
            "temperature": 1,
            "max_tokens": 48,
        }
        status, reply = server.ask(CHAT, body)
        assert status == 200, (case, reply)
        [choice] = reply["choices"]
        if choice["finish_reason"] == "stop":
            schemas.check(choice["message"]["content"], schema)
        return choice["finish_reason"] == "stop"

    with ThreadPoolExecutor(8) as clients:
        whole = list(
            clients.map(is_whole, [(subject, seed) for subject in schemas.SCHEMAS for seed in range(10)])
        )
    figure(f"{sum(whole)} of {len(whole)} answers were whole and valid, and the others cut")
    assert len(whole) == 200 and sum(whole) > 150


def test_a_json_object_needs_no_schema(server):
    messages = [{"role": "user", "content": "Ada is 36. Give her name and her age as JSON."}]
    body = {
        "messages": messages,
        "response_format": {"type": "json_object"},
        "temperature": 0,
        "max_tokens": 99,
    }
    assert isinstance(json.loads(server.ask(CHAT, body)[1]["choices"][0]["message"]["content"]), dict)


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ('{"type": "array", "uniqueItems": true}', "uniqueItems"),
        ('{"items": ' * 70 + "{}" + "}" * 70, "nested too deeply"),
        ('{"items": ' * 5000 + "{}" + "}" * 5000, "nested too deeply"),
        (json.dumps({"enum": list(map(str, range(50000)))}), "too large"),
    ],
    ids=lambda value: value[:16],
)
def test_a_schema_that_cannot_be_enforced_gets_400(server, schema, words):
    body = json.dumps(asking("Hi", "SCHEMA")).replace('"SCHEMA"', schema)
    status, refusal = server.ask(CHAT, body.encode())
    assert status == 400 and words in refusal["error"]["message"]
