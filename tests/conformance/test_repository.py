"""Rules for the repository itself, which no compiler or linter holds."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

FILE_ENDINGS = (".md", ".py", ".rs", ".toml", ".tsv", ".txt", ".yml")
# Comments and characters are matched only so that a quote in one starts no string.
RUST_TOKEN = re.compile(
    r"""
      //[^\n]*
    | '(?:\\.|[^\\'])'
    | \br(?P<hashes>\#*)"(?P<raw>.*?)"(?P=hashes)
    | "(?P<plain>(?:\\.|[^\\"])*)"
    """,
    re.DOTALL | re.VERBOSE,
)
QUOTED_COMMAND = re.compile(r"`anekit [^`]*`")
FLAG = re.compile(r"(?<![\w-])--[a-z{][\w-]*")


def named_paths(text):
    """The code spans that are a path or a file's name, outside of fenced blocks."""
    prose = re.sub(r"^```.*?^```", "", text, flags=re.DOTALL | re.MULTILINE)
    words = [word for span in re.findall(r"`([^`]+)`", prose) for word in span.split()]
    paths = [word for word in words if re.fullmatch(r"[\w./*-]+", word) and not word.startswith(("..", "/"))]
    return [path for path in paths if "/" in path or path.endswith(FILE_ENDINGS)]


def exists(path, files):
    """A path may start at the root or, as `lower/slices.rs` does, at any folder."""
    return any(file.match(path) for file in files)


@pytest.fixture(scope="module")
def files():
    """Each file and folder of the source."""
    tops = [top for top in ROOT.iterdir() if top.name not in (".git", "target")]
    return tops + [file for top in tops for file in top.rglob("*")]


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/architecture.md"])
def test_the_paths_that_a_page_names_exist(page, files):
    paths = named_paths((ROOT / page).read_text())
    assert paths
    assert [path for path in paths if not exists(path, files)] == []


def test_a_wrong_path_is_found(files):
    text = "See `crates/mil/src/`, `.ci/run test`, `Cargo.toml`, `crates/import/src/` and `nothing.rs`."
    assert [path for path in named_paths(text) if not exists(path, files)] == [
        "crates/import/src/",
        "nothing.rs",
    ]


def flags_in_strings(source):
    """Each flag in a string of some Rust, with its line. Unit tests at the end of the file do not count."""
    source = re.split(r"^#\[cfg\(test\)\]\nmod \w+ \{", source, flags=re.MULTILINE)[0]
    for token in RUST_TOKEN.finditer(source):
        text = token["raw"] or token["plain"] or ""
        # In a style sheet, `var(--name)` is no flag.
        text = QUOTED_COMMAND.sub("", text).replace("var(--", "")
        for flag in FLAG.findall(text):
            yield source.count("\n", 0, token.start()) + 1, flag


def test_the_library_names_no_flag():
    """A flag means nothing to a caller in Rust or Python. Format a `Setting`, or quote a whole command."""
    sources = [file for file in ROOT.glob("crates/*/src/**/*.rs") if file.name != "tests.rs"]
    sources = [file for file in sources if not file.is_relative_to(ROOT / "crates/cli")]
    assert sources
    found = [
        f"{file.relative_to(ROOT)}:{line}: {flag}"
        for file in sorted(sources)
        for line, flag in flags_in_strings(file.read_text())
    ]
    assert not found, "\n".join(found)


def test_a_flag_is_found_in_strings_only():
    source = """// "--comment"
        let quote = '"';
        bail!("run `anekit train \\
               --lora 8`, or raise --context");
        r#"a "quoted" --raw"#
    """
    assert list(flags_in_strings(source)) == [(3, "--context"), (5, "--raw")]
