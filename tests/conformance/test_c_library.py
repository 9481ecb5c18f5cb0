"""libanekit, as C and C++ programs see it once it is installed. They are built with AddressSanitizer.

With ANEKIT_VALGRIND set, they run under valgrind instead, which also sees inside the library.
"""

import ctypes
import functools
import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_graphs import reference, write
from tokenizers import Tokenizer

from command import BINARY, FIXTURES, anekit

ROOT = Path(__file__).parents[2]
LLAMA, BERT, WHISPER = FIXTURES / "models/llama", FIXTURES / "encoders/bert", FIXTURES / "speech/whisper"
TONE = FIXTURES / "speech/tone.wav"
VALGRIND = "ANEKIT_VALGRIND" in os.environ
RUNNER = ["valgrind", "-q", "--fair-sched=yes", "--error-exitcode=9", "--leak-check=full"] if VALGRIND else []
# Tables that a static holds to the end look possibly lost, since a hash table points into its middle.
RUNNER += (
    ["--errors-for-leak-kinds=definite,indirect", "--show-leak-kinds=definite,indirect"] if VALGRIND else []
)
# At a random address, a program may lie where this compiler's sanitizer wants its heap.
FLAGS = ["-g", "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-no-pie"] + (
    [] if VALGRIND else ["-fsanitize=address"]
)
DEVICES = ["cpu", "sim"]

TOTAL = """program(1.3) { func main<ios18>(tensor<fp16, [1, 2]> x, state<tensor<fp16, [1, 2]>> total) {
    tensor<fp16, [1, 2]> before = read_state(input = total);
    tensor<fp16, [1, 2]> sum = add(x = before, y = x);
    write_state(data = sum, input = total);
} -> (sum); }"""


def output_of(*command, **keywords):
    finished = subprocess.run(command, capture_output=True, check=False, **keywords)
    assert finished.returncode == 0, finished.stderr.decode()
    return finished.stdout.decode()


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Installed in one place, and then moved."""
    folder = tmp_path_factory.mktemp("c")
    output_of(ROOT / "scripts/install-libraries", folder / "first", Path(BINARY).parent)
    yield (folder / "first").rename(folder / "prefix")
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def program(prefix):
    """Builds a copy of a source file beside the installed folder, and runs it."""

    @functools.cache
    def build(source, package):
        copy = Path(shutil.copy(ROOT / source, prefix.parent))
        found = {"PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
        flags = shlex.split(output_of("pkg-config", "--cflags", "--libs", package, env=os.environ | found))
        compiler = ["cc", "-std=c99"] if copy.suffix == ".c" else ["c++", "-std=c++17"]
        built = copy.with_name(f"{copy.stem}-{package}")
        output_of(*compiler, *FLAGS, copy, *flags, "-pthread", "-o", built)
        assert ("libanekit.so" in output_of("readelf", "--dynamic", built)) == (package == "anekit")
        return built

    def run(source, *arguments, package="anekit"):
        return output_of(*RUNNER, build(source, package), *map(str, arguments), cwd=prefix.parent)

    return run


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    random = np.random.default_rng(0)
    weights = {"w": random.standard_normal((4, 10), np.float32), "b": random.standard_normal(10, np.float32)}
    path = tmp_path_factory.mktemp("graph") / "un modèle.onnx"
    return write(path, "sums = Gemm(x, w, b)  y = Softmax(sums)", {"x": np.float32([[1, 0, 1, 0]])}, weights)


def expected(folder, key):
    return json.loads((folder / "expected.json").read_text())[key]


def decoded(folder, tokens):
    return Tokenizer.from_file(str(folder / "tokenizer.json")).decode(tokens)


@pytest.mark.parametrize("device", DEVICES)
def test_the_examples_run_a_graph(program, classifier, device):
    right = reference(classifier, {"x": np.float32([[1, 0, 1, 0]])})["y"][0]
    in_c = program("crates/c/examples/run.c", classifier, device)
    in_cpp = program("crates/c/examples/tasks.cpp", "run", device, classifier, 1, 0, 1, 0)
    for printed in (in_c, in_cpp):
        np.testing.assert_allclose(np.float32(printed.split()), right, atol=1e-5 if device == "cpu" else 3e-3)


@pytest.mark.parametrize("package", ["anekit", "anekit-static"])
def test_the_examples_stream_text(program, package):
    question = expected(LLAMA, "prompt")
    text = program("crates/c/examples/tasks.cpp", "generate", "cpu", LLAMA, question, package=package)
    assert text == decoded(LLAMA, expected(LLAMA, "greedy")) + "\n"
    answer = anekit("generate", question, "--model", LLAMA, "--temperature", 0, "--max-tokens", 32)["text"]
    assert program("crates/c/examples/generate.c", LLAMA, question, package=package) == answer + "\n"


def test_the_examples_transcribe(program):
    start = decoded(WHISPER, expected(WHISPER.parent, "detected"))
    assert program("crates/c/examples/transcribe.c", WHISPER, TONE).startswith(f"[0.00 to 1.50, fr] {start}")
    assert program("crates/c/examples/tasks.cpp", "transcribe", "cpu", WHISPER, TONE).startswith(start)


def test_the_example_embeds(program):
    printed = program("crates/c/examples/tasks.cpp", "embed", "cpu", BERT, *expected(BERT, "texts"))
    np.testing.assert_allclose(np.float32(printed.split()), np.ravel(expected(BERT, "embeddings")), atol=1e-4)


def test_the_manuals_example(program, prefix, classifier, tmp_path):
    (tmp_path / "scores.c").write_text((ROOT / "docs/c.md").read_text().split("```c\n")[1].split("```")[0])
    shutil.copy(classifier, prefix.parent / "model.onnx")
    right = reference(classifier, {"x": np.float32([[1, 0, 1, 0]])})["y"][0, 0]
    assert float(program(tmp_path / "scores.c")) == pytest.approx(right, abs=1e-5)


def contract_model(part, folder):
    x = np.zeros((1, 4), np.float32)
    if part in ("options", "graph"):
        text = "y = MatMul(x, w)  y_same = Identity(x)"
        model = onnx.load(
            write(folder / "twice.onnx", text, {"x": x}, {"w": 2 * np.eye(4, dtype=np.float32)})
        )
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
        onnx.save(model, folder / "twice.onnx")
        return folder / "twice.onnx"
    if part == "states":
        (folder / "total.mil").write_text(TOTAL)
        return folder / "total.mil"
    if part == "inaccurate":
        text = "up = Add(x, offset)  y = Sub(up, offset)"
        return write(folder / "offset.onnx", text, {"x": x, "offset": x[0, :1]}, {})
    return {"language": LLAMA, "embedder": BERT, "speech": WHISPER}[part]


@pytest.mark.parametrize(
    ("part", "device"),
    [("options", "cpu"), ("inaccurate", "sim")]
    + [
        (part, device) for part in ("graph", "states", "language", "embedder", "speech") for device in DEVICES
    ],
)
def test_the_contract(program, part, device, tmp_path):
    assert (
        program("tests/c/contract.c", part, device, contract_model(part, tmp_path), TONE) == f"{part} holds\n"
    )


def test_the_library_exports_the_headers_functions_and_no_more(prefix):
    header = re.sub("//.*", "", (prefix / "include/anekit/anekit.h").read_text())
    symbols = output_of("nm", "--dynamic", "--defined-only", "--just-symbols", prefix / "lib/libanekit.so")
    assert sorted(symbols.split()) == sorted(re.findall(r"(anekit_\w+)\(", header))


def test_the_manual_lists_every_option(prefix):
    library = ctypes.CDLL(prefix / "lib/libanekit.so")
    library.anekit_last_error.restype = ctypes.c_char_p
    options = ctypes.c_void_p()
    library.anekit_options_new(ctypes.byref(options))
    library.anekit_options_set(options, b"", b"")
    names = library.anekit_last_error().decode().split("use one of ")[1].split(", ")
    library.anekit_options_free(options)
    section = (ROOT / "docs/c.md").read_text().split("## Options")[1].split("\n## ")[0]
    assert len(names) > 20 and [name for name in names if f"`{name}`" not in section] == []
