"""Training a graph or a PyTorch module."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Unpack

from numpy.typing import ArrayLike

from . import _native
from ._arrays import Array
from ._errors import InputError
from ._graph import Value
from ._options import Options, Path
from ._torch import plain_module

if TYPE_CHECKING:
    from ._torch_training import TorchTrainer


@dataclass(frozen=True)
class Step:
    """One step. If the engine overflowed it is skipped, and the next has a lower loss scale."""

    step: int
    loss: float
    gradient_norm: float
    skipped: bool


@dataclass(frozen=True)
class Cost:
    """What one batch costs on the engine."""

    dispatches: int
    engine_mac_fraction: float
    host_bytes: int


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
        seed: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        """`seed` is where the random numbers of dropout begin."""
        if not isinstance(loss, Value):
            raise InputError(
                f"a loss is a Graph's Value, not {type(loss).__name__}; for PyTorch use Trainer.from_torch"
            )
        own = dict(
            lr=lr, weight_decay=weight_decay, clip=clip, warmup=warmup, decay_steps=decay_steps, seed=seed
        )
        self._native = _native.Trainer(loss.graph._native, loss._native, own, dict(options))

    @staticmethod
    def from_torch(
        module: Any,
        example_inputs: Any,
        loss: Callable[..., Any] | None = None,
        *,
        lr: float | None = None,
        weight_decay: float | None = None,
        clip: float | None = None,
        warmup: int | None = None,
        decay_steps: int | None = None,
        seed: int | None = None,
        **options: Unpack[Options],
    ) -> "TorchTrainer":
        """Trains a copy of a module's parameters, with each layer in the mode that it is in now.

        `example_inputs` is a batch: the module's inputs and then the targets of `loss(output, *targets)`, as
        a tuple or a dict. Without `loss`, the module returns its own. `write_back` updates the module.
        """
        module = plain_module(module)
        from ._torch_objective import Objective
        from ._torch_training import TorchTrainer

        own = dict(
            lr=lr, weight_decay=weight_decay, clip=clip, warmup=warmup, decay_steps=decay_steps, seed=seed
        )
        return TorchTrainer(Objective(module, loss), example_inputs, own, dict(options))

    @property
    def steps(self) -> int:
        """How many steps have been taken, skipped ones and those before a checkpoint included."""
        return self._native.steps()

    @property
    def device(self) -> str:
        """`ane`, `sim` or `cpu`."""
        return self._native.device()

    @property
    def cost(self) -> Cost | None:
        """None on the CPU."""
        cost = self._native.cost()
        return None if cost is None else Cost(*cost)

    def step(self, batch: Mapping[str, ArrayLike]) -> Step:
        """Takes one step on an array for each of the graph's inputs."""
        outcome = self._native.step(dict(batch))
        return Step(self.steps, *outcome)

    def loss(self, batch: Mapping[str, ArrayLike]) -> float:
        """The loss on a batch, without training and without dropout."""
        return self._native.loss(dict(batch))

    def parameters(self) -> dict[str, Array]:
        """A copy of each parameter as it is now."""
        return self._native.parameters()

    def save_checkpoint(self, path: Path) -> None:
        """Writes all that training has changed to one safetensors file."""
        self._native.save_checkpoint(path)

    def load_checkpoint(self, path: Path) -> None:
        """Goes on from a checkpoint of the same model. On an error nothing changes."""
        self._native.load_checkpoint(path)
