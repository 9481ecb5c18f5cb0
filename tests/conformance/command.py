"""Runs the binary, and finds the files that are kept outside the repository."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

BINARY = os.environ.get("ANEKIT", Path(__file__).parents[2] / "target" / "release" / "anekit")


FIXTURES = Path(__file__).parents[1] / "fixtures"


def shared(path):
    if "ANEKIT_SHARED" not in os.environ:
        pytest.skip("needs ANEKIT_SHARED", allow_module_level=True)
    return Path(os.environ["ANEKIT_SHARED"], path).resolve(strict=True)


def with_long_context(parent, template=None):
    """A copy of the small Llama. Its tokens are bytes, so a prompt with tools has thousands."""
    folder = shutil.copytree(FIXTURES / "models/llama", parent / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 8192}))
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return folder


def attempt(*arguments):
    return subprocess.run([BINARY, *map(str, arguments)], capture_output=True, text=True, check=False)


def anekit(*arguments):
    finished = attempt(*arguments, "--json")
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout)


def run(program, inputs, *flags):
    """Gives a program's outputs by name. The array files go beside it."""
    given, written = program.with_name("inputs.npz"), program.with_name("outputs.npz")
    np.savez(given, **inputs)
    anekit("run", program, "--input", given, "--output", written, *flags)
    with np.load(written) as outputs:
        return dict(outputs)
