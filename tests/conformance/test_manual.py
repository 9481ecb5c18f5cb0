"""The manual's examples run, and its links lead somewhere."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import anekit
import numpy as np
import pytest
import torch

from command import BINARY, FIXTURES

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_python_examples(page):
    exec("\n".join(blocks(page, "python")), {})


def command_lines():
    """Each `anekit` line of the manual, but for those that other tests run, or that take minutes."""
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("anekit ")]
    return [words for words in commands if words[0] not in ("serve", "bench")]


@pytest.fixture
def folder(tmp_path):
    """Small files under the names that the examples use."""
    graph = anekit.Graph()
    graph.output("y", graph.input("x", (1, 8)).relu())
    (tmp_path / "small.mil").write_text(graph.to_mil())
    torch.onnx.export(torch.nn.Linear(8, 8), torch.ones(1, 8), tmp_path / "small.onnx", input_names=["x"])
    np.save(tmp_path / "x.npy", np.ones((1, 8), np.float32))
    np.savez(tmp_path / "small.npz", x=np.ones((1, 8), np.float32))
    shutil.copy(FIXTURES / "models/llama/config.json", tmp_path)
    shutil.copy(FIXTURES / "checkpoints/data.txt", tmp_path / "small.txt")
    for name in ("talk.mp3", "interview.m4a"):
        shutil.copy(FIXTURES / "speech/tone.wav", tmp_path / name)
    (tmp_path / "schema.json").write_text('{"enum": ["blue", "green"]}')
    line = json.dumps({"text": (tmp_path / "small.txt").read_text()})
    (tmp_path / "small.jsonl").write_text(f"{line}\n" * 20)
    (tmp_path / "tickets").mkdir()
    (tmp_path / "tickets/train.jsonl").write_text('{"prompt": "Where is it?", "completion": "queue K2"}')
    return tmp_path


@pytest.mark.parametrize("words", command_lines(), ids=" ".join)
def test_command_examples(words, folder):
    def smaller(word):
        if re.fullmatch(r"(HuggingFaceTB|openai-community)/\S+", word):
            return str(FIXTURES / "models/llama")
        if word.startswith("openai/whisper"):
            return str(FIXTURES / "speech/whisper")
        # An output keeps its name, or it would be the input too.
        if word.startswith("output"):
            return word
        word = re.sub(r"^[\w-]+\.(mil|onnx|txt|npz|jsonl)$", r"small.\1", word)
        return {"stories110m": "tiny", "input_ids=1x256": "x=1x8"}.get(word, word)

    words = [smaller(word) for word in words]
    if words[0] in ("generate", "chat", "perplexity") and "--model" not in words:
        words += ["--model", str(FIXTURES / "models/llama")]
    if words[0] == "transcribe" and "--model" not in words:
        words += ["--model", str(FIXTURES / "speech/whisper")]
    if "--adapter" in words:
        words[words.index("--adapter") + 1] = str(FIXTURES / "adapters/llama-lora")
    if "--steps" in words:
        words[words.index("--steps") + 1] = "2"
    elif words[0] == "train":
        words += ["--steps", "2"]
    finished = subprocess.run([BINARY, *words], cwd=folder, input="Hello\n", capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


def test_links():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name} links to {target}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
                assert anchor in [
                    re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles
                ], (page.name, anchor)
