"""What each command prints with `--json`."""

import json
import shlex

import samples
from build import ENCODER, FIXTURES, LANGUAGE_MODEL, Build, ProbeError
from json_fields import fields

PATHS = {
    "LLAMA": LANGUAGE_MODEL,
    "BERT": ENCODER,
    "GRAPH": FIXTURES / "plans/graph.mil",
    "REFUSED": FIXTURES / "plans/refused.mil",
    "WEIGHTS": FIXTURES / "plans/v1-graph/programs/000/weights/weight.bin",
    "CONFIG": FIXTURES / "checkpoints/config.json",
    "TEXT": FIXTURES / "checkpoints/data.txt",
}

# A label starts each command's facts. `serve` is in http_api.py, and `completions` prints no JSON.
COMMANDS = {
    "generate": "generate Hello --model LLAMA --device cpu --max-tokens 4 --ignore-eos --profile",
    "chat": "chat --model LLAMA --device cpu --max-tokens 2",
    "perplexity": "perplexity TEXT --model LLAMA --device cpu --max-tokens 16",
    "embed": "embed Hello --model BERT --device cpu",
    "embed (to a file)": "embed Hello --model BERT --device cpu --output vectors.npz",
    "compile": "compile GRAPH --output compiled",
    "compile (language model)": "compile LLAMA --context 32 --output compiled-llama",
    "run": "run GRAPH --input rows=rows.npy --device cpu --profile",
    "run (classifier)": "run classifier.mlpackage --input picture=picture.npy --device cpu",
    "train": "train --model CONFIG --data TEXT --out trained --steps 2 --seq 16 --batch 1 --device sim",
    "check": "check GRAPH",
    "check (refused)": "check REFUSED --as-is",
    "verify": "verify overflowing.mil --as-is --device sim",
    "estimate": "estimate GRAPH --placement engine",
    "estimate (language model)": "estimate LLAMA --context 32",
    "estimate (training)": "estimate CONFIG --train --seq 16 --batch 1",
    "bench": "bench dispatch --quick --device cpu",
    "bench (sim)": "bench matmul power coreml --quick --device sim",
    "inspect (mil)": "inspect faulty.mil --print",
    "inspect (mlpackage)": "inspect classifier.mlpackage",
    "inspect (weights)": "inspect WEIGHTS",
    "inspect (hwx)": "inspect sample.hwx",
    "inspect (e5)": "inspect sample.e5",
    "doctor": "doctor --device sim --only port-order",
    "doctor (classes)": "doctor --classes",
    # The commands above have left entries in the cache.
    "cache": "cache list",
    "cache (clear)": "cache clear",
}

# The keys of these objects are the names of ops or tools in the sample, and not part of the interface.
DATA = (".op_counts.", ".build_info.")
# `check` and `verify` exit with 1 when their answer is no.
ANSWERED = (0, 1)


def facts(build: Build) -> set[str]:
    samples.write_all(build.scratch)
    found = set()
    for label, command in COMMANDS.items():
        arguments = [PATHS.get(word, word) for word in shlex.split(command)]
        finished = build.run(*arguments, "--json")
        if finished.returncode not in ANSWERED:
            raise ProbeError(f"`anekit {command} --json` failed: {finished.stderr}")
        found |= fields(label, json.loads(finished.stdout))
    return {fact for fact in found if not any(part in fact for part in DATA)}
