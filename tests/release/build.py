"""The build whose interface is being examined."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
LANGUAGE_MODEL = FIXTURES / "models/llama"
ENCODER = FIXTURES / "encoders/bert"


class ProbeError(Exception):
    """Something that the facts are read from did not work at all."""


@dataclass(frozen=True)
class Build:
    source: Path
    """The root of a workspace that has been built."""
    scratch: Path
    """A temporary folder, in which commands run."""

    @property
    def binary(self) -> Path:
        return self.source / "target/debug/anekit"

    def run(self, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
        """Runs the command. One that reads standard input, as `chat` does, finds a line there."""
        command = [self.binary, *arguments]
        return subprocess.run(command, cwd=self.scratch, input="Hi\n", capture_output=True, text=True)
