"""Holds the server's replies to OpenAI's description of its API.

The official client's types are generated from that description, and are always used. If ANEKIT_OPENAPI
names the `openapi.json` of github.com/openai/openai-openapi, each reply is validated against that too.
"""

import functools
import json
import os
from pathlib import Path

import jsonschema
import pydantic
from openai import types
from openai.types import audio, chat, responses

CLIENT_TYPES = {
    "CreateChatCompletionResponse": chat.ChatCompletion,
    "CreateChatCompletionStreamResponse": chat.ChatCompletionChunk,
    "CreateCompletionResponse": types.Completion,
    "CreateTranscriptionResponseJson": audio.Transcription,
    "CreateTranscriptionResponseVerboseJson": audio.TranscriptionVerbose,
    "CreateTranslationResponseVerboseJson": audio.TranslationVerbose,
    "Response": responses.Response,
    "ResponseStreamEvent": responses.ResponseStreamEvent,
}


@functools.cache
def client_type(name):
    return pydantic.TypeAdapter(CLIENT_TYPES[name])


def with_nulls(schema):
    """The file still has OpenAPI 3.0's `nullable` in places, which JSON Schema does not know."""
    if schema.get("nullable") is True:
        return {"anyOf": [schema | {"nullable": False}, {"type": "null"}]}
    return schema


@functools.cache
def published(name):
    components = json.loads(Path(os.environ["ANEKIT_OPENAPI"]).read_text(), object_hook=with_nulls)[
        "components"
    ]
    return jsonschema.Draft202012Validator({"$ref": f"#/components/schemas/{name}", "components": components})


def validate(name, reply):
    client_type(name).validate_json(json.dumps(reply), strict=True)
    if "ANEKIT_OPENAPI" in os.environ:
        published(name).validate(reply)
    return reply
