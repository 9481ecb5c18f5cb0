"""Holds today's public interface to that of the last release.

The interface is written down as facts, one a line, such as `anekit run --input: has the short form -i`.
`record` writes the facts of a release into recorded/. `check` finds today's facts in the same way, and fails
if a recorded one is no longer among them. So an addition passes, and a loss or a change does not.

The Rust API is recorded as a program, which `cargo test -p anekit --test release` compiles.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import c_api
import flags
import http_api
import json_output
import python_api
import rust_api
from build import Build, ProbeError
from json_fields import without_implied

HERE = Path(__file__).resolve().parent
RECORDED = HERE / "recorded"
PARTS: dict[str, Callable[[Build], set[str]]] = {
    "flags": flags.facts,
    "json": json_output.facts,
    "http": http_api.facts,
    "python": python_api.facts,
    "c": c_api.facts,
}


def compile_workspace(source: Path, scratch: Path) -> Build:
    """Builds the command and the Python package in place."""
    # With the examples, the dependencies have the same features as for the tests, and are not built twice.
    targets = ["--workspace", "--lib", "--bins", "--examples"]
    subprocess.run(["cargo", "build", "--locked", *targets], cwd=source, check=True)
    module = source / "python/anekit/_native.abi3.so"
    # Writing over a library would crash a process that has it loaded.
    module.unlink(missing_ok=True)
    shutil.copy(source / "target/debug/lib_native.so", module)
    return Build(source, scratch)


def record(build: Build) -> None:
    version = build.run("--version").stdout.strip()
    origin = f"The interface of {version}, written by tests/release/surface.py. Do not edit it."
    for name, find_facts in PARTS.items():
        facts = sorted(without_implied(find_facts(build)))
        (RECORDED / f"{name}.txt").write_text("\n".join([f"# {origin}", *facts, ""]))
    (RECORDED / "api.rs").write_text(f"// {origin}\n\n{rust_api.program(build)}")


def is_kept(name: str, build: Build) -> bool:
    """Compares one part with its record, and prints the outcome."""
    if name == "c" and not (RECORDED / "c.txt").exists():
        print(f"{name}: {len(PARTS[name](build))} facts, which the next release will record")
        return True
    lines = (RECORDED / f"{name}.txt").read_text().splitlines()
    recorded = [line for line in lines if not line.startswith("#")]
    try:
        today = PARTS[name](build)
    except ProbeError as error:
        print(f"{name}: {error}")
        return False
    lost = [fact for fact in recorded if fact not in today]
    for fact in lost:
        print(f"{name}: true of the release, but no longer: {fact}")
    print(f"{name}: {len(recorded) - len(lost)} of {len(recorded)} facts hold")
    return not lost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    checker = commands.add_parser("check", help="compare this working tree with the record")
    checker.add_argument("--only", choices=PARTS, help="compare just this part")
    recorder = commands.add_parser("record", help="replace the record")
    recorder.add_argument("source", type=Path, help="a folder that holds the release's source")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        os.environ["ANEKIT_CACHE_DIR"] = str(scratch / "cache")
        if arguments.command == "record":
            record(compile_workspace(arguments.source.resolve(), scratch))
            return
        build = compile_workspace(HERE.parents[1], scratch)
        names = [arguments.only] if arguments.only else list(PARTS)
        outcomes = [is_kept(name, build) for name in names]
    if not all(outcomes):
        sys.exit("error: part of the released interface is lost or changed; restore it")


if __name__ == "__main__":
    main()
