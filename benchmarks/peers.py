"""Times one workload in another engine and prints JSON. compare.py runs this once for each turn.

Usage: python benchmarks/peers.py WORKLOAD THREADS

Each workload imports only its own engine, so that no other's threads are alive while it is timed.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import workloads


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def median_ms(work: Callable[[], object], count: int) -> dict[str, float]:
    work()
    return {"ms": 1e3 * statistics.median(seconds(work) for _ in range(count))}


def llama_cpp(prompt_tokens: int, threads: int, file: Path | None = None) -> dict[str, float]:
    from llama_cpp import llama_cpp as api

    api.llama_backend_init()
    model = api.llama_model_load_from_file(
        bytes(file or workloads.gguf_file()), api.llama_model_default_params()
    )
    parameters = api.llama_context_default_params()
    parameters.n_ctx = max(512, prompt_tokens + workloads.DECODED_TOKENS)
    parameters.n_threads = parameters.n_threads_batch = threads
    context = api.llama_init_from_model(model, parameters)

    def append(count: int) -> None:
        ids = (api.llama_token * count)(*range(1000, 1000 + count))
        if status := api.llama_decode(context, api.llama_batch_get_one(ids, count)):
            sys.exit(f"llama_decode returned {status}")
        api.llama_synchronize(context)

    # The weights are mapped, and the first call pays for touching them.
    append(32)
    api.llama_memory_clear(api.llama_get_memory(context), True)
    prefill = seconds(partial(append, prompt_tokens))
    decode = sum(seconds(partial(append, 1)) for _ in range(workloads.DECODED_TOKENS))
    return {"prefill": prompt_tokens / prefill, "decode": workloads.DECODED_TOKENS / decode}


def onnx_runtime(name: str, threads: int) -> dict[str, float]:
    import onnxruntime

    graph = workloads.GRAPHS[name]()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(graph.path, options, providers=["CPUExecutionProvider"])
    return median_ms(partial(session.run, None, graph.inputs), graph.repeats)


def blas(_threads: int) -> dict[str, float]:
    """BLAS reads its threads from the environment, which compare.py sets."""
    graph = workloads.matmul()
    return median_ms(partial(np.matmul, *graph.inputs.values()), graph.repeats)


def pytorch(threads: int) -> dict[str, float]:
    import torch
    import transformers

    torch.set_num_threads(threads)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**workloads.STORIES_110M))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    text = torch.randint(model.config.vocab_size, (1, 256))

    def step() -> None:
        optimizer.zero_grad()
        model(input_ids=text, labels=text).loss.backward()
        optimizer.step()

    return median_ms(step, 3)


def bandwidth(threads: int) -> dict[str, float]:
    """The best rate at which the threads read 512 MB together."""
    parts = np.array_split(np.ones(128 << 20, np.int32), threads)
    with ThreadPoolExecutor(threads) as pool:
        best = min(seconds(lambda: list(pool.map(np.max, parts))) for _ in range(8))
    return {"gb_per_s": (512 << 20) / best / 1e9}


PEERS: dict[str, Callable[[int], dict[str, float]]] = {
    "llm": partial(llama_cpp, workloads.SHORT_PROMPT),
    "long": partial(llama_cpp, workloads.LONG_PROMPT),
    "minilm": partial(onnx_runtime, "minilm"),
    "resnet": partial(onnx_runtime, "resnet"),
    "matmul": blas,
    "train": pytorch,
    "bandwidth": bandwidth,
}

if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in PEERS:
        sys.exit(f"{__doc__}\nWorkloads: {', '.join(PEERS)}")
    print(json.dumps(PEERS[sys.argv[1]](int(sys.argv[2]))))
