"""Messages, tools and schemas, from OpenAI's forms to those that the native module takes."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ._errors import InputError

_MESSAGE_KEYS = ("role", "content", "name", "reasoning_content", "tool_calls", "tool_call_id")


@dataclass(frozen=True)
class ToolCall:
    """A model's request to run a tool. A message with the role `tool` answers it by its `id`."""

    id: str
    name: str
    arguments: dict[str, Any]


def as_json(value: object, name: str) -> str | None:
    """A string is JSON already, and a pydantic model stands for its schema."""
    if value is None or isinstance(value, str):
        return value
    if hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
    try:
        return json.dumps(value, allow_nan=False, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"`{name}` cannot be written as JSON ({error}); give a dict") from error


def native_message(turn: object) -> dict[str, Any]:
    if not isinstance(turn, Mapping):
        raise InputError(
            "a prompt is a text, token ids, or a list of messages with a role and a content each"
        )
    if unknown := [key for key in turn if key not in _MESSAGE_KEYS and turn[key] is not None]:
        raise InputError(f"a message has the key {unknown[0]!r}; its keys are {', '.join(_MESSAGE_KEYS)}")
    message = {key: turn.get(key) for key in _MESSAGE_KEYS}
    calls = message.pop("tool_calls") or []
    if calls and message["content"] is None:
        message["content"] = ""
    if message["role"] is None or message["content"] is None:
        raise InputError("each message needs a role and a content")
    if wrong := [key for key, text in message.items() if not isinstance(text, str | None)]:
        raise InputError(f"a message's `{wrong[0]}` must be a string")
    return message | {"tool_calls": [_native_call(call) for call in calls]}


def _native_call(call: object) -> tuple[str, str, str]:
    match call:
        case {"id": str(call_id), "function": {"name": str(name), "arguments": arguments}}:
            return call_id, name, as_json(arguments, "arguments") or ""
        case _:
            raise InputError('a call is {"id": ..., "function": {"name": ..., "arguments": ...}}')


def chosen_tool(choice: object) -> object:
    """OpenAI's form of a named tool becomes its name."""
    match choice:
        case {"type": "function", "function": {"name": str(name)}}:
            return name
        case _:
            return choice
