"""Run neural networks directly on the Apple Neural Engine, on a simulator of it, or on the CPU.

Notes, such as which device `auto` chose and why, go to the logger `anekit`.
"""

# Not in `__all__`, where a star import would let it hide ONNX Runtime's own package.
from . import onnxruntime as onnxruntime
from ._conversation import ToolCall
from ._errors import AccuracyWarning, DeviceError, Error, InputError
from ._graph import Graph, Value
from ._language import Embedder, Generation, LanguageModel, Logprob, Reranker, Sampling, Score, Stream
from ._model import HostOp, Model, Plan, Port, compile, load
from ._native import VERSION
from ._options import Options
from ._reports import Check, Divergence, Estimate, Finding, Verification, check, estimate, verify
from ._speech import Segment, Transcriber, Transcript
from ._torch import from_torch
from ._train_language import TrainingSummary, merge, train
from ._training import Cost, Step, Trainer

__version__ = VERSION

__all__ = [
    "AccuracyWarning",
    "Check",
    "Cost",
    "DeviceError",
    "Divergence",
    "Embedder",
    "Error",
    "Estimate",
    "Finding",
    "Generation",
    "Graph",
    "HostOp",
    "InputError",
    "LanguageModel",
    "Logprob",
    "Model",
    "Options",
    "Plan",
    "Port",
    "Reranker",
    "Sampling",
    "Score",
    "Segment",
    "Step",
    "Stream",
    "ToolCall",
    "Trainer",
    "TrainingSummary",
    "Transcriber",
    "Transcript",
    "Value",
    "Verification",
    "check",
    "compile",
    "estimate",
    "from_torch",
    "load",
    "merge",
    "train",
    "verify",
]
