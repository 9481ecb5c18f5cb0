"""The ops of compressed weights against coremltools' own decompression."""

import numpy as np
import pytest
from coremltools.converters.mil.mil.ops.defs.iOS16 import constexpr_ops as ios16
from coremltools.converters.mil.mil.ops.defs.iOS18 import compression as ios18
from coremltools.optimize import _utils as optimize

from command import attempt, run

generator = np.random.default_rng(0)
NAMES = {"float16": "fp16", "float32": "fp32"}


def codes(dtype, *shape):
    """Random integers over the whole range of a MIL type, with its name."""
    bits, signed = int(dtype.split("int")[1]), dtype.startswith("int")
    low = -(1 << bits - 1) if signed else 0
    return generator.integers(low, low + (1 << bits), shape).astype(np.int8 if signed else np.uint8), dtype


def floats(*shape, dtype=np.float16):
    return np.asarray(generator.uniform(0.01, 1, shape) * generator.choice([-1, 1], shape), dtype)


def tensor_type(array, dtype=None):
    return f"tensor<{dtype or NAMES.get(array.dtype.name, array.dtype.name)}, {list(array.shape)}>"


def literal(value):
    if isinstance(value, str):
        return value
    array, dtype = value if isinstance(value, tuple) else (np.asarray(value), None)
    return f"{tensor_type(array, dtype)}({array.tolist()})"


def call(op, **operands):
    given = [f"{name} = {literal(value)}" for name, value in operands.items() if value is not None]
    return f"{op}({', '.join(given)})"


def axis(number):
    return None if number is None else np.int32(number)


def affine(dtype, shape, along):
    each = () if along is None else (shape[along],)
    data, zero, scale = codes(dtype, *shape), codes(dtype, *each), floats(*each)
    operands = {"quantized_data": data, "zero_point": zero, "scale": scale, "axis": axis(along or 0)}
    expected = ios16.constexpr_affine_dequantize.decompress(data[0], zero[0], scale, along or 0)
    return "", call("constexpr_affine_dequantize", **operands), expected


def blockwise(dtype, shape, blocks, shifted):
    data, scale, offset = codes(dtype, *shape), floats(*blocks), codes(dtype, *blocks) if shifted else None
    expected = ios18.constexpr_blockwise_shift_scale.decompress(data[0], scale, offset and offset[0])
    return "", call("constexpr_blockwise_shift_scale", data=data, scale=scale, offset=offset), expected


def flat_table(bits):
    shape, lut = np.uint32([3, 7]), floats(1 << bits)
    indices = optimize.pack_elements_into_bits(codes(f"uint{bits}", 21)[0], bits)
    expected = ios16.constexpr_lut_to_dense.decompress(lut, indices, shape)
    return "", call("constexpr_lut_to_dense", indices=indices, lut=lut, shape=shape), expected


def table(bits, shape, blocks, vector=1, along=None):
    indices, lut = codes(f"uint{bits}", *shape), floats(*blocks, 1 << bits, vector)
    expected = ios18.constexpr_lut_to_dense.decompress(indices[0], lut, along)
    return "", call("constexpr_lut_to_dense", indices=indices, lut=lut, vector_axis=axis(along)), expected


def scaled_table():
    """An int8 table whose entries then get a scale for each channel."""
    indices, lut, scale = codes("uint4", 6, 5), codes("int8", 1, 1, 16, 1), floats(6, 1)
    data = ios18.constexpr_lut_to_dense.decompress(indices[0], lut[0], None)
    first = f"{tensor_type(data)} data = {call('constexpr_lut_to_dense', indices=indices, lut=lut)};"
    expected = ios18.constexpr_blockwise_shift_scale.decompress(data, scale, None)
    return first, call("constexpr_blockwise_shift_scale", data="data", scale=scale), expected


def sparse(flat):
    mask = codes("uint1", 5, 7)
    values = floats(int(mask[0].sum()))
    if not flat:
        expected = ios18.constexpr_sparse_to_dense.decompress(values, mask[0])
        return "", call("constexpr_sparse_to_dense", nonzero_data=values, mask=mask), expected
    bits, shape = np.packbits(mask[0], bitorder="little"), np.uint32([5, 7])
    expected = ios16.constexpr_sparse_to_dense.decompress(values, bits, shape)
    return "", call("constexpr_sparse_to_dense", nonzero_data=values, mask=bits, shape=shape), expected


def then_dense(first, mask, values):
    first = f"{tensor_type(mask, 'uint1')} mask, {tensor_type(values)} values = {first};"
    expected = ios18.constexpr_sparse_to_dense.decompress(values, mask)
    return first, call("constexpr_sparse_to_dense", nonzero_data="values", mask="mask"), expected


def sparse_table(vector, along):
    mask, lut = codes("uint1", 4, 6), floats(2, 1, 8, vector)
    indices = codes("uint3", int(mask[0].sum()))
    operands = {"indices_mask": mask, "indices_nonzero_data": indices, "lut": lut, "vector_axis": axis(along)}
    results = ios18.constexpr_lut_to_sparse.decompress(mask[0], indices[0], lut, along)
    return then_dense(call("constexpr_lut_to_sparse", **operands), *results)


def sparse_blockwise():
    mask, scale, offset = codes("uint1", 4, 6), floats(4, 2), codes("int4", 4, 2)
    data = codes("int4", int(mask[0].sum()))
    operands = {"data_mask": mask, "nonzero_data": data, "scale": scale, "offset": offset}
    results = ios18.constexpr_sparse_blockwise_shift_scale.decompress(mask[0], data[0], scale, offset[0])
    return then_dense(call("constexpr_sparse_blockwise_shift_scale", **operands), *results)


def cast():
    source = floats(3, 4)
    return "", call("constexpr_cast", source_val=source, output_dtype='string("fp32")'), np.float32(source)


def round_trip(dtype, along):
    """Multiples of a sixteenth over scales that are powers of two: many ties, and some out of range."""
    x, each = np.float32(generator.integers(-900, 900, (3, 4, 5)) / 16), () if along is None else (4,)
    scale, zero = np.asarray(2.0 ** generator.integers(-3, 0, each), np.float32), codes(dtype, *each)
    operands = {"scale": scale, "zero_point": zero, "axis": axis(along)}
    scale, zero = (array.reshape(1, -1, 1) for array in (scale, zero[0]))
    data = optimize.quantize_by_scale_and_zp(x, scale, zero, dtype)
    first = call("quantize", input=x, output_dtype=f'string("{dtype}")', **operands)
    expected = optimize.dequantize_by_scale_and_zp(data, scale, zero)
    return f"{tensor_type(data)} data = {first};", call("dequantize", input="data", **operands), expected


CASES = [
    *[(affine, dtype, (3, 4, 5), along) for dtype in ["int8", "uint8"] for along in [None, 0, 1, -1]],
    *[(blockwise, dtype, (4, 6, 3), (2, 3, 1), True) for dtype in ["int4", "uint4", "int8", "uint8"]],
    *[(blockwise, "int8", (4, 6), blocks, False) for blocks in [(4, 1), (1, 1), (1, 6), (4, 2)]],
    *[(flat_table, bits) for bits in [1, 2, 4, 6, 8]],
    *[(table, bits, (3, 7), (1, 1)) for bits in [1, 2, 3, 4, 6, 8]],
    *[(table, 4, (6, 4, 2), blocks) for blocks in [(3, 1, 1), (1, 2, 1), (2, 4, 1)]],
    *[(table, 2, (6, 4, 2), (3, 1, 1), 2, along) for along in [0, 1, -1]],
    (scaled_table,),
    (sparse, True),
    (sparse, False),
    *[(sparse_table, *vector) for vector in [(1, None), (2, 0), (3, 1)]],
    (sparse_blockwise,),
    (cast,),
    *[(round_trip, dtype, along) for dtype in ["int8", "uint8"] for along in [None, 1]],
]


def program(folder, first, last, like):
    """Adds the weight that `last` makes to the input."""
    ty, path = tensor_type(like), folder / "model.mil"
    body = f"{first}\n{ty} w = {last};\n{ty} out = add(x = x, y = w);"
    path.write_text(f"program(1.3) {{\nfunc main<ios18>({ty} x) {{\n{body}\n}} -> (out);\n}}")
    return path


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0].__name__}{case[1:]}")
def test_expands_as_coremltools_does(case, tmp_path):
    first, last, expected = case[0](*case[1:])
    path = program(tmp_path, first, last, expected)
    actual = run(path, {"x": np.zeros_like(expected)}, "--device", "cpu", "--threads", 1)["out"]
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        (
            call("constexpr_sparse_to_dense", nonzero_data=floats(3), mask=(np.ones((2, 2), int), "uint1")),
            "4 bits",
        ),
        (
            call("constexpr_lut_to_dense", indices=np.uint8([0]), lut=floats(16), shape=np.uint32([2, 2])),
            "[2]",
        ),
        (call("constexpr_lut_to_dense", indices=codes("uint4", 2, 2), lut=floats(1, 1, 4, 1)), "uint2"),
        (call("constexpr_blockwise_shift_scale", data=codes("int8", 2, 2), scale=floats(3, 1)), "divide"),
    ],
    ids=["mask", "short indices", "small table", "blocks"],
)
def test_operands_that_do_not_fit_are_refused(last, cause, tmp_path):
    np.save(tmp_path / "x.npy", floats(2, 2))
    finished = attempt("run", program(tmp_path, "", last, floats(2, 2)), "--input", f"x={tmp_path}/x.npy")
    assert finished.returncode == 2
    assert cause in finished.stderr
