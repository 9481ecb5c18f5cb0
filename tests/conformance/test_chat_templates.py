"""Prompts with tools, by the real templates of each family, against transformers'."""

import json
import os
from pathlib import Path

import anekit
import pytest
from transformers import AutoTokenizer

from command import with_long_context
from serving import client, serve

if "ANEKIT_TEMPLATES" not in os.environ:
    pytest.skip("needs ANEKIT_TEMPLATES", allow_module_level=True)

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": 'A city\'s name, such as "Zürich" <or> Oslo'},
        "unit": {"type": "string", "enum": ["celsius", "fahrenheit"], "default": None},
        "days": {"type": "array", "items": {"type": "number", "minimum": 1e-07, "maximum": 1e21}},
        "exact": {"type": "boolean", "default": False},
    },
    "required": ["city"],
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "The weather.", "parameters": WEATHER},
    },
    {"type": "function", "function": {"name": "time", "description": "The time.", "parameters": {}}},
]
ARGUMENTS = {"city": "Zürich", "days": [1, 2.5], "exact": True, "unit": None}
CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "How is Zürich?"},
    {"role": "assistant", "content": "", "reasoning_content": "I must ask.", "tool_calls": [CALL]},
    {"role": "tool", "content": '{"sky": "clear"}', "tool_call_id": CALL["id"]},
    {"role": "assistant", "content": "It is clear."},
    {"role": "user", "content": "And the time?"},
]
# Each with the start of a call in its syntax.
WHOLE = {
    "Qwen-Qwen2.5-7B-Instruct": '<tool_call>\n{"name": "time"',
    "Qwen-Qwen3-0.6B": '<tool_call>\n{"name": "time"',
    "Qwen3.5-4B": '<tool_call>\n{"name": "time"',
    "meta-llama-Llama-3.1-8B-Instruct": '{"name":"time"',
    "meta-llama-Llama-3.2-3B-Instruct": '{"name":"time"',
    "mistralai-Mistral-Nemo-Instruct-2407": '[TOOL_CALLS][{"name": "time"',
    "Mistral-Small-3.2-24B-Instruct-2506": "[TOOL_CALLS]time[ARGS]",
    "mistralai-Ministral-3-14B-Reasoning-2512": "[TOOL_CALLS]time[ARGS]",
    "google-gemma-4-31B-it": "<|tool_call>call:time{",
    "ibm-granite-granite-4.0": '<tool_call>\n{"name": "time"',
    "LFM2.5-8B-A1B": '<|tool_call_start|>[{"name": "time"',
}
# These leave the calls of earlier turns to the message's text.
WITHOUT_CALLS = {
    "ibm-granite-granite-3.3-2B-Instruct": '<|tool_call|>[{"name": "time"',
    "LFM2-8B-A1B": '<|tool_call_start|>[{"name": "time"',
}
WITHOUT_TOOLS = ["google-gemma-2-2b-it", "microsoft-Phi-3.5-mini-instruct"]


def folder_with(name, tmp_path):
    return with_long_context(tmp_path, Path(os.environ["ANEKIT_TEMPLATES"], f"{name}.jinja").read_text())


def load(name, tmp_path):
    folder = folder_with(name, tmp_path)
    return anekit.LanguageModel(folder, device="cpu", context=8192), AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("name", [*WHOLE, *WITHOUT_CALLS])
def test_prompts_with_tools_equal_those_of_transformers(name, tmp_path):
    model, tokenizer = load(name, tmp_path)
    longer = [CONVERSATION[:4], CONVERSATION] if name in WHOLE else []
    for messages in [CONVERSATION[1:2], CONVERSATION[:2], *longer]:
        for variables in ({}, {"enable_thinking": False}, {"enable_thinking": True}):
            ours = model.generate(messages, tools=TOOLS, chat_template_kwargs=variables, max_tokens=0)
            theirs = tokenizer.apply_chat_template(messages, TOOLS, add_generation_prompt=True, **variables)
            assert tokenizer.decode(ours.prompt_tokens) == tokenizer.decode(theirs.input_ids)
            assert ours.prompt_tokens == theirs.input_ids


@pytest.mark.parametrize(("name", "start"), (WHOLE | WITHOUT_CALLS).items())
def test_a_call_is_in_the_family_s_own_syntax(name, start, tmp_path):
    model, tokenizer = load(name, tmp_path)
    no_space = dict.fromkeys(tokenizer.encode(" ") + tokenizer.encode("\n"), -100.0)
    tools = [{"type": "function", "function": {"name": "time", "description": "The time."}}]
    answer = model.generate(
        "Hi", tools=tools, tool_choice="time", thinking=False, logit_bias=no_space, seed=0
    )
    assert tokenizer.decode(answer.tokens).startswith(start)
    assert [(call.name, call.arguments) for call in answer.tool_calls] == [("time", {})]


@pytest.mark.parametrize("name", [*WITHOUT_CALLS, *WITHOUT_TOOLS])
def test_nothing_is_lost_to_a_template_that_cannot_show_it(name, tmp_path):
    model, tokenizer = load(name, tmp_path)
    prompt = tokenizer.decode(model.generate(CONVERSATION, tools=TOOLS, max_tokens=0).prompt_tokens)
    for part in ["Be brief.", "fahrenheit", "[1, 2.5]", '{"sky": "clear"}', "It is clear.", "And the time?"]:
        assert part in prompt


def test_both_routes_give_the_template_the_same_conversation(tmp_path):
    folder = folder_with("Qwen-Qwen3-0.6B", tmp_path)
    theirs = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        CONVERSATION[:4], TOOLS, add_generation_prompt=True
    )
    function = {"name": "weather", "arguments": json.dumps(ARGUMENTS)}
    called = CONVERSATION[2] | {"content": None, "tool_calls": [CALL | {"function": function}]}
    items = [
        CONVERSATION[1],
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "I must ask."}]},
        {"type": "function_call", "call_id": CALL["id"], **function},
        {"type": "function_call_output", "call_id": CALL["id"], "output": CONVERSATION[3]["content"]},
    ]
    flat = [{"type": "function", **tool["function"]} for tool in TOOLS]
    with serve("--model", folder) as server:
        messages = [*CONVERSATION[:2], called, CONVERSATION[3]]
        chat = client(server).chat.completions.create(
            model="model", messages=messages, tools=TOOLS, max_tokens=1
        )
        response = client(server).responses.create(
            model="model", instructions="Be brief.", input=items, tools=flat, max_output_tokens=1
        )
        # All but its last token comes from the cache only if it is the same.
        plain = client(server).completions.create(model="model", prompt=theirs.input_ids, max_tokens=1)
    count = len(theirs.input_ids)
    assert (chat.usage.prompt_tokens, response.usage.input_tokens) == (count, count)
    assert response.usage.input_tokens_details.cached_tokens == count - 1
    assert plain.usage.prompt_tokens_details.cached_tokens == count - 1
