"""Know before you run: check, verify and estimate."""

import html
import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Unpack

from numpy.typing import ArrayLike

from . import _native
from ._model import Source, source_of
from ._options import Options, Path, Samples, native_samples
from ._tuples import Extensible


class _Report:
    """Prints as the command does, and shows as its report in a notebook."""

    def __init__(self, forms: tuple[str, str, str]) -> None:
        as_json, self._text, self._page = forms
        self.fields: dict[str, Any] = json.loads(as_json)
        """All that the command gives with --json."""

    def to_html(self) -> str:
        """The self-contained page that the command writes with --report."""
        return self._page

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles away from the notebook's.
        style = "width:100%;height:36em;border:0"
        return f'<iframe sandbox style="{style}" srcdoc="{html.escape(self._page)}"></iframe>'


class _FindingTuple(NamedTuple):
    rule: str
    severity: str
    chip: str
    name: str
    message: str
    fix: str


class Finding(Extensible, _FindingTuple):
    """A rule that a model breaks, or comes close to breaking, on one chip."""

    op: str | None = None
    line: int | None = None
    evidence: str | None = None


class _DivergenceTuple(NamedTuple):
    name: str
    op: str
    cause: str
    message: str
    fix: str


class Divergence(Extensible, _DivergenceTuple):
    """The first op at which the engine's numbers part from the CPU's."""

    line: int | None = None


class Check(_Report):
    """Whether the chips will take a model."""

    def __init__(self, forms: tuple[str, str, str]) -> None:
        super().__init__(forms)
        self.ok: bool = self.fields["ok"]
        self.findings = [Finding._from_fields(found) for found in self.fields["findings"]]


class Verification(_Report):
    """Where the engine's numbers part from the CPU's, if they do."""

    def __init__(self, forms: tuple[str, str, str]) -> None:
        super().__init__(forms)
        self.ok: bool = self.fields["ok"]
        first = self.fields["first_divergence"]
        self.first_divergence = Divergence._from_fields(first) if first else None


class Estimate(_Report):
    """A prediction of one call on a chip. None of it is measured."""

    def __init__(self, forms: tuple[str, str, str]) -> None:
        super().__init__(forms)
        self.ms: float = self.fields["ms"]
        self.ms_low: float = self.fields["ms_low"]
        self.ms_high: float = self.fields["ms_high"]
        self.millijoules: float = self.fields["millijoules"]
        self.bound: str = self.fields["bound"]


def check(
    model: Source,
    chips: str | Sequence[str] = (),
    *,
    inputs: Samples | None = None,
    **options: Unpack[Options],
) -> Check:
    """Puts a model to the rules of each of `chips`, or else of the one chip of the options.

    Only with `inputs` are the ranges of its values judged.
    """
    names = [chips] if isinstance(chips, str) else list(chips)
    return Check(_native.check(source_of(model), names, native_samples(inputs), dict(options)))


def verify(
    model: Source,
    inputs: Mapping[str, ArrayLike] | None = None,
    *,
    text: str | None = None,
    audio: Path | None = None,
    seed: int | None = None,
    tolerance: float | None = None,
    **options: Unpack[Options],
) -> Verification:
    """Runs `sim` or `ane` beside `cpu`: on `inputs`, `text` or the file `audio`, or else on made-up data."""
    own = {"text": text, "audio": audio, "seed": seed, "tolerance": tolerance}
    return Verification(_native.verify(source_of(model), dict(inputs or {}), own, dict(options)))


def estimate(
    model: Source,
    *,
    inputs: Samples | None = None,
    route: Literal["in-memory", "e5rt"] | None = None,
    host_copy: bool | None = None,
    position: int | None = None,
    **options: Unpack[Options],
) -> Estimate:
    """Predicts the time and energy of one call, by the plan that `inputs` would get if there are any."""
    own = {"route": route, "host_copy": host_copy, "position": position}
    return Estimate(_native.estimate(source_of(model), native_samples(inputs), own, dict(options)))
