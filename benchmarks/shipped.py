"""Compares ONNX files whose lengths vary, or whose sizes depend on data, with ONNX Runtime.

Usage: shipped.py FOLDER [engine] [sentences] [budget] [steps]

The first three use the simulator, and fail if a target is missed. `steps` times decoders on `cpu`, in
turn with ONNX Runtime, so it wants an optimised Python package and an idle machine. FOLDER keeps the exports.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import anekit
import numpy as np
import onnxruntime
import shipped_models
from shipped_models import Arrays

from measuring import model_arguments, spread

LEAST_ENGINE_SHARE = 0.9
SENTENCES = 200
MOST_PROGRAMS = 8
STEPS = 100
PROMPT = 16
ROUNDS = 5


def peer(path: Path, threads: int = 1, is_optimised: bool = True) -> Callable[[Arrays], Arrays]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    if not is_optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    names = [port.name for port in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def error(actual: Arrays, expected: Arrays) -> float:
    """The worst output's error, as a share of its norm. It is infinite for another shape."""
    if any(actual[name].shape != wanted.shape for name, wanted in expected.items()):
        return float("inf")
    shares = (
        np.linalg.norm(actual[name] - wanted) / np.linalg.norm(wanted) for name, wanted in expected.items()
    )
    return float(max(shares))


def command(binary: Path, *arguments: Any) -> Any:
    line = [str(binary), *map(str, arguments), "--json"]
    return json.loads(subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout)


@contextmanager
def own_cache() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ANEKIT_CACHE_DIR"] = folder
        yield


def cached(binary: Path) -> tuple[int, float]:
    """How many programs the cache's plans have, and how many megabytes it holds."""
    entries = command(binary, "cache")["entries"]
    plans = (entry["description"] for entry in entries if entry["kind"] == "plan")
    return sum(int(plan.split()[-1]) for plan in plans), sum(entry["bytes"] for entry in entries) / 1e6


def audible(outputs: Arrays) -> Arrays:
    """A waveform magnifies the least shift of phase, which nobody hears, so its spectrogram is compared."""
    sound = outputs.get("waveform", outputs.get("output"))
    if sound is None:
        return outputs
    frames = np.lib.stride_tricks.sliding_window_view(sound.ravel(), 1024)[::256]
    return {"spectrogram": np.abs(np.fft.rfft(frames * np.hanning(1024)))}


def engine(folder: Path, binary: Path) -> bool:
    print("| Model | ONNX Runtime, unoptimised | `cpu` | `sim`, M1 | M4 | On the engine, M1 | M4 |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    least = 1.0
    for name, (path, inputs) in shipped_models.cases(folder).items():
        given, written = folder / "inputs.npz", folder / "outputs.npz"
        np.savez(given, **inputs)
        answers = [peer(path, is_optimised=False)(inputs), anekit.load(path, device="cpu").run(inputs)]
        shares = []
        for chip in ("m1", "m4"):
            flags = ["--input", given, "--output", written, "--device", "sim", "--chip", chip]
            with own_cache():
                shares.append(command(binary, "run", path, *flags)["engine_mac_fraction"])
            answers.append(dict(np.load(written)))
        expected = audible(peer(path)(inputs))
        errors = [f"{error(audible(answer), expected):.2%}" for answer in answers]
        print("|", " | ".join([name, *errors, *(f"{share:.1%}" for share in shares)]), "|", flush=True)
        least = min(least, *shares)
    return least >= LEAST_ENGINE_SHARE


def sentences(folder: Path, binary: Path) -> bool:
    path = shipped_models.distilbert(folder)
    reference = peer(path)
    with own_cache():
        model = anekit.load(path, device="sim")
        errors = [
            error(model.run(inputs), reference(inputs)) for inputs in shipped_models.sentences(SENTENCES)
        ]
        programs, megabytes = cached(binary)
    size = os.path.getsize(path) / 1e6
    print(f"{SENTENCES} sentences: {programs} programs, at most {max(errors):.2%} off")
    print(f"the cache holds {megabytes:.0f} MB, of a file of {size:.0f}")
    return programs <= MOST_PROGRAMS and megabytes < size and max(errors) < 0.02


def decode(run: Callable[[Arrays], Arrays], first: Arrays, count: int) -> tuple[float, Arrays]:
    """The seconds that some steps on a fixed text take, and the last one's outputs."""
    inputs = dict(first)
    started = time.perf_counter()
    for step in range(count):
        outputs = run(inputs)
        inputs |= {
            name.replace("present", "past"): past for name, past in outputs.items() if name != "logits"
        }
        inputs["input_ids"] = np.array([[1000 + step]])
        if "attention_mask" in inputs:
            inputs["position_ids"] = inputs["position_ids"] + 1
            inputs["attention_mask"] = np.pad(inputs["attention_mask"], ((0, 0), (0, 1)), constant_values=1)
    return time.perf_counter() - started, outputs


def steps(folder: Path, binary: Path) -> bool:
    print("| Decoder | Threads | ms a step | ONNX Runtime's | Ratio of times |\n|---|--:|--:|--:|--:|")
    for name in shipped_models.DECODERS:
        path = shipped_models.decoder(name, folder)
        for threads in (1, 2):
            times = []
            for _ in range(ROUNDS):
                # Each round loads afresh, so that no length has been met. The first step packs the weights.
                model = anekit.load(path, device="cpu", threads=threads)
                sides = model.run, peer(path, threads)
                for run in sides:
                    run(shipped_models.first_step(model, PROMPT - 1))
                (ours, actual), (theirs, expected) = (
                    decode(run, shipped_models.first_step(model, PROMPT), STEPS) for run in sides
                )
                assert error(actual, expected) < 1e-3
                times.append((ours, theirs))
            ours, theirs = (1000 / STEPS * statistics.median(side) for side in zip(*times, strict=True))
            ratios = spread([ours / theirs for ours, theirs in times], 2)
            print(f"| {name} | {threads} | {ours:.1f} | {theirs:.1f} | {ratios} |", flush=True)
    return True


def budget(folder: Path, binary: Path) -> bool:
    counts = []
    for name in ("distilgpt2", "whisper"):
        path = shipped_models.decoder(name, folder)
        with own_cache():
            model = anekit.load(path, device="sim")
            first = shipped_models.first_step(model, PROMPT)
            off = error(decode(model.run, first, STEPS)[1], decode(peer(path), first, STEPS)[1])
            programs, megabytes = cached(binary)
        print(f"{STEPS} steps of {name}: {programs} programs, {megabytes:.0f} MB in the cache, {off:.2%} off")
        counts.append(programs)
    return max(counts) <= MOST_PROGRAMS


def main() -> None:
    parts = {"engine": engine, "sentences": sentences, "budget": budget, "steps": steps}
    arguments = model_arguments(__doc__, list(parts))
    missed = [name for name in arguments.names if not parts[name](arguments.folder, arguments.anekit)]
    if missed:
        sys.exit(f"a target is missed in: {', '.join(missed)}")


if __name__ == "__main__":
    main()
