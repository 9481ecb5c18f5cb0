"""PNG and JPEG files as the image inputs of Core ML models, against Pillow's decoding."""

import coremltools as ct
import numpy as np
import pytest
from coremltools.converters.mil import Builder
from PIL import Image

from command import anekit, attempt

HEIGHT, WIDTH = 16, 24


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """For each channel order, a model that gives back its image."""
    folder = tmp_path_factory.mktemp("models")
    for layout in (ct.colorlayout.RGB, ct.colorlayout.BGR, ct.colorlayout.GRAYSCALE):
        shape = (1, 1 if layout == ct.colorlayout.GRAYSCALE else 3, HEIGHT, WIDTH)
        program = Builder.program([Builder.TensorSpec(shape)])(lambda image: Builder.relu(x=image, name="y"))
        inputs = [ct.ImageType("image", shape, color_layout=layout)]
        ct.convert(program, inputs=inputs, skip_model_load=True).save(
            str(folder / f"{layout.name}.mlpackage")
        )
    return folder


def picture(width=WIDTH):
    rows, columns = np.mgrid[:HEIGHT, :width]
    return Image.fromarray(np.stack([9 * rows, 7 * columns, 250 - 4 * (rows + columns)], -1).astype(np.uint8))


@pytest.mark.parametrize(
    ("name", "mode", "tolerance"),
    [(f"{mode}.png", mode, 1) for mode in ("RGB", "RGBA", "P", "L", "LA", "1")]
    + [(f"{mode}.JPG", mode, 4) for mode in ("RGB", "L", "CMYK")],
)
def test_a_picture_reaches_the_model_in_its_channel_order(models, tmp_path, name, mode, tolerance):
    picture().convert(mode).save(tmp_path / name)
    saved = Image.open(tmp_path / name)
    planes = np.asarray(saved.convert("RGB")).transpose(2, 0, 1)
    for layout, expected in {"RGB": planes, "BGR": planes[::-1], "GRAYSCALE": saved.convert("L")}.items():
        result = anekit("run", models / f"{layout}.mlpackage", "--input", f"image={tmp_path / name}")
        np.testing.assert_allclose(result["outputs"]["y"]["values"], np.ravel(expected), atol=tolerance)


def test_a_picture_that_is_cut_short_or_of_another_size_is_refused(models, tmp_path):
    picture(20).save(tmp_path / "narrow.png")
    for name in ("cut.png", "cut.jpg"):
        picture().save(tmp_path / name)
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-40])
    for name, phrase in {
        "narrow.png": "20 wide and 16 high",
        "cut.png": "truncated",
        "cut.jpg": "truncated",
    }.items():
        finished = attempt("run", models / "RGB.mlpackage", "--input", f"image={tmp_path / name}")
        assert finished.returncode == 2 and phrase in finished.stderr, finished.stderr
