"""The server, through the official client and under abuse."""

import contextlib
import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from command import FIXTURES, anekit
from serving import client, events, serve

TINY, ENCODER = str(FIXTURES / "models/llama"), str(FIXTURES / "encoders/bert")
REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]
CHAT = "/v1/chat/completions"
ENDLESS = {"prompt": "Once", "max_tokens": 2000, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def real():
    with serve("--model", REAL, "--embed", ENCODER, "--max-queue", 2) as server:
        yield server


@pytest.fixture(scope="module")
def tiny():
    with serve("--model", TINY, "--embed", ENCODER, "--max-body", 20000) as server:
        yield server


def eventually(condition):
    assert any(condition() or time.sleep(0.02) for _ in range(1500))


def test_chat_equals_the_command_line_whole_and_streamed(real):
    flags = ["--temperature", 0.8, "--seed", 7, "--max-tokens", 16, "--device", "cpu"]
    expected = anekit("generate", QUESTION[0]["content"], *flags)
    asked = {"model": REAL, "messages": QUESTION, "temperature": 0.8, "seed": 7, "max_completion_tokens": 16}
    whole = client(real).chat.completions.create(**asked)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected["text"], "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(expected["prompt_tokens"]), 16)

    *chunks, last = client(real).chat.completions.create(
        **asked, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected["text"]
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "length")
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_completions_equal_the_command_line_and_stop(real):
    prompt = "The capital of France is"
    text = anekit("generate", prompt, "--raw", "--temperature", 0, "--max-tokens", 16, "--device", "cpu")[
        "text"
    ]
    ask = client(real).completions.create
    choices = ask(model=REAL, prompt=[prompt, prompt], temperature=0, echo=True).choices
    assert [(choice.index, choice.text) for choice in choices] == [(0, prompt + text), (1, prompt + text)]
    # This starts inside one token and ends in another.
    stop = text[3:9]
    chunks = list(ask(model=REAL, prompt=prompt, temperature=0, stop=[stop], stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == text[: text.index(stop)]
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_embeddings_equal_the_command_line(tiny):
    texts = ["A first text.", "Un café, s'il vous plaît"]
    expected = np.float32(anekit("embed", *texts, "--model", ENCODER, "--device", "cpu")["embeddings"])
    for encoding in ({}, {"encoding_format": "float"}):
        answer = client(tiny).embeddings.create(model=ENCODER, input=texts, **encoding)
        np.testing.assert_array_equal(np.float32([item.embedding for item in answer.data]), expected)
    assert [model.id for model in client(tiny).models.list()] == [TINY, ENCODER]


def test_a_follow_up_computes_only_what_is_new(real):
    messages = [{"role": "user", "content": "Tell me about the sea. " * 50}]
    first = client(real).chat.completions.create(model=REAL, messages=messages, max_tokens=4)
    messages += [first.choices[0].message, *QUESTION]
    usage = client(real).chat.completions.create(model=REAL, messages=messages, max_tokens=1).usage
    assert usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens > 300


def test_two_conversations_that_take_turns_both_reuse_their_start(real):
    topics = ["Tell me about the sky. ", "Describe a forest to me. "]
    conversations = [[{"role": "user", "content": topic * 20}] for topic in topics]
    lengths = [0, 0]
    for _ in range(3):
        for index, messages in enumerate(conversations):
            answer = client(real).chat.completions.create(model=REAL, messages=messages, max_tokens=4)
            assert answer.usage.prompt_tokens_details.cached_tokens >= lengths[index]
            lengths[index] = answer.usage.prompt_tokens
            messages += [answer.choices[0].message, *QUESTION]


def test_a_short_request_is_answered_beside_a_long_one_as_it_is_alone(real):
    asked = {"model": REAL, "messages": QUESTION, "temperature": 0.8, "seed": 3, "max_tokens": 24}
    alone = client(real).chat.completions.create(**asked).choices[0].message.content
    connection = real.start("/v1/completions", ENDLESS | {"n": 100})
    running = connection.getresponse()
    assert client(real).chat.completions.create(**asked).choices[0].message.content == alone
    eventually(lambda: real.unfinished() == 1)
    running.close()
    connection.close()
    eventually(lambda: real.unfinished() == 0)


def test_a_full_queue_is_429_and_work_stops_when_clients_leave(real):
    connections = []
    for count in (1, 2, 3):
        connections.append(real.start("/v1/completions", ENDLESS | {"n": 100, "stream": count != 2}))
        eventually(lambda count=count: real.unfinished() == count)
        if count == 1:
            running = connections[0].getresponse()
    with pytest.raises(openai.RateLimitError):
        client(real).completions.create(model=REAL, prompt="x")
    for connection in [running, *connections]:
        connection.close()
    eventually(lambda: real.unfinished() == 0)


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/v1/completions", b"{", 400, "not JSON"),
        ("/v1/completions", b"[" * 10000, 400, "not JSON"),
        ("/v1/completions", b" " * 3_000_000, 413, "--max-body"),
        ("/v1/completions", {"prompt": "x", "model": str(FIXTURES / "models/gpt2")}, 404, "not served"),
        ("/v1/completions", {"prompt": "x", "temperature": "hot"}, 400, "`temperature` must be"),
        ("/v1/completions", {"prompt": "x", "max_token": 3}, 400, "`max_token` is not supported"),
        ("/v1/completions", {"prompt": "x", "stop": ""}, 400, "cannot be empty"),
        ("/v1/completions", {"prompt": "x y " * 2000, "stream": True}, 400, "the context holds"),
        ("/v1/chat/completions", {"messages": [{"role": "user"}]}, 400, "`messages[0].content` is missing"),
        ("/v1/completions", {"prompt": [1, 260]}, 400, "has the id 260"),
        ("/v1/completions", {"prompt": "x", "logit_bias": {"260": 1}}, 400, "`logit_bias` has the id 260"),
        ("/v1/completions", {"prompt": "x", "logit_bias": {"x": 1}}, 400, "token ids as its keys"),
        (
            CHAT,
            {"messages": QUESTION, "tools": [{"type": "web_search"}]},
            400,
            "`tools[0]` must have the type",
        ),
        (CHAT, {"messages": QUESTION, "tool_choice": "required"}, 400, "there are no tools"),
        (CHAT, {"messages": QUESTION, "top_logprobs": 2}, 400, "needs `logprobs: true`"),
        (CHAT, {"messages": QUESTION, "typical_p": 0.5}, 400, "`typical_p` is not supported"),
        (CHAT, {"messages": QUESTION, "tools": [{}] * 129}, 400, "over 128 tools"),
        (CHAT, {"messages": QUESTION, "audio": {}}, 400, "`audio` is not supported"),
        (
            CHAT,
            {"messages": QUESTION, "chat_template_kwargs": {"messages": []}},
            400,
            "from the conversation",
        ),
        (
            CHAT,
            {"messages": [{"role": "tool", "content": "4"}]},
            400,
            "`messages[0].tool_call_id` is required",
        ),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "only text"),
        ("/v1/responses", {"input": "x", "previous_response_id": "resp_1"}, 400, "stores nothing"),
        ("/v1/responses", {"input": [{"type": "item_reference", "id": "msg_1"}]}, 400, "stores nothing"),
        ("/v1/responses", {}, 400, "`input` must be"),
        ("/v1/embeddings", {"input": [[1, 2]]}, 400, "check_embedding_ctx_length"),
        ("/v1/embeddings", {"input": [1, 2]}, 400, "check_embedding_ctx_length"),
        ("/v1/embeddings", {"input": []}, 400, "at least one"),
        ("/v1/embeddings", {"input": "x", "model": TINY}, 404, "not served"),
        ("/v1/completions", None, 405, "wrong method"),
        ("/v2", None, 404, "not a route"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_requests_get_openai_errors(tiny, path, body, status, words):
    actual, answer = tiny.ask(path, body)
    assert actual == status and words in answer["error"]["message"]
    assert set(answer["error"]) == {"message", "type", "param", "code"}


def test_the_key_guards_all_but_health():
    with serve("--model", TINY, "--api-key", "s3cret") as server:
        for key in ("s3cre", "s3cret!"):
            with pytest.raises(openai.AuthenticationError):
                client(server, key).models.list()
        assert len(client(server, "s3cret").models.list().data) == 1
        assert (server.ask("/health")[0], server.ask("/v1/embeddings", {})[0]) == (200, 401)


def test_sigterm_lets_accepted_requests_finish():
    with serve("--model", TINY) as server:
        streams = [server.start("/v1/completions", ENDLESS | {"max_tokens": 100, "n": 20}) for _ in range(3)]
        responses = [stream.getresponse() for stream in streams[:1]]
        server.ask("/health")
        server.process.send_signal(signal.SIGTERM)
        for response in responses + [stream.getresponse() for stream in streams[1:]]:
            assert sum(event["choices"][0]["finish_reason"] == "length" for event in events(response)) == 20
        assert server.process.wait(30) == 0


def test_32_clients_get_their_own_answers_in_flat_memory(tiny, figure):
    def body(index):
        return {
            "prompt": f"Line {index % 40} of the play",
            "max_tokens": 8,
            "seed": index % 40,
            "temperature": 1,
        }

    expected = [tiny.ask("/v1/completions", body(index))[1]["choices"][0]["text"] for index in range(40)]
    assert len(set(expected)) > 30

    def structured(index):
        properties = {"request": {"const": index}, "word": {"type": "string", "maxLength": 4}}
        schema = {"properties": properties, "required": list(properties), "additionalProperties": False}
        asked = {
            "input": "Hi",
            "text": {"format": {"type": "json_schema", "schema": schema | {"type": "object"}}},
        }
        return json.loads(tiny.ask("/v1/responses", asked)[1]["output"][0]["content"][0]["text"])

    def request(index):
        kind = index % 7
        if kind == 0:
            assert tiny.ask("/v1/completions", b'{"prompt": [1, ')[0] == 400
        elif kind == 1:
            with contextlib.closing(tiny.start("/v1/completions", ENDLESS)) as connection:
                assert connection.getresponse().read(6) == b"data: "
        elif kind == 2:
            with contextlib.closing(tiny.connect()) as connection:
                connection.request("POST", "/v1/completions", b"{", {"Content-Length": "100"})
        elif kind == 3:
            with contextlib.closing(
                tiny.start("/v1/completions", body(index) | {"stream": True})
            ) as connection:
                text = "".join(event["choices"][0]["text"] for event in events(connection.getresponse()))
            assert text == expected[index % 40]
        elif kind == 4:
            assert structured(index)["request"] == index
        else:
            assert tiny.ask("/v1/completions", body(index))[1]["choices"][0]["text"] == expected[index % 40]

    sizes = []
    with ThreadPoolExecutor(32) as clients:
        for start in range(0, 2000, 500):
            list(clients.map(request, range(start, start + 500)))
            sizes.append(tiny.resident_kb())
    figure(f"resident kB after each 500 requests: {sizes}")
    assert sizes[-1] < sizes[0] + 4096
    eventually(lambda: tiny.unfinished() == 0)


def is_closed(connection):
    connection.settimeout(60)
    try:
        return connection.recv(4096) == b""
    except ConnectionResetError:
        return True


@pytest.mark.parametrize("limit", [200, 1000])
@pytest.mark.parametrize("sent", [b"", b"POST /v1/completions HTTP/1.1\r\ncontent-length: 9\r\n\r\n"])
def test_idle_connections_never_keep_out_a_request(limit, sent):
    # The timeout is too long to be what helps.
    flags = ["--model", TINY, "--idle-timeout", 999, "--max-connections", limit]
    with serve(*flags, descriptors=256) as server, contextlib.ExitStack() as stack:
        idle = []
        for _ in range(300):
            idle.append(stack.enter_context(server.socket()))
            idle[-1].sendall(sent)
        assert server.ask("/health")[0] == 200
        assert server.ask("/v1/completions", {"prompt": "Once", "max_tokens": 2})[0] == 200
        assert is_closed(idle[0])


def test_a_connection_is_closed_when_idle_and_never_while_it_is_answered():
    with serve("--model", TINY, "--idle-timeout", 1, "--max-connections", 1) as server:
        with server.socket() as idle:
            assert is_closed(idle)
        asked = {"prompt": "Once", "max_tokens": 200, "n": 16, "ignore_eos": True, "stream": True}
        with contextlib.closing(server.start("/v1/completions", asked)) as busy:
            response = busy.getresponse()
            with server.socket():
                assert (
                    sum(event["choices"][0]["finish_reason"] == "length" for event in events(response)) == 16
                )


def test_a_large_prompt_takes_little_memory():
    with serve("--model", TINY) as server:
        before = server.resident_kb()
        status, answer = server.ask("/v1/completions", {"prompt": "a few words " * 85000})
        assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")
        assert server.resident_kb() - before < 50000
