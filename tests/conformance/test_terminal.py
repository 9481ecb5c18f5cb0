"""`anekit chat` on a pseudo-terminal, with an emulator that shows what a person would see."""

import contextlib
import json
import os
import shutil

import pexpect
import pyte
import pytest

from command import BINARY, FIXTURES, anekit, with_long_context

UP, LEFT, BACKSPACE, HOME, ALT_ENTER = "\x1b[A", "\x1b[D", "\x7f", "\x01", "\x1b\r"
# The editor turns on bracketed paste each time that it starts to read.
READY = r"\x1b\[\?2004h"
SPEED = r"\[6 tokens, [\d.]+ tokens/s on cpu\]"


class Terminal:
    def __init__(self, child):
        self.child = child
        self.screen = pyte.Screen(120, 60)
        self.stream = pyte.Stream(self.screen)
        self.wait(READY)

    def wait(self, pattern):
        """What was written up to the pattern."""
        self.child.expect(pattern)
        self.stream.feed(self.child.before + self.child.after)
        return self.child.before

    def enter(self, keys):
        self.child.send(keys + "\r")
        return self.wait(READY)

    def saved(self):
        self.enter("/save now.json")
        return json.loads((self.child.cwd / "now.json").read_text())["messages"]

    def questions(self):
        return [message["content"] for message in self.saved() if message["role"] == "user"]


@pytest.fixture
def chat(tmp_path):
    flags = [
        "--model",
        str(with_long_context(tmp_path)),
        "--device",
        "cpu",
        "--temperature",
        "0",
        "--ignore-eos",
    ]
    with contextlib.ExitStack() as stack:

        def start(max_tokens=6, *more):
            arguments = ["chat", *flags, "--max-tokens", str(max_tokens), *more]
            environment = os.environ | {"TERM": "xterm", "HOME": str(tmp_path)}
            settings = {"cwd": tmp_path, "env": environment, "dimensions": (60, 120), "timeout": 60}
            child = pexpect.spawn(str(BINARY), arguments, encoding="utf-8", **settings)
            return Terminal(stack.enter_context(child))

        start.flags = flags
        yield start


def test_keys_edit_the_line_and_recall_earlier_ones(chat):
    terminal = chat()
    terminal.child.send(f"Hllo wörlds{BACKSPACE}{LEFT * 9}e\r")
    terminal.wait(SPEED)
    terminal.wait(READY)
    terminal.enter(f"{UP}{HOME}Oh! ")
    lines = [line.rstrip() for line in terminal.screen.display]
    assert "> Hello wörld" in lines and "> Oh! Hello wörld" in lines
    assert terminal.questions() == ["Hello wörld", "Oh! Hello wörld"]
    assert (
        terminal.saved()[1]["content"]
        == anekit("generate", "Hello wörld", "--max-tokens", 6, *chat.flags)["text"]
    )


def test_pasted_paragraphs_are_one_message(chat):
    terminal = chat()
    terminal.enter("\x1b[200~First.\r\r/exit\r\tSecond.\x1b[201~")
    terminal.enter(f"One{ALT_ENTER}two")
    terminal.enter("/usr/bin is what?")
    assert terminal.questions() == ["First.\n\n/exit\n\tSecond.", "One\ntwo", "/usr/bin is what?"]


def test_ctrl_c_stops_only_the_answer(chat):
    terminal = chat(8000)
    terminal.child.send("Go on\r")
    terminal.wait(r"\x1b\[\?2004l[\s\S]{40}")
    terminal.child.sendintr()
    terminal.wait(r"\[stopped after \d+ tokens")
    terminal.wait(READY)

    terminal.child.send("Never mind")
    terminal.child.sendintr()
    assert "Ctrl-D ends" in terminal.wait(READY)
    question, answer = terminal.saved()
    assert question["content"] == "Go on" and 0 < len(answer["content"]) < 4000

    terminal.child.sendeof()
    terminal.child.expect(pexpect.EOF)
    assert terminal.child.wait() == 0


def test_a_saved_conversation_goes_on_as_it_would_have(chat):
    first = chat()
    first.enter("/system Be brief.")
    first.enter("Hello")
    first.enter("/save ~/my chat.json")
    first.enter("Why?")

    second = chat()
    assert "Loaded 3 messages" in second.enter('/load "my chat.json"')
    assert "Be brief." in second.enter("/system")
    second.enter("Why?")
    assert second.saved() == first.saved()
    second.enter("/reset")
    assert second.saved() == [{"role": "system", "content": "Be brief."}]
    second.enter("/system off")
    assert second.saved() == []


def test_the_first_version_of_the_format_loads_whole_even_past_the_context(chat, tmp_path):
    file = shutil.copy(FIXTURES / "chats/v1.json", tmp_path)
    terminal = chat(6, "--context", "128")
    terminal.enter("/load v1.json")
    assert "forgot the 2 oldest" in terminal.enter("Hi")
    assert terminal.saved()[:-2] == json.loads((tmp_path / file).read_text())["messages"]


def test_a_mistake_loses_nothing(chat, tmp_path):
    (tmp_path / "notes.txt").write_text("Mine")
    (tmp_path / "newer.json").write_text('{"format": "anekit-chat", "version": 2}')
    (tmp_path / "odd.json").write_text('[{"role": "user"}]')
    terminal = chat(6, "--context", "64")
    terminal.enter("Hello")
    for line, words in [
        ("/help", "/load FILE"),
        ("/hlep", "no command /hlep"),
        ("/save", "name a file"),
        ("/save notes.txt", "is no saved conversation"),
        ("/save nowhere/chat.json", "its folder does not exist"),
        ("/load missing.json", "missing.json"),
        ("/load notes.txt", "is not JSON"),
        ("/load newer.json", "upgrade anekit"),
        ("/load odd.json", "a string `content`"),
        ("x" * 100, "the context holds 64"),
    ]:
        assert words in terminal.enter(line)
    assert terminal.questions() == ["Hello"] and (tmp_path / "notes.txt").read_text() == "Mine"
