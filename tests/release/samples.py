"""Small input files that between them bring out the optional fields of the commands' JSON."""

import logging
import os
import struct
import sys
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).resolve().parents[1] / "conformance"))
import e5_writer

OVERFLOWING = """program(1.3) {
    func main<ios18>(tensor<fp16, [4, 64]> x) {
        tensor<fp16, [4, 64]> big = mul(x = x, y = fp16(300));
        tensor<fp16, [4, 64]> y = mul(x = big, y = big);
    } -> (y);
}"""

FAULTY = """program(1.3) {
    func main<ios18>(tensor<fp16, [2]> x, state<tensor<fp16, [2]>> memory) {
        tensor<fp16, [2]> w = const()[val = tensor<fp16, [2]>(BLOBFILE(
            path = string("@model_path/absent.bin"), offset = uint64(64)))];
        tensor<fp16, [2]> y = no_such_op(x = x, y = w);
    } -> (y);
}"""


def write_all(folder: Path) -> None:
    (folder / "overflowing.mil").write_text(OVERFLOWING)
    (folder / "faulty.mil").write_text(FAULTY)
    (folder / "sample.e5").write_bytes(e5_writer.e5())
    (folder / "sample.hwx").write_bytes(hwx())
    np.save(folder / "rows.npy", np.array([0, 2], np.int32))
    np.save(folder / "picture.npy", np.zeros((1, 3, 4, 4), np.float32))
    write_classifier(folder / "classifier.mlpackage")


def write_classifier(path: Path) -> None:
    """A Core ML model that has class labels, and takes an image of either of two sizes."""
    # It would draw progress bars, and on Linux warn of each part that only a Mac has.
    os.environ["TQDM_DISABLE"] = "1"
    logging.getLogger("coremltools").setLevel(logging.ERROR)
    import coremltools as ct
    from coremltools.converters.mil import Builder
    from coremltools.converters.mil.mil import get_new_symbol

    def average_colour(picture: object) -> object:
        return Builder.reduce_mean(x=picture, axes=[2, 3])

    specs = [Builder.TensorSpec((1, 3, get_new_symbol(), get_new_symbol()))]
    model = ct.convert(
        Builder.program(specs, opset_version=ct.target.iOS18)(average_colour),
        inputs=[ct.ImageType("picture", ct.EnumeratedShapes([(1, 3, 4, 4), (1, 3, 8, 8)]))],
        classifier_config=ct.ClassifierConfig(["red", "green", "blue"]),
        minimum_deployment_target=ct.target.iOS18,
        skip_model_load=True,
    )
    model.save(str(path))


def hwx() -> bytes:
    """An HWX file with one segment, one port and one task. crates/formats/src/hwx has the layout."""
    header_size = 32
    # After a header of zeros, six words for the registers at address 0, which hold the dimensions.
    task = bytes(0x28) + struct.pack("<7I", 5 << 26, 1, 1, 1, 1, 1, 1)
    task_offset = 512

    section = struct.pack("<16s16sQQI28x", b"__text", b"__TEXT", 0, len(task), task_offset)
    segment = struct.pack("<16sQQQQ8xI4x", b"__TEXT", 0, len(task), task_offset, len(task), 1) + section
    port = struct.pack("<I8xI8xII4I24x4QQ", 3, 1, 0x78, 5, *[1] * 4, *[64] * 4, 64) + b"x\0\0\0"
    port_address = struct.pack("<I4xQ", 24, 0x1000) + b"x\0\0\0"
    identity = b"identity\ncompiler v1\n--option\0\0\0"
    bodies = {0x19: segment, 0x04: port, 0x40: port_address, 0x08: identity}

    commands = b"".join(struct.pack("<II", kind, 8 + len(body)) + body for kind, body in bodies.items())
    header = struct.pack("<6I", 0xBEEFFACE, 0x80, 4, 2, len(bodies), len(commands)).ljust(header_size, b"\0")
    return (header + commands).ljust(task_offset, b"\0") + task
