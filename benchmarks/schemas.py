"""Whether seeded answers obey varied JSON schemas, and what enforcing them costs.

Each answer is followed by one without the schema, of the same prompt, seed and number of tokens.
Drafts are off. It needs the anekit package installed, and jsonschema.
"""

import argparse
import json
import sys
from collections import Counter
from typing import Any

import anekit
import jsonschema

Json = dict[str, Any]
MAX_TOKENS = 96


def record(**properties: Json) -> Json:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def items(schema: Json, most: int = 3) -> Json:
    return {"type": "array", "items": schema, "minItems": 1, "maxItems": most}


WORD: Json = {"type": "string", "maxLength": 16}
TEXT: Json = {"type": "string"}
PETS = {kind: record(kind={"const": kind}, name=WORD) for kind in ("cat", "dog")}
# Each with what the model is asked for.
SCHEMAS: dict[str, Json] = {
    "a person's name and age": record(name=TEXT, age={"type": "integer", "minimum": 0, "maximum": 120}),
    "a book's title and summary": record(title=TEXT, summary={"type": "string", "maxLength": 120}),
    "a list of fruits": items(WORD, 5),
    "the sentiment of 'I love it'": {"enum": ["positive", "négatif", '"neutral"', None, 0]},
    "whether the sea is wet": {"type": "boolean"},
    "a price": record(price={"type": "number", "exclusiveMinimum": 0, "maximum": 99.5}),
    "a multiple of five": {"type": "integer", "multipleOf": 5, "minimum": -50, "maximum": 500},
    "a postal code": record(code={"type": "string", "pattern": r"^[A-Z]{2}\d{3}$"}),
    "a day and an address": record(day=TEXT | {"format": "date"}, address=TEXT | {"format": "ipv4"}),
    "an identifier": TEXT | {"format": "uuid"},
    "a point and its label": {"type": "array", "prefixItems": [{"type": "integer"}, WORD], "items": False},
    "an order with its lines": record(
        lines=items(record(item=WORD, count={"type": "integer", "maximum": 9}))
    ),
    "a nickname, if any": record(nickname={"type": ["string", "null"], "minLength": 3, "maxLength": 8}),
    "a number or a word": record(value={"anyOf": [{"type": "number"}, WORD]}),
    "a cat or a dog": {"oneOf": [{"$ref": f"#/$defs/{kind}"} for kind in PETS], "$defs": PETS},
    "a small family tree": record(
        name=WORD, children={"type": "array", "items": {"$ref": "#"}, "maxItems": 1}
    ),
    "scores by name": {"type": "object", "additionalProperties": {"type": "integer"}, "maxProperties": 3},
    "a city, perhaps with its country": record(city=WORD, country=WORD) | {"required": ["city"]},
    "a year of this century": {"allOf": [{"type": "integer", "minimum": 2000}, {"maximum": 2099}]},
    "a car": {"type": "object"},
}


def check(text: str, schema: Json) -> None:
    jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


def decoding_seconds(generation: anekit.Generation) -> float:
    speed = generation.decode_tokens_per_s
    return (len(generation.tokens) - 1) / speed if speed else 0.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seeds", type=int, default=10, help="answers for each schema")
    parser.add_argument("--temperature", type=float, default=1.0)
    arguments = parser.parse_args()
    model = anekit.LanguageModel(arguments.model, device="cpu", threads=arguments.threads, draft="off")

    finishes: Counter[str] = Counter()
    totals = [0.0, 0.0]
    for subject, schema in SCHEMAS.items():
        seconds = [0.0, 0.0]
        for seed in range(arguments.seeds):
            sampling: anekit.Sampling = {"seed": seed, "temperature": arguments.temperature}
            prompt = f"Give {subject}, as JSON."
            bound = model.generate(prompt, **sampling | {"schema": schema, "max_tokens": MAX_TOKENS})
            free = model.generate(prompt, **sampling | {"max_tokens": len(bound.tokens), "ignore_eos": True})
            finishes[bound.finish] += 1
            if bound.finish != "max_tokens":
                check(bound.text, schema)
            seconds = [seconds[0] + decoding_seconds(bound), seconds[1] + decoding_seconds(free)]
        totals = [totals[0] + seconds[0], totals[1] + seconds[1]]
        if seconds[0]:
            print(f"{seconds[1] / seconds[0]:.3f} of the free speed: {subject}", file=sys.stderr)
    print(
        f"{finishes['end']} answers are valid, and {finishes['max_tokens']} were cut at {MAX_TOKENS} tokens"
    )
    print(f"with a schema, decoding has {totals[1] / totals[0]:.3f} of its speed")


if __name__ == "__main__":
    main()
