"""Training a graph."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Unpack

from numpy.typing import ArrayLike

from . import _native
from ._arrays import Array
from ._graph import Value
from ._options import Options


@dataclass(frozen=True)
class Step:
    """One step. If the engine overflowed it is skipped, and the next has a lower loss scale."""

    step: int
    loss: float
    gradient_norm: float
    skipped: bool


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
