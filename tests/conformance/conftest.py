"""Compares the anekit binary with transformers, PyTorch, numpy, coremltools and measurements of real chips.

ANEKIT names the binary, which should be optimised. ANEKIT_SHARED names a folder of other people's files:
corpus/, data/, evidence/ and reference/. Without it, the tests that need them are skipped.
So are those that need ANEKIT_TEMPLATES, a folder with the chat templates that llama.cpp collects.
"""

import os
import signal
import tempfile

import pytest

# The tests leave the user's own cache alone.
CACHE = tempfile.TemporaryDirectory()
os.environ["ANEKIT_CACHE_DIR"] = CACHE.name
# A shell's background job inherits an ignored SIGINT, and the tests of Ctrl-C would wait for ever.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def figure(request):
    """Records a measurement, to be printed after the run."""
    return lambda text: request.node.user_properties.append(("figure", text))


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.getreports("passed") + terminalreporter.getreports("failed")
    terminalreporter.section("figures")
    for report in reports:
        for name, text in report.user_properties:
            if name == "figure":
                terminalreporter.write_line(f"{report.head_line}: {text}")
