"""Language models, sentence encoders and cross-encoders."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Self, TypeAlias, TypedDict, Unpack

from . import _native
from ._arrays import Array
from ._conversation import ToolCall, as_json, chosen_tool, native_message
from ._errors import InputError, warn_of
from ._options import Options, Path

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]] | Sequence[int]


class Sampling(TypedDict, total=False):
    """Settings for one generation. Those left out come from the model's generation_config.json."""

    max_tokens: int
    temperature: float
    top_p: float
    top_k: int
    seed: int
    ignore_eos: bool
    stop: str | Sequence[str]
    min_p: float
    repetition_penalty: float
    logit_bias: dict[int, float]
    logprobs: int
    """How many of the likeliest tokens to list beside each token's own log-probability."""
    schema: Mapping[str, Any] | str | type
    """A JSON schema that the text is to obey: a dict, its JSON, or a pydantic model."""
    tools: Sequence[Mapping[str, Any]]
    tool_choice: str | Mapping[str, Any]
    """`auto`, `none`, `required`, or a tool's name."""
    parallel_tool_calls: bool
    thinking: bool
    chat_template_kwargs: Mapping[str, Any]


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability, and by id those of the likeliest tokens at its place."""

    token: int
    logprob: float
    top: dict[int, float]


@dataclass(frozen=True)
class Generation:
    """The fields of `anekit generate --json`, with any calls and log-probabilities."""

    text: str
    prompt_tokens: list[int]
    tokens: list[int]
    finish: str
    prefill_tokens_per_s: float | None
    decode_tokens_per_s: float | None
    warnings: list[str] = field(default_factory=list)
    decode_passes: int = 0
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)

    def __str__(self) -> str:
        return self.text

    def message(self) -> dict[str, Any]:
        """The answer as the conversation's next message, with its thoughts and its calls."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning_content:
            message["reasoning_content"] = self.reasoning_content
        for call in self.tool_calls:
            function = {"name": call.name, "arguments": json.dumps(call.arguments)}
            message.setdefault("tool_calls", []).append(
                {"id": call.id, "type": "function", "function": function}
            )
        return message


@dataclass(frozen=True)
class Score:
    """The fields of `anekit perplexity --json`."""

    tokens: list[int]
    logprobs: list[float]
    perplexity: float
    warnings: list[str] = field(default_factory=list)


class Stream:
    """Pieces of text as they are made. Closing or dropping it, or Ctrl-C, stops the model."""

    def __init__(self, task: _native.Task) -> None:
        self._task: _native.Task | None = task
        self.result: Generation | None = None
        """The whole generation, once the last piece has been taken."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        if self._task is None:
            raise StopIteration
        try:
            has_ended, fields = self._task.next()
            if not has_ended:
                return str(fields["text"])
            calls = [ToolCall(id, name, json.loads(text)) for id, name, text in fields.pop("tool_calls")]
            logprobs = [Logprob(*entry) for entry in fields.pop("logprobs")]
            self.result = Generation(**fields, tool_calls=calls, logprobs=logprobs)
            warn_of(self.result.warnings)
            raise StopIteration
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._task is not None:
            self._task.stop()
        self._task = None


class LanguageModel:
    """A causal language model, by Hugging Face id or folder, or from a compiled folder.

    A prompt that continues any of the last few is only computed from where they part. Threads take turns.
    """

    def __init__(self, model: Path = _native.DEFAULT_LANGUAGE_MODEL, **options: Unpack[Options]) -> None:
        self._native = _native.LanguageModel(model, dict(options))
        self.device = self._native.device
        self.context = self._native.context

    def stream(self, prompt: Prompt, *, raw: bool = False, **sampling: Unpack[Sampling]) -> Stream:
        """Answers a text or a list of messages. With `raw` or no chat template, continues a text."""
        settings: dict[str, Any] = dict(sampling)
        if isinstance(settings.get("stop"), str):
            settings["stop"] = [settings["stop"]]
        settings["schema"] = as_json(settings.get("schema"), "schema")
        offer = {
            "tools": [as_json(tool, "tools") for tool in settings.pop("tools", None) or []],
            "tool_choice": chosen_tool(settings.pop("tool_choice", None)),
            "parallel_tool_calls": settings.pop("parallel_tool_calls", None),
            "thinking": settings.pop("thinking", None),
            "chat_template_kwargs": as_json(
                settings.pop("chat_template_kwargs", None), "chat_template_kwargs"
            ),
        }
        return Stream(self._native.stream(self._native_prompt(prompt, raw), offer, settings))

    def _native_prompt(self, prompt: Prompt, raw: bool) -> str | list[Any]:
        if isinstance(prompt, str):
            if raw or not self._native.has_chat_template:
                return prompt
            prompt = [{"role": "user", "content": prompt}]
        items: list[Any] = list(prompt)
        if items and all(isinstance(item, Integral) and 0 <= int(item) < 2**32 for item in items):
            return items
        if raw:
            raise InputError("with `raw`, a prompt is a text or token ids, and not a list of messages")
        return [native_message(turn) for turn in items]

    def generate(self, prompt: Prompt, *, raw: bool = False, **sampling: Unpack[Sampling]) -> Generation:
        """As `stream`, all at once."""
        stream = self.stream(prompt, raw=raw, **sampling)
        for _ in stream:
            pass
        assert stream.result is not None
        return stream.result

    def score(self, text: str, max_tokens: int | None = None) -> Score:
        """How likely the model finds a text."""
        score = Score(*self._native.score(text, max_tokens))
        warn_of(score.warnings)
        return score


class Embedder:
    """A sentence encoder, by Hugging Face id or folder."""

    def __init__(self, model: Path = _native.DEFAULT_EMBEDDER, **options: Unpack[Options]) -> None:
        self._native = _native.Embedder(model, dict(options))
        self.device = self._native.device
        self.dimensions = self._native.dimensions

    def embed(self, texts: str | Iterable[str]) -> Array:
        """One vector for a text, or a row for each of several."""
        rows, warnings = _wait_for(self._native.embed([texts] if isinstance(texts, str) else list(texts)))
        warn_of(warnings)
        return rows.reshape(-1) if isinstance(texts, str) else rows


class Reranker:
    """A cross-encoder, by Hugging Face id or folder, or from a compiled folder."""

    def __init__(self, model: Path = _native.DEFAULT_RERANKER, **options: Unpack[Options]) -> None:
        self._native = _native.Reranker(model, dict(options))
        self.device = self._native.device

    def score(self, query: str, texts: Iterable[str]) -> Array:
        """The model's logit for each text, in the order given. A higher one means a better answer."""
        if isinstance(texts, str):
            raise InputError("`texts` is one text; put it in a list")
        scores, warnings = _wait_for(self._native.score(query, list(texts)))
        warn_of(warnings)
        return scores


def _wait_for(task: _native.Task) -> tuple[Array, list[str]]:
    """An encoder's numbers and its warnings."""
    try:
        result: tuple[Array, list[str]] = task.next()[1]
    finally:
        task.stop()
    return result
