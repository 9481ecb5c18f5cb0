"""A whole training run on a language model, and merging its adapter."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Unpack

from . import _native
from ._options import Options, Path
from ._training import Step


@dataclass(frozen=True)
class TrainingSummary:
    steps: int
    skipped_steps: int
    first_loss: float | None
    last_loss: float | None
    validation_loss: float | None
    step_ms: float | None
    device: str


def train(
    model: Path,
    data: Path,
    out: Path,
    *,
    steps: int | None = None,
    epochs: int | None = None,
    loss: Literal["all", "answers"] | None = None,
    seq: int | None = None,
    batch: int | None = None,
    accumulate: int | None = None,
    lr: float | None = None,
    warmup: int | None = None,
    clip: float | None = None,
    weight_decay: float | None = None,
    lora: int | None = None,
    lora_alpha: float | None = None,
    lora_modules: Sequence[str] | None = None,
    lora_layers: Sequence[int] | None = None,
    rslora: bool = False,
    tokenizer: Path | None = None,
    seed: int | None = None,
    validation: float | None = None,
    validation_data: Path | None = None,
    validation_batches: int | None = None,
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


def merge(model: Path, adapter: Path, out: Path, *, weights: Literal["stored", "fp16"] = "stored") -> int:
    """Adds a LoRA adapter into a language model or a text encoder, and writes a Hugging Face folder.

    Gives the number of matrices that changed.
    """
    return _native.merge(model, adapter, out, {"weights": weights})
