"""SmolLM2's compiled programs keep to the forms that other projects have run on real engines."""

import os
import shutil
from collections import Counter

import numpy as np
import pytest
from coremltools.libmilstoragepython import _BlobStorageReader
from huggingface_hub import hf_hub_download
from safetensors import safe_open

import mil_reader
from command import anekit

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS, HEAD_SIZE = 30, 64


def is_computed(value):
    return value.op not in ("const", "blob")


def is_broadcast(x, y):
    """`y` is like `x`, a scalar, one value a channel, one a position, or one plane for all heads."""
    _, channels, height, width = x.shape
    return y.shape in (x.shape, [], [1, channels, 1, 1], [1, 1, 1, width], [1, 1, height, width])


def is_reduction(x, axes, keep_dims):
    return axes.content in ([1], [3], [-1]) and keep_dims.content is True


def is_plain_conv(x, weight, strides, pad_type, pad, dilations, groups):
    """Only a rotary embedding has groups, one for each head."""
    geometry = [value.content for value in (strides, pad_type, pad, dilations)]
    return (
        weight.op == "blob"
        and weight.shape[2:] == [1, 1]
        and geometry == [[1, 1], "valid", [0] * 4, [1, 1]]
        and (groups.content == 1 or weight.shape[1] == HEAD_SIZE)
    )


def is_plain_slice(x, begin, size):
    """Along the channels, or from the start of the width: an offset there saturates on older chips."""
    cut = [axis for axis in range(4) if size.content[axis] != x.shape[axis]]
    return cut == [1] or (cut == [3] and not any(begin.content))


def keeps_lanes(x, shape):
    """Only the guard's few peaks have their last axis reshaped."""
    return x.shape[3] == shape.content[3] or shape.content == [1, 1, 1, 64]


# Each test takes exactly the arguments that the proven form names.
PROVEN = {
    "conv": is_plain_conv,
    "matmul": lambda x, y, transpose_x, transpose_y: is_computed(x) and is_computed(y),
    "add": is_broadcast,
    "mul": is_broadcast,
    "sub": lambda x, y: y.shape in (x.shape, [1, 1, *x.shape[2:]], [*x.shape[:3], 1]),
    "softmax": lambda x, axis: axis.content in (3, -1) and x.shape[3].bit_count() == 1,
    "reduce_sum": is_reduction,
    "reshape": lambda x, shape: len(x.shape) == len(shape.content) == 4 and keeps_lanes(x, shape),
    "transpose": lambda x, perm: perm.content == [0, 1, 3, 2],
    "slice_by_size": is_plain_slice,
    "concat": lambda values, axis, interleave: axis.content in (1, 3) and interleave.content is False,
}
# Fewer projects have run these. The norms, the activation and keeping sums in range need them.
WITNESSED = {
    "abs": lambda x: True,
    "exp2": lambda x: True,
    "identity": lambda x: x.op != "input",
    "inverse": lambda x, epsilon: epsilon.dtype == "fp16",
    "reduce_max": is_reduction,
    "rsqrt": lambda x, epsilon: epsilon.dtype == "fp16",
}


@pytest.fixture(scope="module", params=["m1", "m4"])
def compiled(request, tmp_path_factory):
    """The plan's summary, and each program's functions by its folder."""
    folder = tmp_path_factory.mktemp("compiled")
    plan = anekit("compile", MODEL, "-o", folder, "--chip", request.param, "--context", 8192)
    assert plan["programs"]
    yield plan, {folder / name: mil_reader.read_all(folder / name / "model.mil") for name in plan["programs"]}
    shutil.rmtree(folder)


def functions(compiled):
    return [(folder, function) for folder, program in compiled[1].items() for function in program.values()]


def read_blobs(folder, function):
    reader = _BlobStorageReader(str(folder / "weights" / "weight.bin"))
    for blob in function.made_by("blob").values():
        file, offset = blob.content
        assert (file, blob.dtype) == ("weights/weight.bin", "fp16")
        yield np.asarray(reader.read_fp16_data(offset), np.uint16).view(np.float16).reshape(blob.shape)


def test_the_engine_does_the_work_in_few_dispatches(compiled, figure):
    plan, _ = compiled
    assert len(plan["entries"]) == 6
    for name, entry in plan["entries"].items():
        figure(f"{name}: {entry['engine_mac_fraction']:.2%} on the engine, {entry['dispatches']} dispatches")
        assert entry["engine_mac_fraction"] >= 0.99
        assert entry["dispatches"] <= 6


def test_every_op_has_a_proven_form(compiled, figure):
    allowed, counts = PROVEN | WITNESSED, Counter()
    for folder, function in functions(compiled):
        assert (folder / "model.mil").read_text().startswith("program(1.3)")
        for name, value in function.values.items():
            place = f"{value.op} `{name}` of program {folder.name}"
            if value.op == "const":
                assert not value.shape or value.dtype == "int32", place
            elif is_computed(value):
                assert (value.dtype, len(value.shape), value.shape[0]) == ("fp16", 4, 1), place
                if value.op != "input":
                    assert value.op in allowed and allowed[value.op](**value.content), place
                    counts[value.op] += 1
    figure(f"{counts.total()} ops: {' '.join(sorted(counts))}")
    assert counts["conv"] > 0


def test_ports_are_channel_first_and_sorted(compiled):
    for _, function in functions(compiled):
        for names in [list(function.made_by("input")), function.outputs]:
            assert names == sorted(names)
            assert all(function.values[name].shape[::2] == [1, 1] for name in names)
            assert all(function.values[name].shape[3] % 64 == 0 for name in names)


def test_a_layer_of_decoding_is_few_ops(compiled, figure):
    ops = 0
    for program in list(compiled[1].values())[:-1]:
        values = program["procedure001"].values.values()
        assert {value.shape[3] for value in values if value.op == "conv"} == {8}
        ops += sum(is_computed(value) and value.op != "input" for value in values)
    figure(f"{ops / LAYERS:.1f} ops a layer")
    assert ops <= 80 * LAYERS


def test_all_the_entries_share_one_copy_of_the_weights(compiled, figure):
    plan, programs = compiled
    resident = sum((folder / "weights/weight.bin").stat().st_size for folder in programs)
    ratio = resident / os.stat(hf_hub_download(MODEL, "model.safetensors")).st_size
    figure(f"{ratio:.3f} times the checkpoint")
    assert plan["resident_weight_bytes"] == resident
    assert ratio <= 1.05


def test_coremltools_reads_every_blob(compiled, figure):
    count = 0
    for folder, program in compiled[1].items():
        function = next(iter(program.values()))
        assert min(blob.content[1] for blob in function.made_by("blob").values()) == 64
        for array in read_blobs(folder, function):
            # An exponent of all ones is an infinity or a NaN.
            assert (array.view(np.uint16) & 0x7FFF).max() < 0x7C00
            count += 1
    figure(f"{count} blobs")


def is_scaled_copy(ours, original):
    if ours.shape[:2] != original.shape:
        return False
    ours = ours.reshape(original.shape)
    scale = 2 ** np.round(np.log2(np.abs(ours[0]).max() / np.abs(original[0]).max()))
    return np.array_equal(ours, (original * scale).astype(np.float16))


def test_the_first_layer_is_the_checkpoint_times_powers_of_two(compiled):
    blobs = list(read_blobs(*functions(compiled)[0]))
    with safe_open(hf_hub_download(MODEL, "model.safetensors"), "pt") as checkpoint:
        names = [name for name in checkpoint.keys() if ".layers.0." in name and "proj" in name]  # noqa: SIM118
        assert len(names) == 7
        for name in names:
            original = checkpoint.get_tensor(name).float().numpy()
            assert any(is_scaled_copy(blob, original) for blob in blobs), name


def test_a_token_takes_little_longer_than_its_weights(figure):
    model = "HuggingFaceTB/SmolLM2-360M-Instruct"
    config = hf_hub_download(model, "config.json")
    token = anekit("estimate", config, "--chip", "m4", "--context", 8192, "--position", 200)
    rate = token["prefill"]["tokens"] / token["prefill"]["ms"] * 1000
    ratio = token["ms"] / token["weight_stream_ms"]
    figure(
        f"{token['ms']:.2f} ms estimated, {ratio:.2f} times the weight stream; prefill {rate:.0f} tokens/s"
    )
    assert ratio <= 1.25
    assert rate >= 4000
