"""`/v1/rerank`, against the scores that transformers gave for the fixture."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pytest

from command import FIXTURES
from serving import Server, serve

FOLDER = FIXTURES / "encoders/cross-encoder"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
REQUEST = {"query": EXPECTED["query"], "documents": EXPECTED["texts"]}
SCORES = np.array(EXPECTED["scores"])
RANKING = np.argsort(-SCORES).tolist()


@pytest.fixture(scope="module")
def server() -> Iterator[Server]:
    with serve("--rerank", FOLDER) as started:
        yield started


def test_results_come_best_first(server: Server) -> None:
    status, reply = server.ask("/v1/rerank", REQUEST | {"model": "cross-encoder", "top_n": 99})
    assert status == 200 and reply["usage"]["total_tokens"] == sum(EXPECTED["tokens"])
    assert reply["results"] == [
        {
            "index": index,
            "relevance_score": pytest.approx(1 / (1 + np.exp(-SCORES[index])), abs=1e-4),
            "logit": pytest.approx(SCORES[index], abs=1e-4),
        }
        for index in RANKING
    ]


def test_top_n_and_documents_as_objects(server: Server) -> None:
    documents = [{"text": text} for text in EXPECTED["texts"]]
    _, reply = server.ask(
        "/v1/rerank", REQUEST | {"documents": documents, "top_n": 2, "return_documents": True}
    )
    assert [result["document"] for result in reply["results"]] == [documents[index] for index in RANKING[:2]]


@pytest.mark.parametrize(
    ("fields", "status", "param"),
    [
        ({"query": None}, 400, "query"),
        ({"documents": []}, 400, "documents"),
        ({"documents": "one"}, 400, "documents"),
        ({"documents": ["a"] * 2049}, 400, "documents"),
        ({"documents": ["a", 1]}, 400, "documents[1]"),
        ({"documents": [{"text": "a", "image": "b"}]}, 400, "documents[0].image"),
        ({"top_n": -1}, 400, "top_n"),
        ({"rank_fields": ["title"]}, 400, "rank_fields"),
        ({"model": "other"}, 404, "model"),
    ],
)
def test_a_bad_field_is_named(server: Server, fields: dict[str, Any], status: int, param: str) -> None:
    found, reply = server.ask("/v1/rerank", REQUEST | fields)
    assert (found, reply["error"]["param"]) == (status, param)


def test_only_the_named_models_are_served(server: Server) -> None:
    assert [model["id"] for model in server.ask("/v1/models")[1]["data"]] == [str(FOLDER)]
    with serve(FIXTURES / "models/llama") as other:
        assert other.ask("/v1/completions", {"model": "llama", "prompt": "a", "max_tokens": 1})[0] == 200
        status, reply = other.ask("/v1/rerank", REQUEST)
        assert status == 404 and "--rerank" in reply["error"]["message"]
