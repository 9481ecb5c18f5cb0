"""A module and its loss as one function of a batch, the parameters and the buffers.

The exporter gets the trained tensors as inputs, so it cannot fold, fuse or merge them.
"""

import contextlib
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.nn import functional as F

from . import _torch_trees as trees
from ._errors import InputError
from ._torch_batches import Batch, Batches, in_fp32
from ._torch_export import explained, export, in_modes
from ._torch_gradients import TrainingSpelling, reached_by_gradients
from ._torch_watch import Watch


class _WithLoss(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, module: Any, loss: Any) -> None:
        super().__init__()
        self.module = module
        self.loss = loss

    def forward(self, batch: Batch, varying: Iterable[Any]) -> Any:
        norms = [part for part in self.modules() if getattr(part, "momentum", 0) is None]
        counters = {
            id(norm.running_mean): norm.num_batches_tracked for norm in norms if _tracks_batches(norm)
        }
        with TrainingSpelling(counters) as spelling, Watch(varying):
            output = trees.call(self.module, batch.arguments, batch.positional)
            loss = _own_loss(output) if self.loss is None else self._apply_loss(output, batch.targets)
        spelling.check_copies()
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            found = (
                f"a tensor of {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
            )
            raise InputError(
                f"the loss must be a tensor of one number, not {found}; give a `loss` that takes a mean"
            )
        return loss

    def _apply_loss(self, output: Any, targets: list[Any]) -> Any:
        # PyTorch's own losses take a tensor, and not the object that Hugging Face wraps it in.
        if _is_pytorchs(self.loss) and hasattr(output, "logits"):
            output = output.logits
        return self.loss(output, *targets)


def _is_pytorchs(loss: Any) -> bool:
    return str(getattr(loss, "__module__", "")).startswith("torch.")


def _tracks_batches(part: Any) -> bool:
    return isinstance(part, torch.nn.modules.batchnorm._BatchNorm) and part.running_mean is not None


def _own_loss(output: Any) -> Any:
    if isinstance(output, tuple | list):
        return output[0]
    if isinstance(output, torch.Tensor):
        return output
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is None:
        raise InputError("the module returns no `loss`; put `labels` in the batch, or give `loss=`")
    return loss


def _own_name(path: str) -> str:
    """The module's own name for one of its tensors. Those of the loss keep `loss.` in front."""
    return path.removeprefix("module.")


class Objective:
    def __init__(self, module: Any, loss: Any) -> None:
        if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
            raise InputError("a TorchScript module cannot be trained; give the module that it was made from")
        self.batches = Batches(module, loss)
        self.root = _WithLoss(module, loss)
        # Exports for other shapes come later, and must see the module as it is now.
        self.modes = {part: part.training for part in self.root.modules()}
        self.trainable = [path for path, tensor in self.root.named_parameters() if tensor.requires_grad]
        held = dict(self.root.named_parameters()) | dict(self.root.named_buffers())
        if any(torch.nn.parameter.is_lazy(tensor) for tensor in held.values()):
            raise InputError("the module has lazy layers without a size; call it once first")
        self.values = {path: in_fp32(tensor.detach().cpu()) for path, tensor in held.items()}
        self.buffers = [path for path, _ in self.root.named_buffers()]
        for path in self.buffers:
            self.values[path] = self.values[path].clone()
        # Each place where a layer keeps a tensor, with that tensor's path. A tied one has several places.
        paths = {id(tensor): path for path, tensor in held.items()}
        tables = [table for part in self.modes for table in (part._parameters, part._buffers)]
        self.places = [
            (table, key, paths[id(table[key])]) for table in tables for key in table if table[key] is not None
        ]

    @contextlib.contextmanager
    def holding(self, values: dict[str, Any]) -> Iterator[None]:
        """Lends the module other tensors, as `functional_call` does outside a trace.

        A buffer that the module replaces meanwhile is replaced in `values`.
        """
        own = [table[key] for table, key, _ in self.places]
        try:
            for table, key, path in self.places:
                table[key] = values[path]
            yield
            values |= {path: table[key] for table, key, path in self.places if table[key] is not values[path]}
        finally:
            for (table, key, _), tensor in zip(self.places, own, strict=True):
                table[key] = tensor

    def evaluate(
        self, batch: Batch, data: Mapping[str, Any], values: dict[str, Any], varying: Iterable[Any] = ()
    ) -> Any:
        """`varying` has the tensors that differ from step to step."""
        with self.holding(values):
            return self.root(batch.with_tensors(data), varying)

    def read_example(self, example: Any) -> Batch:
        """One of PyTorch's losses needs no example target. A wrong guess only costs another export."""
        can_guess = _is_pytorchs(self.root.loss) and len(self.batches.target_names) == 1
        if self.batches.read_if_whole(example) or not can_guess:
            return self.batches.read(example)
        return self.batches.of(example, [self._usual_target(self.batches.of(example, []))])

    def _usual_target(self, batch: Batch) -> Any:
        """A target of the usual form for one of PyTorch's losses."""
        values = self.values | {path: self.values[path].clone() for path in self.buffers}
        with in_modes(self.modes), self.holding(values), explained("the module fails on the example inputs"):
            output = trees.call(
                self.root.module, batch.with_tensors(batch.tensors()).arguments, batch.positional
            )
            target = torch.zeros_like(getattr(output, "logits", output))
        loss = self.root.loss
        takes_classes = isinstance(loss, torch.nn.CrossEntropyLoss | torch.nn.NLLLoss)
        return (
            target.select(1, 0).long() if takes_classes or loss in (F.cross_entropy, F.nll_loss) else target
        )

    def find_changing(self, batch: Batch) -> tuple[list[str], list[str]]:
        """Runs PyTorch once, to learn which parameters get a gradient and which buffers change."""
        if {tensor.numel() for tensor in batch.tensors().values()} == {0}:
            raise InputError("the batch is empty")
        before = dict(self.values)
        before |= {path: before[path].detach().requires_grad_() for path in self.trainable}
        before |= {path: before[path].clone() for path in self.buffers}
        versions = {path: before[path]._version for path in self.buffers}
        after = dict(before)
        data = {name: tensor.clone() for name, tensor in batch.tensors().items()}
        with (
            in_modes(self.modes),
            torch.enable_grad(),
            explained("the module or its loss fails on this batch"),
        ):
            reached = reached_by_gradients(self.evaluate(batch, data, after))
        parameters = [path for path in self.trainable if id(before[path]) in reached]
        if not parameters:
            raise InputError(
                "there is nothing to train: the loss depends on no parameter with `requires_grad`"
            )
        changed = [
            path
            for path in self.buffers
            if after[path] is not before[path] or after[path]._version != versions[path]
        ]
        for path in changed:
            if after[path].shape != before[path].shape:
                raise InputError(
                    f"the buffer `{_own_name(path)}` changes its shape; call the module once first"
                )
        return parameters, changed

    def export(
        self, batch: Batch, parameters: list[str], buffers: list[str], is_training: bool, path: str
    ) -> None:
        """Writes the file that `crates/tasks/src/train/exported.rs` describes."""
        data = batch.tensors()
        ports = {each: f"parameter:{_own_name(each)}" for each in parameters}
        ports |= {each: f"buffer:{_own_name(each)}" for each in buffers}
        inputs = data | {
            port: self.values[each].detach().requires_grad_(each in parameters)
            for each, port in ports.items()
        }
        frozen = {
            each: torch.nn.Parameter(value, False) for each, value in self.values.items() if each not in ports
        }
        updated = buffers if is_training else []

        def traced(given: Mapping[str, Any]) -> list[Any]:
            values = frozen | {each: given[port] for each, port in ports.items()}
            # The exporter loses track of an input that is changed in place.
            values |= {each: values[each].clone() for each in self.buffers}
            loss = self.evaluate(batch, given, values, [*given.values(), *(values[each] for each in buffers)])
            return [loss, *(values[each].to(self.values[each].dtype) for each in updated)]

        outputs = ["loss", *(f"next:{each}" for each in updated)]
        modes = self.modes if is_training else dict.fromkeys(self.modes, False)
        weights = torch.nn.ParameterList(frozen.values())
        with in_modes(modes), torch.enable_grad():
            settings = {"training": torch.onnx.TrainingMode.PRESERVE, "do_constant_folding": False}
            export(traced, inputs, outputs, weights, path, **settings)

    def by_own_name(self, paths: list[str]) -> dict[str, Any]:
        return {_own_name(path): self.values[path] for path in paths}

    def write_back(self, values: Mapping[str, Any]) -> None:
        with torch.no_grad():
            for path, tensor in (*self.root.named_parameters(), *self.root.named_buffers()):
                if _own_name(path) in values:
                    tensor.copy_(torch.from_numpy(values[_own_name(path)]))

    def fingerprint(self, changing: list[str]) -> int:
        """A checksum of the layers, names, shapes and frozen weights. Checkpoints store it."""
        # Containers are left out, since users rename their own classes.
        layers = [type(part).__name__ for part in self.root.module.modules() if not any(part.children())]
        checksum = zlib.crc32(" ".join(layers).encode())
        # A buffer that is not stored was computed, and may differ in its last bit from machine to machine.
        stored = self.root.module.state_dict(prefix="module.")
        for path, value in self.values.items():
            if path in stored:
                checksum = zlib.crc32(f"{path}{tuple(value.shape)}".encode(), checksum)
            if path in stored and path not in changing:
                checksum = zlib.crc32(value.contiguous().numpy(), checksum)
        return checksum
