"""Several models and adapters in one server, and its log."""

import contextlib
import re
import signal
import subprocess

from command import FIXTURES, anekit, attempt
from serving import serve

LLAMA, GPT2 = FIXTURES / "models/llama", FIXTURES / "models/gpt2"
LORA, RSLORA, GPT2_LORA = (
    FIXTURES / "adapters" / name for name in ("llama-lora", "llama-rslora", "gpt2-lora")
)
ASKED = {"prompt": "the cat", "max_tokens": 12, "temperature": 0, "ignore_eos": True}


def generated(model, adapter=None):
    flags = ["--model", model, "--device", "cpu", *(["--adapter", adapter] if adapter else [])]
    return anekit(
        "generate", "--raw", "the cat", "--max-tokens", 12, "--temperature", 0, "--ignore-eos", *flags
    )["text"]


def answer(server, name):
    return server.ask("/v1/completions", ASKED | {"model": name})[1]["choices"][0]["text"]


def test_each_name_reaches_its_own_weights():
    expected = {
        "llama": generated(LLAMA),
        "tuned": generated(LLAMA, LORA),
        "llama-rslora": generated(LLAMA, RSLORA),
        "gpt2": generated(GPT2, GPT2_LORA),
    }
    assert len({*expected.values(), generated(GPT2)}) == 5
    adapters = ["--adapter", f"tuned={LORA}", "--adapter", RSLORA]
    with serve("--model", LLAMA, *adapters, "--model", GPT2, "--adapter", GPT2_LORA) as server:
        assert {name: answer(server, name) for name in expected} == expected
        assert (answer(server, None), answer(server, "gpt2-lora")) == (expected["llama"], expected["gpt2"])
        listed = [model["id"] for model in server.ask("/v1/models")[1]["data"]]
        assert listed == [str(LLAMA), "tuned", str(RSLORA), str(GPT2)]
        status, refusal = server.ask("/v1/completions", ASKED | {"model": "other"})
        assert status == 404 and all(name in refusal["error"]["message"] for name in listed)


def test_a_name_is_served_once():
    finished = attempt("serve", "--port", 0, "--model", LLAMA, "--model", LLAMA)
    assert finished.returncode == 2 and "would be served twice" in finished.stderr


def test_each_request_has_one_line_of_log_without_its_text():
    secret = {"prompt": "my secret", "max_tokens": 3, "ignore_eos": True}
    with serve("--model", LLAMA, stderr=subprocess.PIPE) as server:
        server.ask("/v1/completions?secret", secret)
        server.ask("/v1/completions", secret | {"secret": 1})
        endless = secret | {"max_tokens": 200, "n": 128, "stream": True}
        with contextlib.closing(server.start("/v1/completions", endless)) as connection:
            connection.getresponse().close()
        server.process.send_signal(signal.SIGTERM)
        log = server.process.stderr.read()
    assert "secret" not in log
    done, refused, left = re.findall(r"^\d{4}-\S+Z POST /v1/completions (\d+) \d+ms (.*)", log, re.MULTILINE)
    assert done == ("200", f"model={LLAMA} finish=length prompt_tokens=9 cached_tokens=0 output_tokens=3")
    assert refused == ("400", f"model={LLAMA}") and "finish=client_left" in left[1]


def test_a_log_that_nobody_reads_halts_nothing():
    with serve("--model", LLAMA, stderr=subprocess.PIPE) as server:
        # A pipe holds 64 KiB.
        assert {server.ask("/" + "x" * 200)[0] for _ in range(2000)} == {404}
        assert answer(server, "llama")
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(30) == 0
