"""Training a PyTorch module. Each form of batch has a native trainer, and those hand the state on.

Type checkers read this file for every user, so nothing here imports PyTorch.
"""

import logging
import os
import tempfile
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

from . import _native
from ._arrays import Array
from ._errors import InputError
from ._training import Step, Trainer

# Each trainer holds the parameters and their moments, so few are kept.
_FORMS_KEPT = 3

# As `_torch_batches` defines it.
Batch: TypeAlias = Any
_Compiled = TypeVar("_Compiled")
_logger = logging.getLogger("anekit")


class TorchTrainer(Trainer):
    """What `Trainer.from_torch` gives. A batch may also be spread over a method's arguments."""

    def __init__(
        self, objective: Any, example: Any, own: Mapping[str, Any], options: Mapping[str, Any]
    ) -> None:
        """`objective` is the module with its loss, as `_torch_objective` defines it."""
        self._own = own
        self._options = options
        self._lock = threading.RLock()
        self._objective = objective
        self._trainers: dict[str, _native.Trainer] = {}
        self._evaluations: dict[str, _native.Evaluation] = {}
        batch = objective.read_example(example)
        self._parameters, self._buffers = self._objective.find_changing(batch)
        self._fingerprint = self._objective.fingerprint(self._parameters + self._buffers)
        self._native = self._trainers[batch.form()] = self._compile(batch)
        if not objective.root.module.training:
            _logger.warning(
                "the module is in evaluation mode, so any dropout is off and batch norms keep their "
                "statistics; call its `train()` first to change that"
            )

    def step(self, batch: Any = None, *more: Any, **named: Any) -> Step:
        """Takes one step. A batch of new shapes is first exported and compiled."""
        given = self._read(batch, more, named)
        with self._lock:
            trainer = _recall(self._trainers, given, self._compile_another)
            if trainer is not self._native:
                self._native.hand_over(trainer)
                self._native = trainer
            return super().step(_chosen(given, trainer.data_inputs()))

    def loss(self, batch: Any = None, *more: Any, **named: Any) -> float:
        """The loss of the module in evaluation mode: without dropout, and by the running statistics."""
        given = self._read(batch, more, named)
        with self._lock:
            evaluation = _recall(self._evaluations, given, self._compile_evaluation)
            return evaluation.loss(self._native, _chosen(given, evaluation.data_inputs()))

    def buffers(self) -> dict[str, Array]:
        """A copy of each buffer that training changes, such as a batch norm's running mean."""
        return self._native.buffers()

    def write_back(self) -> Any:
        """Copies the trained parameters and the buffers into the module, and returns it."""
        with self._lock:
            self._objective.write_back(self.parameters() | self.buffers())
        module = self._objective.root.module
        if any(each.requires_grad and each.element_size() < 4 for each in module.parameters()):
            _logger.warning("16-bit parameters round small changes away; call the module's `float()` first")
        return module

    def _read(self, batch: Any, more: tuple[Any, ...], named: Mapping[str, Any]) -> Batch:
        if (batch is None) != bool(named):
            raise InputError("give a batch either by position or by keywords")
        return self._objective.batches.read(named or ((batch, *more) if more else batch))

    def _compile(self, batch: Batch) -> _native.Trainer:
        with tempfile.TemporaryDirectory(prefix="anekit_torch_") as folder:
            path = self._export(batch, True, folder)
            parameters = self._objective.by_own_name(self._parameters)
            buffers = self._objective.by_own_name(self._buffers)
            return _native.Trainer.of_export(
                path, parameters, buffers, self._fingerprint, self._own, self._options
            )

    def _compile_another(self, batch: Batch) -> _native.Trainer:
        if self._objective.find_changing(batch) != (self._parameters, self._buffers):
            raise InputError(
                "this batch trains other parameters than the example does; give it a trainer of its own"
            )
        return self._compile(batch)

    def _compile_evaluation(self, batch: Batch) -> _native.Evaluation:
        with tempfile.TemporaryDirectory(prefix="anekit_torch_") as folder:
            return _native.Evaluation(self._export(batch, False, folder), self._options)

    def _export(self, batch: Batch, is_training: bool, folder: str) -> str:
        path = os.path.join(folder, f"{type(self._objective.root.module).__name__}.onnx")
        self._objective.export(batch, self._parameters, self._buffers, is_training, path)
        return path


def _chosen(batch: Batch, names: list[str]) -> dict[str, Any]:
    """The exporter drops an input that the loss does not use."""
    tensors = batch.tensors()
    return {name: tensors[name] for name in names}


def _recall(kept: dict[str, _Compiled], batch: Batch, compile: Callable[[Batch], _Compiled]) -> _Compiled:
    """What was compiled for batches of this form. The one that has gone unused for longest makes room."""
    form = batch.form()
    kept[form] = kept.pop(form) if form in kept else compile(batch)
    if len(kept) > _FORMS_KEPT:
        del kept[next(iter(kept))]
        _logger.warning(
            "batches come in more than %d shapes, and each new one is compiled; pad them to fewer",
            _FORMS_KEPT,
        )
    return kept[form]
