"""The server's replies, whole and streamed, against OpenAI's schema and transformers' numbers."""

import contextlib
import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from command import FIXTURES, anekit, with_long_context
from openai_schema import validate
from serving import events, serve

CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
LLAMA = FIXTURES / "models/llama"
EXPECTED = json.loads((LLAMA / "expected.json").read_text())
TEMPLATE = (
    "{{ greeting }}{% for m in messages %}{{ m.name }}{{ m.reasoning_content }}{{ m.content }}{% endfor %}"
    "{% if enable_thinking %}<think>{% endif %}"
)
HELLO = [{"role": "user", "content": "Hello"}]
SIZES = {"type": "object", "properties": {"size": {"enum": ["small", "large"]}}, "required": ["size"]}
FUNCTION = {"name": "order", "description": "Orders tea.", "parameters": SIZES}
SEEDED = {"seed": 5, "temperature": 1}
# The tokenizer spells `x` so.
ONLY_X = {"logit_bias": {str(json.loads((LLAMA / "tokenizer.json").read_text())["model"]["vocab"]["x"]): 100}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve("--model", with_long_context(tmp_path_factory.mktemp("replies"), TEMPLATE)) as running:
        yield running


def ask(server, path, body):
    status, reply = server.ask(path, body)
    assert status == 200, reply
    return reply


def streamed(server, path, body):
    with contextlib.closing(server.start(path, body | {"stream": True})) as connection:
        response = connection.getresponse()
        if path != RESPONSES:
            return events(response)
        blocks = [block.split("\n") for block in response.read().decode().removesuffix("\n\n").split("\n\n")]
    found = [json.loads(data.removeprefix("data: ")) for _, data in blocks]
    assert [name for name, _ in blocks] == [f"event: {event['type']}" for event in found]
    return found


@pytest.mark.parametrize(
    ("asked", "finish", "filled"),
    [
        ({"max_tokens": 9, "ignore_eos": True, "logprobs": True, "top_logprobs": 2}, "length", "content"),
        ({"max_tokens": 3, "reasoning_effort": "low", **ONLY_X}, "length", "reasoning_content"),
        (
            {"tools": [{"type": "function", "function": FUNCTION}], "tool_choice": "required"},
            "tool_calls",
            None,
        ),
    ],
)
def test_a_chat_is_valid_and_the_same_when_streamed(server, asked, finish, filled):
    body = {"messages": HELLO, **SEEDED, **asked}
    [whole] = validate("CreateChatCompletionResponse", ask(server, CHAT, body))["choices"]
    chunks = streamed(server, CHAT, body | {"stream_options": {"include_usage": True}})
    *choices, _ = [validate("CreateChatCompletionStreamResponse", chunk)["choices"] for chunk in chunks]
    deltas = [choice["delta"] for [choice] in choices]
    assert whole["finish_reason"] == choices[-1][0]["finish_reason"] == finish

    if filled:
        assert "".join(delta.get(filled) or "" for delta in deltas) == whole["message"][filled] != ""
    calls = [call for delta in deltas for call in delta.get("tool_calls", [])]
    assert [call["index"] for call in calls] == list(range(len(calls)))
    assert [call["function"] for call in calls] == [
        c["function"] for c in whole["message"].get("tool_calls", [])
    ]
    if whole["logprobs"]:
        tokens = [entry["bytes"] for [choice] in choices for entry in choice["logprobs"]["content"]]
        assert tokens == [entry["bytes"] for entry in whole["logprobs"]["content"]] and len(tokens) == 9


@pytest.mark.parametrize(
    ("asked", "status", "kind"),
    [
        ({"max_output_tokens": 9, "ignore_eos": True, "top_logprobs": 2}, "incomplete", "message"),
        ({"max_output_tokens": 3, "reasoning": {"effort": "low"}, **ONLY_X}, "incomplete", "reasoning"),
        (
            {"tools": [{"type": "function", **FUNCTION}], "tool_choice": "required"},
            "completed",
            "function_call",
        ),
        (
            {"text": {"format": {"type": "json_schema", "name": "n", "schema": {"const": 1}}}},
            "completed",
            "message",
        ),
        ({"stop": "x", **ONLY_X}, "completed", "message"),
    ],
)
def test_a_response_is_valid_and_its_events_build_it(server, asked, status, kind):
    def text(item):
        return item["arguments"] if kind == "function_call" else item["content"][0]["text"]

    body = {"input": "Hello", "instructions": "Hush", "metadata": {"a": "b"}, **SEEDED, **asked}
    whole = validate("Response", ask(server, RESPONSES, body))
    assert (whole["status"], whole["output"][0]["type"], whole["metadata"]) == (status, kind, {"a": "b"})

    found = [validate("ResponseStreamEvent", event) for event in streamed(server, RESPONSES, body)]
    assert [event["sequence_number"] for event in found] == list(range(len(found)))
    assert (found[0]["type"], found[-1]["type"]) == ("response.created", f"response.{status}")
    items = [event["item"] for event in found if event["type"] == "response.output_item.done"]
    assert items == found[-1]["response"]["output"]
    assert list(map(text, items)) == list(map(text, whole["output"]))
    assert "".join(event.get("delta", "") for event in found) == "".join(map(text, items))


def test_the_template_gets_names_thoughts_and_variables(server):
    def count(messages=HELLO, **fields):
        return ask(server, CHAT, {"messages": messages, "max_tokens": 1, **fields})["usage"]["prompt_tokens"]

    plain = count()
    assert count([HELLO[0] | {"name": "ada"}]) == plain + 3
    assert count([*HELLO, {"role": "assistant", "content": "", "reasoning_content": "Hm"}]) == plain + 2
    assert count(chat_template_kwargs={"greeting": "Hi"}) == plain + 2
    assert count(reasoning_effort="high") == count(chat_template_kwargs={"enable_thinking": True}) > plain
    assert count(reasoning_effort="high", chat_template_kwargs={"enable_thinking": False}) == plain
    assert count(prediction={"type": "content", "content": "Hi"}, keep_alive=5, typical_p=1.0) == plain


def test_the_flag_sets_whether_a_model_thinks_by_default(tmp_path):
    folder = with_long_context(tmp_path, TEMPLATE)
    with serve("--model", folder, "--thinking", "on") as server:
        body = {"messages": HELLO, "max_tokens": 2, **ONLY_X}
        assert ask(server, CHAT, body)["choices"][0]["message"]["reasoning_content"] == "xx"
        assert (
            ask(server, CHAT, body | {"reasoning_effort": "none"})["choices"][0]["message"]["content"] == "xx"
        )
    flags = ["Hello", "--model", folder, "--max-tokens", 8, "--temperature", 0]
    thought = anekit("generate", *flags, "--thinking", "on")
    assert thought["reasoning_content"] and not thought["text"]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_an_echoed_prompt_has_the_log_probabilities_of_perplexity(server, tmp_path, is_streamed):
    (tmp_path / "text.txt").write_text(EXPECTED["text"])
    scored = anekit("perplexity", tmp_path / "text.txt", "--model", LLAMA, "--device", "cpu")
    for prompt in (EXPECTED["text"], scored["tokens"], [scored["tokens"]]):
        body = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 0}
        [reply] = streamed(server, TEXT, body) if is_streamed else [ask(server, TEXT, body)]
        [choice] = reply["choices"]
        first, *rest = choice["logprobs"]["token_logprobs"]
        assert (choice["text"], first, choice["logprobs"]["top_logprobs"][0]) == (
            EXPECTED["text"],
            None,
            None,
        )
        np.testing.assert_allclose(rest, scored["logprobs"], atol=1e-4)
        np.testing.assert_allclose(rest, EXPECTED["logprobs"], atol=1e-3)


def test_the_sampler_s_fields_do_what_they_do_in_transformers(server):
    model = AutoModelForCausalLM.from_pretrained(LLAMA, dtype=torch.float32)
    prompt, banned = EXPECTED["prompt_tokens"], EXPECTED["greedy"][0]
    settings = {"repetition_penalty": 1.7, "sequence_bias": [[[banned], -100.0]], "do_sample": False}
    theirs = model.generate(torch.tensor([prompt]), max_new_tokens=12, **settings)
    rows = model(theirs).logits[0, len(prompt) - 1 : -1].log_softmax(-1).detach()

    # With `min_p` at 1, only the likeliest token is left to draw.
    body = {"prompt": prompt, "max_tokens": 12, "temperature": 2, "min_p": 1, "logprobs": 3}
    reply = ask(server, TEXT, body | {"repetition_penalty": 1.7, "logit_bias": {banned: -100}})
    ours = validate("CreateCompletionResponse", reply)["choices"][0]["logprobs"]
    np.testing.assert_allclose(ours["token_logprobs"], rows[range(12), theirs[0, len(prompt) :]], atol=1e-3)
    tops = [list(top.values())[:3] for top in ours["top_logprobs"]]
    np.testing.assert_allclose(tops, rows.topk(3).values, atol=1e-3)
