"""Array files as numpy writes and reads them."""

import numpy as np
import pytest

from command import anekit, attempt, run
from mil_writer import Program, tensor_type

COUNTING = np.arange(24).reshape(2, 3, 4)
CODES = ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]
ARRAYS = {
    **{code: COUNTING.astype(code) for code in CODES},
    **{f"big-endian {code}": COUNTING.astype(f">{code}") for code in ["f2", "f8", "i4"]},
    "bool": COUNTING % 3 == 0,
    "negative": -COUNTING.astype("i1"),
    "column-major": np.asfortranarray(COUNTING),
    "transposed": COUNTING.astype(">f4").T,
    "vector": np.arange(5.0),
    "scalar": np.array(2.5),
}


def identity(folder, shape, dtype=np.float32):
    return Program().op("identity", {"x": np.zeros(shape, dtype)}, tensor_type(dtype, shape)).save(folder)


def assert_read_as(array, folder, argument):
    result = anekit("run", identity(folder, array.shape), "--input", argument, "--device", "cpu")
    assert result["outputs"]["out"]["values"] == array.ravel().tolist()


def assert_refused(folder, argument, *phrases):
    finished = attempt("run", identity(folder, COUNTING.shape), "--input", argument, "--device", "cpu")
    assert (finished.returncode, finished.stdout) == (2, "")
    assert all(phrase in finished.stderr for phrase in phrases), finished.stderr


@pytest.mark.parametrize("array", ARRAYS.values(), ids=ARRAYS)
def test_npy(array, tmp_path):
    np.save(tmp_path / "x.npy", array)
    assert_read_as(array, tmp_path, f"x={tmp_path / 'x.npy'}")


@pytest.mark.parametrize("major", [1, 2, 3])
def test_npy_version(major, tmp_path):
    with (tmp_path / "x.npy").open("wb") as file:
        np.lib.format.write_array(file, COUNTING, version=(major, 0))
    assert_read_as(COUNTING, tmp_path, f"x={tmp_path / 'x.npy'}")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(save, tmp_path):
    path = tmp_path / "données lr=0.1.npz"
    save(path, x=np.asfortranarray(COUNTING))
    assert_read_as(COUNTING, tmp_path, path)


@pytest.mark.parametrize("dtype", ["f2", "f4", "i4", "bool"])
@pytest.mark.parametrize("shape", [(), (5,), (2, 3, 4)], ids=str)
def test_numpy_reads_our_output(dtype, shape, tmp_path):
    array = np.random.default_rng(0).integers(0, 100, shape).astype(dtype)
    outputs = run(identity(tmp_path, shape, dtype), {"x": array}, "--device", "cpu")
    np.testing.assert_array_equal(outputs["out"], array, strict=True)


@pytest.mark.parametrize("dtype", ["c8", "U3", "O", "M8[s]", [("a", "f4"), ("b", "i4")]], ids=str)
def test_other_types_are_refused(dtype, tmp_path):
    np.save(tmp_path / "x.npy", np.zeros(COUNTING.shape, dtype))
    assert_refused(tmp_path, f"x={tmp_path / 'x.npy'}", "x.npy", "type")


def test_unnamed_arrays_are_refused(tmp_path):
    np.savez(tmp_path / "x.npz", COUNTING)
    assert_refused(tmp_path, tmp_path / "x.npz", "no input `arr_0`")


def test_a_changed_bit_in_an_archive_is_noticed(tmp_path):
    path = tmp_path / "x.npz"
    np.savez(path, x=COUNTING)
    path.write_bytes(path.read_bytes().replace(COUNTING.tobytes(), (COUNTING ^ 1).tobytes()))
    assert_refused(tmp_path, path, "x.npz", "checksum")
