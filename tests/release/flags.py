"""The subcommands and their arguments. `--help` names them, and trying them shows what they accept."""

import re
from dataclasses import dataclass

from build import Build

FLAG = re.compile(r" +(?:(?P<short>-\w), )?(?P<long>--[\w-]+)(?: <(?P<value>[^>]+)>)?")
POSITIONAL = re.compile(r"  (?P<bracket>[<\[])[A-Z_]+[>\]](?P<dots>\.\.\.)?")
ANY_TEXT = "any-text"
# Values to try besides the words of an argument's help and of its error message.
SAMPLES = {"1", "0.5", "x=1x2", "m1,m4"}
CHIP_FAMILIES = ["m1", "m2", "m3", "m4", "m5", "m6", "a18"]
CHIPS = {family + size for family in CHIP_FAMILIES for size in ["", "-pro", "-max", "-ultra"]}


@dataclass
class Entry:
    """One argument in a help text."""

    head: re.Match[str]
    description: str


def facts(build: Build) -> set[str]:
    overview = build.run("--help").stdout
    found = set()
    shared = [entry for entry in entries(overview) if entry.head.re is FLAG]
    for entry in shared:
        found |= flag_facts(build, [], entry)
    shared_names = {entry.head["long"] for entry in shared}

    for command in subcommands(overview):
        found.add(f"anekit {command}: is a command")
        position = 0
        for entry in entries(build.run(command, "--help").stdout):
            if entry.head.re is POSITIONAL:
                position += 1
                found |= positional_facts(build, command, position, entry)
            elif entry.head["long"] in shared_names:
                found.add(f"anekit {command} {entry.head['long']}: is a flag")
            else:
                found |= flag_facts(build, [command], entry)
    return found


def subcommands(overview: str) -> list[str]:
    section = overview.partition("Commands:\n")[2].partition("\n\n")[0]
    names = re.findall(r"^  (\S+)", section, re.MULTILINE)
    return [name for name in names if name != "help"]


def entries(help_text: str) -> list[Entry]:
    found: list[Entry] = []
    for line in help_text.splitlines():
        head = FLAG.match(line) or POSITIONAL.match(line)
        if head:
            found.append(Entry(head, line[head.end() :]))
        elif found and line.startswith(" "):
            found[-1].description += line
    return found


def flag_facts(build: Build, command: list[str], entry: Entry) -> set[str]:
    flag = entry.head["long"]
    claims = {"is a flag"}
    if entry.head["short"]:
        claims.add(f"has the short form {entry.head['short']}")
    for variable in re.findall(r"\[env: (\w+)", entry.description):
        claims.add(f"may be given as ${variable}")
    if entry.head["value"]:
        values = accepted_values(build, [*command, flag], entry)
        claims |= {f"accepts {value}" for value in values}
        use = [flag, min(values, default=ANY_TEXT)]
        if refusal(build, [*command, *use, *use]) is None:
            claims.add("may be repeated")
    else:
        claims.add("takes no value")
    subject = " ".join(["anekit", *command, flag])
    return {f"{subject}: {claim}" for claim in claims}


def positional_facts(build: Build, command: str, position: int, entry: Entry) -> set[str]:
    earlier = [ANY_TEXT] * (position - 1)
    claims = {f"accepts {value}" for value in accepted_values(build, [command, *earlier], entry)}
    if entry.head["bracket"] == "[":
        claims.add("may be left out")
    if entry.head["dots"]:
        claims.add("may be repeated")
    return {f"anekit {command} argument {position}: {claim}" for claim in claims}


def accepted_values(build: Build, before: list[str], entry: Entry) -> set[str]:
    message = refusal(build, [*before, ANY_TEXT])
    if message is None:
        return {ANY_TEXT}
    words = set(re.findall(r"[a-z][a-z0-9-]*", f"{entry.description} {message}"))
    candidates = words | SAMPLES
    if before[-1] == "--chip":
        candidates |= CHIPS
    return {value for value in candidates if refusal(build, [*before, value]) is None}


def refusal(build: Build, arguments: list[str]) -> str | None:
    """Why the parser refuses these arguments, if it does. The final `--help` keeps anything from running."""
    finished = build.run(*arguments, "--help")
    if finished.returncode == 0:
        return None
    return finished.stderr
