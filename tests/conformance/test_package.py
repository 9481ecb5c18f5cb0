"""The .mlpackage that `anekit bench` gives to Core ML, as coremltools reads it."""

import coremltools as ct
import numpy as np
from coremltools.converters.mil.frontend.milproto.load import load

from command import anekit, run


def test_coremltools_loads_the_package_and_finds_the_same_program(tmp_path):
    package = tmp_path / "un modèle.mlpackage"
    anekit("bench", "coreml", "--quick", "--device", "cpu", "--package", package)
    model = ct.models.MLModel(str(package), skip_model_load=True)
    spec = model.get_spec()
    for feature, name in [(spec.description.input[0], "x"), (spec.description.output[0], "y")]:
        array = feature.type.multiArrayType
        assert (feature.name, list(array.shape), array.dataType) == (name, [1, 64, 1, 64], array.FLOAT16)

    # Loading checks every op's arguments and types, and reads the weight file.
    main = load(spec, spec.specificationVersion, model.weights_dir).functions["main"]
    convolutions = main.find_ops(op_type="conv")
    assert len(convolutions) == 2
    x = np.random.default_rng(0).standard_normal((1, 64, 1, 64)).astype(np.float16)
    expected = x[0, :, 0].astype(np.float32)
    for convolution in convolutions:
        weight = convolution.weight.val[:, :, 0, 0].astype(np.float32)
        np.testing.assert_allclose(weight @ weight.T, np.eye(64), atol=1e-6)
        expected = weight @ expected
    np.testing.assert_allclose(run(package, {"x": x}, "--device", "cpu")["y"][0, :, 0], expected, atol=0.01)
