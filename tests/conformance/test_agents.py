"""Agent frameworks and the official client, each with a real model and a tool."""

import json

import openai
import pydantic
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from pydantic_ai import Agent, NativeOutput
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from command import FIXTURES
from serving import client, serve

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
QUESTION = "What is the weather in Paris?"
FACT = "Ada Lovelace is 36 years old. Give her name and her age as JSON."
GREEDY = {"model": MODEL, "temperature": 0}


class Person(pydantic.BaseModel):
    name: str
    age: int


ADA = Person(name="Ada Lovelace", age=36)


class Place(pydantic.BaseModel):
    """Get the current weather in a city."""

    city: str


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return "sunny, 21 C" if city == "Paris" else "unknown"


@pytest.fixture(scope="module")
def server():
    with serve("--model", MODEL, "--embed", FIXTURES / "encoders/bert") as running:
        yield running


def test_the_client_parses_an_answer(server):
    messages = [{"role": "user", "content": FACT}]
    answer = client(server).chat.completions.parse(**GREEDY, messages=messages, response_format=Person)
    assert answer.choices[0].message.parsed == ADA
    assert client(server).responses.parse(**GREEDY, input=FACT, text_format=Person).output_parsed == ADA


def test_the_client_streams_a_call_and_sends_its_result(server):
    asked = {**GREEDY, "tools": [openai.pydantic_function_tool(Place, name="get_weather")]}
    messages = [{"role": "user", "content": QUESTION}]
    with client(server).chat.completions.stream(**asked, messages=messages) as stream:
        [choice] = stream.get_final_completion().choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.parsed_arguments) == ("tool_calls", Place(city="Paris"))

    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": get_weather("Paris")}]
    assert (
        "21" in client(server).chat.completions.create(**asked, messages=messages).choices[0].message.content
    )


def test_the_client_makes_a_round_trip_with_responses(server):
    tools = [{"type": "function", "name": "get_weather", "parameters": Place.model_json_schema()}]
    items = [{"role": "user", "content": QUESTION}]
    with client(server).responses.stream(
        **GREEDY, tools=tools, tool_choice="required", input=items
    ) as stream:
        [call] = stream.get_final_response().output
    result = get_weather(**json.loads(call.arguments))

    items += [call, {"type": "function_call_output", "call_id": call.call_id, "output": result}]
    assert "21" in client(server).responses.create(**GREEDY, tools=tools, input=items).output_text


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain(server, use_responses_api):
    model = ChatOpenAI(
        **GREEDY, base_url=f"{server.url}/v1", api_key="unused", use_responses_api=use_responses_api
    )
    weather = tool(get_weather)
    messages = [HumanMessage(QUESTION, name="ada")]
    messages.append(model.bind_tools([weather]).invoke(messages))
    messages += [weather.invoke(call) for call in messages[-1].tool_calls]
    assert "21" in "".join(chunk.text for chunk in model.bind_tools([weather]).stream(messages))

    for method in ("json_schema", "function_calling"):
        assert model.with_structured_output(Person, method=method).invoke(FACT) == ADA


def test_the_setting_that_the_refusal_of_ids_names_makes_langchain_send_text(server):
    settings = {"base_url": f"{server.url}/v1", "api_key": "unused", "check_embedding_ctx_length": False}
    expected = client(server).embeddings.create(model="bert", input="A text").data[0].embedding
    assert OpenAIEmbeddings(model="bert", **settings).embed_query("A text") == expected


@pytest.mark.parametrize("kind", [OpenAIChatModel, OpenAIResponsesModel])
def test_pydantic_ai(server, kind):
    model = kind(MODEL, provider=OpenAIProvider(base_url=f"{server.url}/v1", api_key="unused"))
    settings = {"model_settings": {"temperature": 0}}
    assert "21" in Agent(model, tools=[get_weather], **settings).run_sync(QUESTION).output
    for output_type in (Person, NativeOutput(Person)):
        assert Agent(model, output_type=output_type, **settings).run_sync(FACT).output == ADA
