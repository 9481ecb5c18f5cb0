"""What the benchmarks share: their flags, and running a command that prints JSON."""

import argparse
import json
import os
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

RELEASE = Path(__file__).resolve().parents[1] / "target" / "release" / "anekit"


@dataclass
class Run:
    result: Any
    seconds: float
    peak_mb: float
    # Without the pages of mapped files. It is sampled only on request, and only on Linux.
    peak_anonymous_mb: float | None


def sample_anonymous_memory(pid: int, samples: list[float]) -> None:
    """Notes a process's RssAnon in MB until it ends, since the system keeps no peak of that."""
    while True:
        try:
            found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
        except OSError:
            return
        if not found:
            return
        samples.append(int(found[1]) * 1024 / 1e6)
        time.sleep(0.02)


def measure(command: list[str], watch_memory: bool = False) -> Run:
    """Runs a command that prints JSON. Its stderr is shown only if it fails."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        try:
            process = subprocess.Popen(command, stdout=output, stderr=errors)
        except OSError as error:
            sys.exit(f"cannot start {command[0]}: {error.strerror}")
        anonymous: list[float] = []
        if watch_memory:
            threading.Thread(
                target=sample_anonymous_memory, args=(process.pid, anonymous), daemon=True
            ).start()
        # Unlike getrusage, wait4 gives the peak of this child alone.
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            sys.exit(f"{errors.read()}{command[0]} exited with {process.returncode}")
        unit = 1 if sys.platform == "darwin" else 1024
        return Run(json.load(output), seconds, usage.ru_maxrss * unit / 1e6, max(anonymous, default=None))


def spread(values: list[float], digits: int) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def add_peer(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--peer", metavar="COMMAND", type=shlex.split, help="the command that times the peer")


def parse_arguments(
    description: str | None, add_own: Callable[[argparse.ArgumentParser], None] = add_peer
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    add_own(parser)
    parser.add_argument("--threads", type=int, default=os.cpu_count() or 1, help="default: all cores")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each side; default: 5")
    parser.add_argument("--anekit", type=Path, default=RELEASE, help="default: the release build")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def model_arguments(description: str, names: list[str]) -> argparse.Namespace:
    """The command line of a script that keeps these models in a folder, and runs all or some of them."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=names)
    parser.add_argument("--anekit", type=Path, default=RELEASE, help="default: the release build")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    return arguments
