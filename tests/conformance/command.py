"""Runs the binary, and finds the files that are kept outside the repository."""

import json
import os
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
