"""Measures the execution provider inside ONNX Runtime, and fails if a target is missed.

Usage: provider.py FOLDER [answers] [overhead] [memory]

`answers` compares stock models on `sim` with the CPU provider. `overhead` times calls in turn with direct
ones, so it wants an optimised Python package and an idle machine. `memory` needs glibc. FOLDER keeps the
models.
"""

import ctypes
import json
import os
import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, Unpack

import anekit
import numpy as np
import onnx
import onnxruntime
import stock_models
from huggingface_hub import hf_hub_download
from stock_models import Arrays
from tokenizers import Tokenizer

from measuring import model_arguments

MOST_ERROR = 0.02
LEAST_ENGINE_SHARE = 0.95
MOST_MICROSECONDS = 50
MOST_ALLOCATED_MB = 0.25
# It also holds freed memory, which comes and goes. But only it shows a leaked mapping or thread.
MOST_RESIDENT_MB = 15
MINILM = "Xenova/all-MiniLM-L6-v2"
LENGTHS = (5, 12, 31, 64, 65, 100, 128, 200)
PICTURE_MODELS = ("resnet-50", "rapidocr-detector", "rapidocr-classifier", "rapidocr-recogniser")


class Mallinfo(ctypes.Structure):
    NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_size_t) for name in NAMES.split()]


def options_for(**settings: Unpack[anekit.onnxruntime.Settings]) -> Any:
    options = anekit.onnxruntime.session_options(**settings)
    options.log_severity_level = 3
    return options


def sentences() -> list[Arrays]:
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.no_padding()
    calls = []
    for length in LENGTHS:
        tokenizer.enable_truncation(length)
        ids = np.array([tokenizer.encode((Path(__file__).parents[1] / "LICENSE-APACHE").read_text()).ids])
        calls.append({"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids})
    return calls


def logged(work: Callable[[], None]) -> str:
    """What ONNX Runtime writes to stderr meanwhile."""
    with tempfile.TemporaryFile("w+") as log:
        stderr = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            work()
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
        log.seek(0)
        return log.read()


def report_answers(name: str, model: Path, calls: list[Arrays], scratch: Path) -> bool:
    options = options_for(device="sim", cache=False)
    options.log_severity_level = 1
    options.enable_profiling = True
    options.profile_file_prefix = str(scratch / "profile")
    reference = onnxruntime.InferenceSession(model)
    errors: list[Any] = []
    providers: Counter[str] = Counter()

    def compare() -> None:
        session = onnxruntime.InferenceSession(model, options)
        for inputs in calls:
            pairs = zip(session.run(None, inputs), reference.run(None, inputs), strict=True)
            errors.extend(np.linalg.norm(actual - right) / np.linalg.norm(right) for actual, right in pairs)
        events = json.loads(Path(session.end_profiling()).read_text())
        providers.update(event["args"]["provider"] for event in events if "provider" in event.get("args", {}))

    share = min(map(float, re.findall(r"([\d.]+)% of its multiply-adds", logged(compare))), default=0) / 100
    ours = providers.pop(anekit.onnxruntime.get_ep_name(), 0)
    print(
        f"| {name} | {np.max(errors):.2%} | {ours} of {ours + providers.total()} | {share:.1%} |", flush=True
    )
    return bool(np.max(errors) <= MOST_ERROR and not providers and share >= LEAST_ENGINE_SHARE)


def answers(folder: Path, scratch: Path) -> bool:
    print("| Model | Error | Nodes in the profile that are ours | On the engine |\n|---|--:|--:|--:|")
    verdicts = []
    for name in PICTURE_MODELS:
        model, inputs = stock_models.fetch(name, folder)
        verdicts.append(report_answers(name, model, [dict(np.load(inputs))], scratch))
    minilm = Path(hf_hub_download(MINILM, "onnx/model.onnx"))
    return report_answers(f"MiniLM, {len(LENGTHS)} lengths", minilm, sentences(), scratch) and all(verdicts)


def small_graph(scratch: Path, rows: int) -> tuple[Path, Arrays]:
    """So little work that what a call costs besides can be seen."""
    graph = f"g (float[{rows}, 256] x) => (float[{rows}, 16] y) {{ sums = MatMul(x, w)  y = Relu(sums) }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {graph}')
    random = np.random.default_rng(0)
    model.graph.initializer.append(
        onnx.numpy_helper.from_array(random.standard_normal((256, 16), np.float32), "w")
    )
    onnx.save(model, scratch / f"small-{rows}.onnx")
    return scratch / f"small-{rows}.onnx", {"x": random.standard_normal((rows, 256), np.float32)}


def report_overhead(name: str, model: Path, inputs: Arrays, device: Any, calls: int) -> bool:
    direct = anekit.load(model, device=device, placement="engine", threads=1)
    session = onnxruntime.InferenceSession(model, options_for(device=device, placement="engine", threads=1))
    sides: list[Callable[[], object]] = [lambda: direct.run(inputs), lambda: session.run(None, inputs)]
    times: list[list[float]] = [[], []]
    for _ in range(calls):
        for call, own in zip(sides, times, strict=True):
            started = time.perf_counter()
            call()
            own.append(1e6 * (time.perf_counter() - started))
    ours, through = map(statistics.median, times)
    print(f"| {name} | `{device}` | {ours:.1f} | {through:.1f} | {through - ours:.1f} |", flush=True)
    return through - ours <= MOST_MICROSECONDS


def overhead(folder: Path, scratch: Path) -> bool:
    print("| Graph | Device | Direct, µs | Through ONNX Runtime | More |\n|---|---|--:|--:|--:|")
    verdicts = []
    for name, rows, calls in [("1 KB in", 1, 10_000), ("600 KB in", 588, 2_000)]:
        for device in ("cpu", "sim"):
            verdicts.append(report_overhead(name, *small_graph(scratch, rows), device, calls))
    model, inputs = stock_models.fetch("rapidocr-classifier", folder)
    return report_overhead("rapidocr-classifier", model, dict(np.load(inputs)), "cpu", 2_000) and all(
        verdicts
    )


def megabytes() -> tuple[float, float]:
    """Those that are allocated, by glibc's count, and those that are resident."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Mallinfo
    heap = mallinfo()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return (heap.uordblks + heap.hblkhd) / 1e6, pages * os.sysconf("SC_PAGESIZE") / 1e6


def report_growth(name: str, work: Callable[[], object], times: int) -> bool:
    work()
    allocated, resident = megabytes()
    for _ in range(times):
        work()
    allocated_after, resident_after = megabytes()
    growth = allocated_after - allocated
    print(f"| {times:,} {name} | {growth:.2f} | {resident_after - resident:.1f} |", flush=True)
    return growth <= MOST_ALLOCATED_MB and resident_after - resident <= MOST_RESIDENT_MB


def memory(folder: Path, scratch: Path) -> bool:
    print("| Work on `sim` | More MB allocated | More MB resident |\n|---|--:|--:|")
    small, x = small_graph(scratch, 16)
    session = onnxruntime.InferenceSession(small, options_for(device="sim", placement="engine"))
    model, file = stock_models.fetch("rapidocr-classifier", folder)
    inputs = dict(np.load(file))

    def new_session() -> None:
        onnxruntime.InferenceSession(model, options_for(device="sim")).run(None, inputs)

    calls_are_flat = report_growth("calls of a small graph", lambda: session.run(None, x), 10_000)
    return report_growth("sessions of rapidocr-classifier", new_session, 100) and calls_are_flat


def main() -> None:
    parts = {"answers": answers, "overhead": overhead, "memory": memory}
    arguments = model_arguments(__doc__, list(parts))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ANEKIT_CACHE_DIR"] = f"{scratch}/cache"
        missed = [name for name in arguments.names if not parts[name](arguments.folder, Path(scratch))]
    if missed:
        sys.exit(f"a target is missed in: {', '.join(missed)}")


if __name__ == "__main__":
    main()
