"""Training a graph, and a whole run on a language model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Unpack

from numpy.typing import ArrayLike

from . import _native
from ._arrays import Array
from ._graph import Value
from ._options import Options, Path


@dataclass(frozen=True)
class Step:
    """One step. If the engine overflowed it is skipped, and the next has a lower loss scale."""

    step: int
    loss: float
    gradient_norm: float
    skipped: bool


@dataclass(frozen=True)
class TrainingSummary:
    steps: int
    skipped_steps: int
    first_loss: float | None
    last_loss: float | None
    validation_loss: float | None
    step_ms: float | None
    device: str


class Trainer:
    """Trains the parameters of a loss's graph with AdamW."""

    def __init__(
        self,
        loss: Value,
        *,
        lr: float | None = None,
        weight_decay: float | None = None,
        clip: float | None = None,
        warmup: int | None = None,
        decay_steps: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        own = {
            "lr": lr,
            "weight_decay": weight_decay,
            "clip": clip,
            "warmup": warmup,
            "decay_steps": decay_steps,
        }
        self._native = _native.Trainer(loss.graph._native, loss._native, own, dict(options))
        self._steps = 0

    def step(self, batch: Mapping[str, ArrayLike]) -> Step:
        """Takes one step on an array for each of the graph's inputs."""
        outcome = self._native.step(dict(batch))
        self._steps += 1
        return Step(self._steps, *outcome)

    def loss(self, batch: Mapping[str, ArrayLike]) -> float:
        """The loss on a batch, without training."""
        return self._native.loss(dict(batch))

    def parameters(self) -> dict[str, Array]:
        """A copy of each parameter as it is now."""
        return self._native.parameters()


def train(
    model: Path,
    data: Path,
    out: Path,
    *,
    steps: int | None = None,
    seq: int | None = None,
    batch: int | None = None,
    accumulate: int | None = None,
    lr: float | None = None,
    warmup: int | None = None,
    clip: float | None = None,
    weight_decay: float | None = None,
    lora: int | None = None,
    tokenizer: Path | None = None,
    seed: int | None = None,
    validation: float | None = None,
    save_every: int | None = None,
    resume: bool = False,
    overwrite: bool = False,
    on_step: Callable[[Step], object] | None = None,
    **options: Unpack[Options],
) -> TrainingSummary:
    """What `anekit train` does, with its flags as keywords.

    After Ctrl-C, or an exception in `on_step`, a checkpoint is saved, and `resume=True` goes on from it.
    """
    own = {name: value for name, value in locals().items() if name not in ("model", "on_step", "options")}
    task = _native.train(model, own, dict(options))
    interruption: BaseException | None = None
    while True:
        try:
            has_ended, fields = task.next()
        except KeyboardInterrupt as error:
            if interruption is not None:
                raise
            interruption = error
            task.stop()
            continue
        if has_ended and interruption is not None:
            raise interruption
        if has_ended:
            return TrainingSummary(**fields)
        try:
            if on_step is not None and interruption is None:
                on_step(Step(**fields))
        except BaseException as error:
            interruption = error
            task.stop()
